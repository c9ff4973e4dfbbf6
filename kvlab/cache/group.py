"""What a batch holds for one group of heads, as tokens arrive and age."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from kvlab.cache.accounting import held_ranges
from kvlab.cache.store import Indices, Pages, PageStore, on_device, spread
from kvlab.cache.storing import DecodedGroup, TokenSpan
from kvlab.codecs.base import Parts, Site
from kvlab.numerics.casts import saturate, working_dtype
from kvlab.policies.plan import HeadGroup, Plan
from kvlab.policies.schedule import window_start

EXACT_STORES = 2  # the sinks and the recent tokens; each stage's store follows them
_CHUNK_TOKENS = 256
Ranges = Sequence[tuple[Indices, Indices]]


@dataclass(frozen=True)
class _Change:
    """What a pass does to each store of a group."""

    arriving: list[tuple[Indices, Indices]]  # sequences and units
    kept: list[tuple[Indices, Indices] | None]  # the range that stays, or None if nothing goes


@dataclass(frozen=True)
class Step:
    """One pass, which takes each sequence from the length `before` to the length `after`."""

    before: Indices
    after: Indices
    recorded: bool = False  # nothing is freed, so that `crop` can take the pass back
    follows_recorded: bool = False
    changes: dict[object, _Change] = field(default_factory=dict)  # worked out once for the layers that are alike


@dataclass(frozen=True)
class _Decoded:
    """Tokens from position `start` as the newest query reads them, `[batch, capacity, heads, channels]`."""

    start: int
    values: Tensor

    def rows(self, sequences: Indices, positions: Indices) -> Tensor:
        """The row of each of `positions`, `[pages, tokens]`, once the batch and the tokens are one axis."""
        rows = sequences[:, None] * self.values.shape[1] + (positions - self.start)
        return on_device(rows.ravel(), self.values.device)

    def read(self, sequences: Indices, positions: Indices) -> Tensor:
        """`[pages, heads, tokens, channels]`"""
        rows = self.values.flatten(0, 1).index_select(0, self.rows(sequences, positions))
        return rows.unflatten(0, positions.shape).transpose(1, 2)

    def write(self, sequences: Indices, positions: Indices, pages: Tensor) -> None:
        rows = saturate(pages, self.values.dtype).transpose(1, 2).flatten(0, 1)
        self.values.flatten(0, 1).index_copy_(0, self.rows(sequences, positions), rows)

    def copy(self, start: int, stop: int) -> _Decoded:
        """With room for the positions `start .. stop - 1`."""
        with torch.inference_mode(False):  # a later pass may write to it outside that mode
            values = self.values.new_zeros(len(self.values), stop - start, *self.values.shape[2:])
        old = self.values[:, start - self.start : stop - self.start]
        values[:, : old.shape[1]] = old
        return _Decoded(start, values)

    @property
    def stop(self) -> int:
        return self.start + self.values.shape[1]

    @property
    def span(self) -> TokenSpan:
        return TokenSpan(self.start, self.values.transpose(1, 2))


class GroupCache:
    """A page store for the sinks, one for the recent tokens, and one for each stage. An exact page is one token."""

    def __init__(self, plan: Plan, group: HeadGroup, batch: int, keep_decoded: bool) -> None:
        self._plan, self.group, self._keep_decoded = plan, group, keep_decoded
        units = [1] * EXACT_STORES + [plan.schedule.unit] * len(group.stages)
        self.stores = [PageStore(batch, max(_CHUNK_TOKENS // unit, 1)) for unit in units]
        self._decoded: _Decoded | None = None

    def feed(self, x: Tensor, step: Step) -> DecodedGroup:
        """Take new tokens, `[batch, heads, tokens, channels]` with any padding last. Gives what their queries read."""
        change, count = self._change(step), x.shape[2]
        decoded = self._open(x, step.before, int(step.before.max()) + count)
        decoded.write(np.arange(len(x)), step.before[:, None] + np.arange(count), x)
        spans = [decoded.span]
        for number, (sequences, units) in enumerate(change.arriving):
            if len(units) and number < EXACT_STORES:
                exact = Pages({"payload": decoded.read(sequences, units[:, None])}, len(units))
                self.stores[number].write(sequences, units, exact)
            elif len(units):
                pages = self._seal(number, sequences, units, decoded)
                # The earlier queries of this pass read these tokens as they were.
                decoded = decoded if count == 1 else decoded.copy(decoded.start, decoded.stop)
                decoded.write(sequences, self._positions(number, units), pages)
            if number >= EXACT_STORES:
                spans.append(spans[-1] if count == 1 or not len(units) else decoded.span)
        for store, kept in zip(self.stores, change.kept, strict=True):
            if kept is not None:
                store.keep(*kept)
        self._decoded = decoded if self._keep_decoded else None
        return DecodedGroup(self.group, spans)

    def select(self, sequences: Indices) -> None:
        for store in self.stores:
            store.select(sequences)
        if self._decoded is not None:
            with torch.inference_mode(False):
                values = self._decoded.values
                self._decoded = replace(
                    self._decoded, values=values.index_select(0, on_device(sequences, values.device))
                )

    def holds(self, lengths: Indices) -> bool:
        """Whether it has all that sequences of these lengths hold."""
        return all(store.holds(*own) for store, own in zip(self.stores, self._ranges(lengths), strict=True))

    def crop(self, lengths: Indices, shorter: Indices) -> None:
        """Go back from `lengths` to the `shorter` ones, which it `holds`."""
        wanted = self._ranges(shorter)
        if self._decoded is not None and self._decoded.start <= self._oldest(shorter):
            firsts = (first for first, _ in self._ranges(lengths))
            younger = [(first, np.minimum(stop, now)) for (first, stop), now in zip(wanted, firsts, strict=True)]
            self._fill(self._decoded, younger)
        else:
            self._decoded = None
        for store, own in zip(self.stores, wanted, strict=True):
            store.keep(*own)

    def _change(self, step: Step) -> _Change:
        key = self.group.layer.window, *(stage.recent for stage in self.group.stages)
        if key not in step.changes:
            change = step.changes[key] = _Change([], [])
            pairs = zip(self._ranges(step.before), self._ranges(step.after), strict=True)
            for number, ((old_first, old_stop), (first, stop)) in enumerate(pairs):
                # A page that passes through an age within one pass is still written, as the next age starts from it.
                skips = number < EXACT_STORES and not step.recorded
                change.arriving.append(spread(np.maximum(old_stop, first) if skips else old_stop, stop))
                leaving = ((np.minimum(first, old_stop) if skips else first) > old_first).any() or step.follows_recorded
                change.kept.append((first, stop) if leaving and not step.recorded else None)
        return step.changes[key]

    def _open(self, x: Tensor, lengths: Indices, stop: int) -> _Decoded:
        """What sequences of `lengths` hold, decoded, with room up to the position `stop`."""
        start, decoded = self._oldest(lengths), self._decoded
        room = stop + self._keep_decoded * max((stop - start) // 4, 64)
        if decoded is not None and decoded.values.dtype == x.dtype:
            fits = (
                stop <= decoded.stop and start - decoded.start <= room - start
            )  # a sliding window leaves tokens behind
            return decoded if fits else decoded.copy(start, room)
        decoded = _Decoded(start, x[:, :, :0].transpose(1, 2)).copy(start, room)
        self._fill(decoded, self._ranges(lengths))
        return decoded

    def _fill(self, decoded: _Decoded, ranges: Ranges) -> None:
        for number, (sequences, units) in enumerate(spread(*own) for own in ranges):
            if len(units):
                pages = self._decode(number, self.stores[number].read(sequences, units), units, decoded.values)
                decoded.write(sequences, self._positions(number, units), pages)

    def _seal(self, number: int, sequences: Indices, units: Indices, decoded: _Decoded) -> Tensor:
        """Encode pages for a stage's store, and give their decoding."""
        if number == EXACT_STORES:
            source = decoded.read(sequences, self._positions(number, units))
        else:  # `decoded` is in the model's dtype, which may be narrower than a codec's
            source = self._decode(number - 1, self.stores[number - 1].read(sequences, units), units, decoded.values)
        codec, site = self.group.stages[number - EXACT_STORES].codec, self._site(number, units, decoded.values)
        parts = codec.encode(source.to(working_dtype(decoded.values.dtype)).contiguous(), site)
        rows = {name: own.sum(1).cpu().numpy() for name, own in codec.ragged_rows(parts, site).items()}
        self.stores[number].write(sequences, units, Pages(parts, len(units), rows))
        return codec.decode(parts, site)

    def _decode(self, number: int, parts: Parts, units: Indices, like: Tensor) -> Tensor:
        if number < EXACT_STORES:
            return parts["payload"]
        return self.group.stages[number - EXACT_STORES].codec.decode(parts, self._site(number, units, like))

    def _site(self, number: int, units: Indices, like: Tensor) -> Site:
        positions = on_device(self._positions(number, units), like.device)
        return self._plan.site(self.group, self.group.stages[number - EXACT_STORES], positions, like.dtype)

    def _positions(self, number: int, units: Indices) -> Indices:
        """`[pages, tokens]`"""
        schedule = self._plan.schedule
        return units[:, None] if number < EXACT_STORES else schedule.start(units)[:, None] + np.arange(schedule.unit)

    def _ranges(self, lengths: Indices) -> Ranges:
        return held_ranges(self._plan.schedule, self.group, lengths)

    def _oldest(self, lengths: Indices) -> int:
        """The first token that any of these sequences holds."""
        schedule, first = self._plan.schedule, window_start(int(lengths.min()), self.group.layer.window)
        return min(first, schedule.start(schedule.units(first)))
