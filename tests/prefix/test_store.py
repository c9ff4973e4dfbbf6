import multiprocessing
import os
import runpy
import signal
import sqlite3
from dataclasses import replace
from functools import cache

import pytest

import kvlab
from kvlab.prefix.codec import Packer
from tests.models.oracle import tokens
from tests.prefix.fitted import fitted, run
from tests.prefix.test_slots import CODEC, ROOT, model
from tests.runners.test_weights import saved


def ids(seed, length=60):
    return tokens(100, seed)[0, :length].tolist()


@cache
def packed(seed, length=60, family="llama"):
    hf, codec, _ = fitted(family)
    return codec.pack(run(hf, tokens(100, seed)[:, :length])[1], ids(seed, length))


def sizes(store):
    with sqlite3.connect(store.path) as database:
        return [size for (size,) in database.execute("SELECT length(data) FROM packed")]


def test_the_prefix_that_covers_most_tokens_is_found(tmp_path):
    store = kvlab.PrefixStore(tmp_path, fitted()[1])
    for data in (packed(0, 30), packed(1), packed(0), packed(0)):
        store.put(data)
    assert len(sizes(store)) == 2
    assert store.get(ids(0, 100)) == (packed(0), 60)
    assert store.get([[*ids(1, 20), 257]]) == (packed(1), 20)
    assert store.get([257]) is None
    assert kvlab.PrefixStore(tmp_path, fitted("llama", 0.0056)[1]).get(ids(0)) is None


def test_a_prefix_that_cannot_be_cut_matches_only_whole(tmp_path):
    store = kvlab.PrefixStore(tmp_path, fitted("lfm2")[1])
    for length in (30, 60):
        store.put(packed(0, length, "lfm2"))
    assert store.get(ids(0, 59)) == (packed(0, 30, "lfm2"), 30)
    assert store.get(ids(0, 29)) is None


def test_under_longrope_no_match_is_too_short_to_unpack(tmp_path):
    hf, plain, _ = fitted()
    tables = replace(plain.packer.tables, origin=replace(plain.packer.tables.origin, shortest=33))
    codec = kvlab.PrefixCodec(Packer(tables, plain.packer.embeddings), hf.config, {})
    store = kvlab.PrefixStore(tmp_path, codec)
    store.put(codec.pack(run(hf, tokens(100, 0)[:, :60])[1], ids(0)))
    assert store.get([*ids(0, 32), 257, 257]) is None
    assert len(codec.unpack(*store.get([*ids(0, 33), 257]))[1]) == 33


def test_text_for_token_ids_and_a_file_for_a_folder_are_refused(tmp_path):
    _, codec, path = fitted()
    with pytest.raises(kvlab.InputError, match="not a str"):
        kvlab.PrefixStore(tmp_path, codec).get("the sea")
    with pytest.raises(kvlab.InputError, match="Cannot make the store's folder"):
        kvlab.PrefixStore(path, codec)


def test_the_example_stores_a_document_that_begins_like_another(tmp_path, capsys):
    main, document = runpy.run_path(ROOT / "examples/prefix_generate.py")["main"], tmp_path / "document.txt"
    arguments = [str(saved(model(), tmp_path)), str(CODEC), str(document), " and", "--store", str(tmp_path / "store")]
    counts = []
    for text in ("the sea and the hill", "the sea or a ship", "the sea or a ship"):
        document.write_text(text)
        main(arguments)
        counts.append([int(word) for word in capsys.readouterr().out.split()[1:4:2]])
    assert 0 < counts[1][0] < counts[1][1] == counts[2][0]


def test_those_used_longest_ago_make_room(tmp_path):
    store = kvlab.PrefixStore(tmp_path, fitted()[1], limit_gb=2.5 * len(packed(0)) / 1e9)
    store.put(packed(0))
    store.put(packed(1))
    store.get(ids(0))
    store.put(packed(2))
    assert [store.get(ids(seed)) for seed in range(3)] == [(packed(0), 60), None, (packed(2), 60)]
    assert len(sizes(store)) == 2
    with pytest.raises(kvlab.InputError, match="more than the whole store"):
        kvlab.PrefixStore(tmp_path, fitted()[1], limit_gb=1e-9).put(packed(0))


def test_two_processes_write_at_once_and_a_kill_in_a_transaction_loses_nothing(tmp_path):
    store, every = kvlab.PrefixStore(tmp_path, fitted()[1]), [packed(seed) for seed in range(6)]

    def write(own):
        for data in own * 3:
            store.put(data)
        with store._transaction() as database:
            database.execute("DELETE FROM entries")
            os.kill(os.getpid(), signal.SIGKILL)

    writers = [multiprocessing.get_context("fork").Process(target=write, args=(every[at::2],)) for at in (0, 1)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [-signal.SIGKILL] * 2
    assert [store.get(ids(seed)) for seed in range(6)] == [(data, 60) for data in every]
