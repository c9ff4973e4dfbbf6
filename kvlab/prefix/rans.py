"""rANS with one stream for each token, across all blocks. The tokens are the vector lanes.

In each block a token has a level, a gain, and then its codes. Code `j` is of class `base[j] + 2 * (level + gain)`, and
is left out, as zero, where that is negative. `base` falls with `j`. Only integers decide a symbol.

A stream opens with its 32-bit state, high word first, takes a word whenever the state falls below 2^16, and ends at
2^16. Its blocks are the groups of layers that hold the token, and then each group's offsets. Levels and gains run from
0 to 15. A class, up to 43, is the row of the codec's `counts` that gives a symbol's frequency in 4096. After those 44
rows, `counts` has a row for each block's levels and one for its gains, in the stream's order. Symbols 0 to 254 are the
codes -127 to 127, and 255 is an escape.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvlab.errors import require

BITS, CLASSES, LEVELS, SYMBOLS = 12, 44, 16, 256
ZERO, ESCAPE = 127, 255  # the symbols of the code 0, and of a code that is listed apart
_LOW = 1 << 16  # a state is at least this, and moves 16 bits at a time
_MASK = (1 << BITS) - 1
# A place in the table costs every symbol 1.44 / 2^BITS bits, and saves an escape's 16.
_RAREST = 0.1 / (1 << BITS)
DAMAGED = "The packed prefix is damaged: its streams do not decode. Pack it again."
Array = NDArray[Any]


@dataclass(frozen=True)
class Block:
    """The quantized tokens of one group of layers, or their offsets. They are the last tokens of the prefix."""

    levels: Tensor  # [tokens] int8
    gains: Tensor  # [tokens] int8
    codes: Tensor  # [width, tokens] int16

    def arrays(self) -> tuple[Array, Array, Array]:
        return self.levels.cpu().numpy(), self.gains.cpu().numpy(), self.codes.cpu().numpy()


@dataclass(frozen=True)
class Streams:
    words: Array  # uint16, one token's after another's
    lengths: Array  # [tokens]
    escapes: Array  # int16, by token, then layer, then coefficient

    def __add__(self, later: "Streams") -> "Streams":
        return Streams(*map(np.concatenate, zip(vars(self).values(), vars(later).values(), strict=True)))


def classes(base: Array, levels: Array, gains: Array) -> Array:
    """The class of each code, `[width, tokens]`."""
    return np.minimum(base[:, None] + 2 * (levels + gains).astype(base.dtype), CLASSES - 1)


def symbols(codes: Array) -> Array:
    return np.where(np.abs(codes) > ZERO, ESCAPE, codes + ZERO)


def frequencies(counts: Array) -> Array:
    """Rows that add up to `2^BITS`, from `[rows, SYMBOLS]` counts. The escape takes the share of the rarest symbols."""
    shares = counts / counts.sum(1, keepdims=True)
    kept = shares >= _RAREST
    shares[:, ESCAPE] += np.where(kept, 0, shares).sum(1)
    kept[:, ESCAPE] = True
    return whole_shares(np.where(kept, shares, 0), kept)


def whole_shares(shares: Array, kept: Array) -> Array:
    """`shares` in `2^BITS` parts, of which each `kept` symbol gets one or more."""
    room = (1 << BITS) - kept.sum(1, keepdims=True)
    whole = kept + (shares / shares.sum(1, keepdims=True) * room).astype(np.int16)
    whole[np.arange(len(whole)), shares.argmax(1)] += (1 << BITS) - whole.sum(1)
    return whole


@dataclass(frozen=True, eq=False)
class Coder:
    counts: Array  # [CLASSES + 2 * layers, SYMBOLS]: the codes' frequencies, then each layer's levels' and gains'
    bases: Sequence[Array]  # for each layer, [width]

    @cached_property
    def _starts(self) -> Array:
        return self.counts.cumsum(1) - self.counts

    @cached_property
    def table(self) -> Array:
        """`[rows * 2^BITS]`: for each slot its symbol, that symbol's frequency and the slot's place in it."""
        counts = self.counts.ravel().astype(np.int64)
        owner = np.repeat(np.arange(counts.size), counts)
        place = np.arange(owner.size) % (1 << BITS) - self._starts.ravel()[owner]
        return (owner % SYMBOLS << 24 | counts[owner] << BITS | place).astype(np.uint32)

    def encode(self, blocks: Sequence[Block], tokens: int) -> Streams:
        """Streams are written backwards, so that they read forwards."""
        counts, starts = (table.ravel().astype(np.uint32) for table in (self.counts, self._starts))
        states, lanes, words, escaped = np.full(tokens, _LOW, np.uint32), [], [], []

        def put(writers: Array, entries: Array) -> None:
            x, count = states[writers], counts[entries]
            full = (x >= count << 32 - BITS).nonzero()[0]
            lanes.append(writers[full])
            words.append(x[full])
            x[full] >>= 16
            above, within = np.divmod(x, count)
            states[writers] = (above << BITS) + within + starts[entries]

        for layer, block in reversed(list(enumerate(blocks))):
            (levels, gains, codes), every = block.arrays(), np.arange(tokens - len(block.levels), tokens)
            order, active = self._lanes(layer, levels, gains)
            order = order[: max(active, default=0)]
            codes, ordered = codes[: len(active)].take(order, 1), every[order]
            rows = classes(self.bases[layer][: len(active)], levels[order], gains[order])
            entries = rows.clip(0) * SYMBOLS + symbols(codes)
            apart = (rows >= 0) & ((counts[entries] == 0) | (entries % SYMBOLS == ESCAPE))
            entries[apart] |= ESCAPE
            places, columns = apart.nonzero()
            escaped.append(np.stack([places, np.full_like(places, layer), ordered[columns], codes[apart]]))
            for place, count in reversed(list(enumerate(active))):
                put(ordered[:count], entries[place, :count])
            for row, side in ((1, gains), (0, levels)):
                put(every, (CLASSES + 2 * layer + row) * SYMBOLS + side.astype(np.int64))
        lane = np.concatenate([*lanes, *[np.arange(tokens)] * 2])[::-1]
        word = np.concatenate([*words, states, states >> 16])[::-1].astype(np.uint16)
        listed = np.concatenate(escaped, 1)
        escapes = listed[3, np.lexsort(listed[:3])].astype(np.int16)
        return Streams(word[lane.argsort(kind="stable")], np.bincount(lane, minlength=tokens), escapes)

    def decode(self, streams: Streams, held: Sequence[int]) -> list[Block]:
        """`held` counts the tokens in each layer. `streams` may lack its last tokens' lengths, to leave them out."""
        return with_codes(self._read_symbols(streams, held), streams.escapes)

    def cut(self, streams: Streams, tokens: int) -> Streams:
        """Keep only the streams of the first `tokens` tokens. Every layer must hold every token.

        Only the symbols tell which escapes are whose, so the shorter side of the cut is decoded.
        """
        end, keeps_few = streams.lengths[:tokens].sum(), 2 * tokens < len(streams.lengths)
        kept = Streams(streams.words[:end], streams.lengths[:tokens], streams.escapes)
        side = kept if keeps_few else Streams(streams.words[end:], streams.lengths[tokens:], streams.escapes)
        escaped = self.count_escapes(side).sum()
        return replace(kept, escapes=streams.escapes[: escaped if keeps_few else len(streams.escapes) - escaped])

    def count_escapes(self, streams: Streams) -> Array:
        """How many escapes each token has, `[tokens]`. Every layer must hold every token."""
        counts = np.zeros(len(streams.lengths), np.int64)
        if len(streams.escapes) and len(counts):
            for block in self._read_symbols(streams, [len(counts)] * len(self.bases)):
                counts += (block.codes.numpy() == ESCAPE).sum(0)
        require(counts.sum() <= len(streams.escapes), DAMAGED)
        return counts

    def _read_symbols(self, streams: Streams, held: Sequence[int]) -> list[Block]:
        words, ends, table = streams.words, streams.lengths.cumsum(), self.table
        at = ends - streams.lengths + 2
        states = words[at - 2].astype(np.uint32) << 16 | words[at - 1]

        def take(x: Array, place: Array, rows: Array | int) -> Array:
            entries = table.take(rows + (x & _MASK))
            x[:] = (entries >> BITS & _MASK) * (x >> BITS) + (entries & _MASK)
            low = (x < _LOW).nonzero()[0]
            x[low] = x[low] << 16 | words.take(place[low], mode="clip")
            place[low] += 1
            return entries >> 24

        blocks = []
        for layer, count in enumerate(held):
            first, base = len(ends) - count, self.bases[layer]
            levels, gains = (
                take(states[first:], at[first:], CLASSES + 2 * layer + row << BITS).astype(np.int8) for row in (0, 1)
            )
            order, active = self._lanes(layer, levels, gains)
            x, place = states[first + order], at[first + order]
            rows = classes(base[: len(active)].astype(np.int32), levels[order], gains[order]) << BITS
            found = np.full((len(base), count), ZERO, np.uint8)
            for row, decoded, lanes in zip(rows, found, active, strict=False):
                decoded[:lanes] = take(x[:lanes], place[:lanes], row[:lanes])
            states[first + order], at[first + order] = x, place
            blocks.append(Block(*map(torch.from_numpy, (levels, gains, found.take(order.argsort(), 1)))))
        require((states == _LOW).all() and (at == ends).all(), DAMAGED)
        return blocks

    def _lanes(self, layer: int, levels: Array, gains: Array) -> tuple[Array, list[int]]:
        """Order the tokens by falling count of codes, and count the tokens that have each code."""
        shifts = 2 * (levels + gains).astype(np.int64)
        order = np.argsort(-shifts, kind="stable")
        active = np.searchsorted(-shifts[order], self.bases[layer], "right")
        return order, active[active > 0].tolist()


def with_codes(blocks: Sequence[Block], escapes: Array) -> list[Block]:
    """Replace the symbols in `blocks` by the codes that they stand for."""
    found = [(block.codes == ESCAPE).nonzero().T.cpu().numpy() for block in blocks]
    listed = np.concatenate(  # each escape's coefficient, its layer, and its token counted from the end
        [[rows, rows * 0 + at, columns - len(blocks[at].levels)] for at, (rows, columns) in enumerate(found)], 1
    )
    require(listed.shape[1] <= len(escapes), DAMAGED)
    values = torch.from_numpy(escapes[np.lexsort(listed).argsort()]).split([len(rows) for rows, _ in found])
    done = [Block(block.levels, block.gains, block.codes.to(torch.int16).sub_(ZERO)) for block in blocks]
    for block, (rows, columns), codes in zip(done, found, values, strict=True):
        block.codes[torch.from_numpy(rows), torch.from_numpy(columns)] = codes.to(block.codes.device)
    return done
