"""Pages of a whole batch, found through a block table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvlab.codecs.base import Parts

Indices = NDArray[np.integer]
_ABSENT = -1


@dataclass(frozen=True)
class Pages:
    """The parts of `count` pages. `rows` gives, for each ragged part, how many of its rows each page has."""

    parts: Parts
    count: int
    rows: dict[str, Indices] = field(default_factory=dict)

    def take(self, pages: Indices) -> Pages:
        """A copy of these pages, which keeps no larger tensor alive."""
        parts = {}
        for name, part in self.parts.items():
            index = pages
            if name in self.rows:
                counts, ends = self.rows[name][pages], self.rows[name].cumsum()[pages]
                index = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
            parts[name] = part.index_select(0, on_device(index, part.device))
        return Pages(parts, len(pages), {name: rows[pages] for name, rows in self.rows.items()})

    @staticmethod
    def join(pieces: Sequence[Pages]) -> Pages:
        if len(pieces) == 1:
            return pieces[0]
        parts = {name: torch.cat([piece.parts[name] for piece in pieces]) for name in pieces[0].parts}
        rows = {name: np.concatenate([piece.rows[name] for piece in pieces]) for name in pieces[0].rows}
        return Pages(parts, sum(piece.count for piece in pieces), rows)


class PageStore:
    """`table[sequence, unit]` is the number of a page, counted through `chunks`. Sequences may share a page.

    A chunk has exactly the size of its pages, and at most `chunk_pages` of them. So adding or freeing a page copies
    one chunk at most, and no memory is set aside. The table is on the host, so no step waits for the device.
    """

    def __init__(self, batch: int, chunk_pages: int) -> None:
        self.table: Indices = np.full((batch, 0), _ABSENT, np.int32)
        self.chunks: list[Pages] = []
        self._chunk_pages, self._count = chunk_pages, 0

    def tensors(self) -> list[Tensor]:
        return [part for chunk in self.chunks for part in chunk.parts.values()]

    def add(self, pages: Pages) -> Indices:
        """Hold `pages`, and give their numbers."""
        if self.chunks and self.chunks[-1].count + pages.count <= self._chunk_pages:
            self.chunks[-1] = Pages.join([self.chunks[-1], pages])
        else:
            firsts = range(0, pages.count, self._chunk_pages)
            self.chunks += [
                pages.take(np.arange(first, min(first + self._chunk_pages, pages.count))) for first in firsts
            ]
        self._count += pages.count
        return np.arange(self._count - pages.count, self._count)

    def write(self, sequences: Indices, units: Indices, pages: Pages) -> None:
        batch, width = self.table.shape
        if units.max() >= width:
            self.table = np.hstack(
                [self.table, np.full((batch, units.max() + 1 - width + width // 4), _ABSENT, np.int32)]
            )
        self.table[sequences, units] = self.add(pages)

    def read(self, sequences: Indices, units: Indices) -> Parts:
        numbers, ends = self.table[sequences, units], np.cumsum([chunk.count for chunk in self.chunks])
        assert numbers.min() != _ABSENT, "the store does not hold these pages"
        first, last = ends.searchsorted([numbers.min(), numbers.max()], "right")
        return Pages.join(self.chunks[first : last + 1]).take(numbers - ends[first] + self.chunks[first].count).parts

    def holds(self, first: Indices, stop: Indices) -> bool:
        """Whether each sequence has its units `first .. stop - 1`."""
        return bool((((self.table != _ABSENT) & self._within(first, stop)).sum(1) == stop - first).all())

    def keep(self, first: Indices, stop: Indices) -> None:
        """Let each sequence keep only those units."""
        self._set_table(np.where(self._within(first, stop), self.table, _ABSENT))

    def select(self, sequences: Indices) -> None:
        """Make these the batch. One that is named twice shares its pages."""
        self._set_table(self.table[sequences])

    def _within(self, first: Indices, stop: Indices) -> NDArray[np.bool_]:
        units = np.arange(self.table.shape[1])
        return (units >= first[:, None]) & (units < stop[:, None])

    def _set_table(self, table: Indices) -> None:
        """Free the pages that `table` does not name."""
        used = np.zeros(self._count + 1, bool)
        used[table] = True  # what is absent lands in the extra last place
        numbers, chunks, start = np.append(used[:-1].cumsum(dtype=np.int32) - 1, np.int32(_ABSENT)), [], 0
        for chunk in self.chunks:
            own, start = used[start : start + chunk.count].nonzero()[0], start + chunk.count
            if len(own):
                chunks.append(chunk if len(own) == chunk.count else chunk.take(own))
        self.table, self.chunks, self._count = numbers[table], chunks, sum(chunk.count for chunk in chunks)


def spread(first: Indices, stop: Indices) -> tuple[Indices, Indices]:
    """The sequence and the unit of everything in each sequence's range, oldest first."""
    counts = stop - first
    offsets, sequences = (np.arange(counts.max())[:, None] < counts).nonzero()
    return sequences, first[sequences] + offsets


def on_device(index: Indices, device: torch.device) -> Tensor:
    return torch.from_numpy(index).to(device, non_blocking=True)
