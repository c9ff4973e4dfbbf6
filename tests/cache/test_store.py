import numpy as np
import torch

from kvlab.cache.store import Pages, PageStore, spread


def numbered(sequences, units):
    """Each page says whose it is, and its ragged part has as many rows as its unit's number."""
    names = torch.from_numpy(100 * sequences + units)
    parts = {"payload": names[:, None], "extra": names.repeat_interleave(torch.from_numpy(units))}
    return Pages(parts, len(units), {"extra": units})


def filled(stop, chunk_pages=4):
    store, places = PageStore(len(stop), chunk_pages), spread(np.zeros(len(stop), int), np.array(stop))
    store.write(*places, numbered(*places))
    return store


def test_pages_come_back_by_sequence_and_unit_with_their_ragged_rows():
    parts = filled([5, 0, 3]).read(np.array([2, 0, 0, 2]), np.array([1, 3, 0, 2]))
    assert parts["payload"].flatten().tolist() == [201, 3, 0, 202]
    assert parts["extra"].tolist() == [201, 3, 3, 3, 202, 202]


def test_growing_and_sliding_copy_only_the_chunks_at_the_ends():
    store = filled([20, 20])
    middle = [x.data_ptr() for chunk in store.chunks[3:-1] for x in chunk.parts.values()]
    for unit in range(20, 25):
        places = np.arange(2), np.full(2, unit)
        store.write(*places, numbered(*places))
        store.keep(np.full(2, unit - 19), np.full(2, unit + 1))
    assert set(middle) <= {x.data_ptr() for x in store.tensors()} and len(middle) == 12
    assert sum(chunk.count for chunk in store.chunks) == 40
    assert max(chunk.count for chunk in store.chunks) == 4
    assert store.read(np.array([1, 0]), np.array([5, 24]))["payload"].flatten().tolist() == [105, 24]


def test_repeats_share_pages_and_a_dropped_sequence_is_freed():
    store = filled([2, 3])
    before = [x.data_ptr() for x in store.tensors()]
    store.select(np.array([1, 0, 1]))
    assert [x.data_ptr() for x in store.tensors()] == before
    store.select(np.array([0, 2]))
    assert sum(chunk.count for chunk in store.chunks) == 3
    assert store.read(np.arange(2), np.array([2, 2]))["payload"].flatten().tolist() == [102, 102]
    assert store.holds(np.array([0, 1]), np.array([3, 3])) and not store.holds(np.array([0, 0]), np.array([3, 4]))
