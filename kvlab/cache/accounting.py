"""What a cache holds, counted from the bytes that its codecs wrote."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kvlab.codecs.base import Coded
from kvlab.policies.plan import HeadGroup, Plan, Stage
from kvlab.policies.schedule import Length, Schedule, at_least, at_most, window_start

EXACT_BYTES = 2
"""Per value of an exact token, whatever the model's dtype: engines hold them in 16 bits."""


def held_ranges(schedule: Schedule, group: HeadGroup, length: Length) -> list[tuple[Length, Length]]:
    """What a sequence holds, each as the first and one past the last: sinks, recent tokens, then each stage's units.

    A page that is still filling outlives a sliding window or a chunk.
    """
    oldest, sinks = window_start(length, group.layer.reach), at_most(length, schedule.sink)
    gone = schedule.units(oldest)  # a new chunk also drops units that are too young to be stored
    ends = [gone + at_least(schedule.units(length, stage.recent) - gone, 0) for stage in group.stages] + [gone]
    recent = schedule.start(ends[0]) if group.stages else at_least(oldest, schedule.sink)
    exact = [(at_most(oldest, schedule.sink), sinks), (recent, at_least(length, schedule.sink))]
    return exact + [(first, stop) for stop, first in pairwise(ends)]


def held_bytes(
    schedule: Schedule, group: HeadGroup, lengths: Tensor, unit_bytes: Sequence[float | Tensor]
) -> list[float]:
    """The one count of bytes: those of a group's exact tokens and of each stage, summed over `lengths`.

    For each stage, `unit_bytes` gives the size of a unit with all its heads, or of each unit of the sequence.
    """
    ranges = held_ranges(schedule, group, lengths)
    exact = sum(stop - first for first, stop in ranges[:2]) * len(group.heads) * group.channels * EXACT_BYTES
    sizes: list[Any] = [exact]
    for (first, stop), size in zip(ranges[2:], unit_bytes, strict=True):
        if isinstance(size, Tensor):
            before = torch.nn.functional.pad(size.cumsum(0), (1, 0))
            sizes.append(before[stop] - before[first])
        else:
            sizes.append(torch.where(stop > first, (stop - first).double() * size, 0))  # an unknown size is NaN
    return [float(size.double().sum()) for size in sizes]


def values_held(group: HeadGroup, length: Length) -> Length:
    return (length - window_start(length, group.layer.reach)) * len(group.heads) * group.channels


def exact_bytes_at(plan: Plan, length: int) -> int:
    """The size of an unquantized 16-bit cache of one sequence."""
    return EXACT_BYTES * sum(values_held(group, length) for group in plan.all_groups())


def peak_length(group: HeadGroup, length: int) -> int:
    """The length, up to this one, at which a group holds the most tokens: for a chunked layer, its last full chunk."""
    size = group.layer.window
    return length // size * size if group.layer.chunked and size and size < length else length


def peak_exact_bytes(plan: Plan, length: int) -> int:
    """The room that an unquantized 16-bit cache of one sequence needs to reach `length`."""
    return EXACT_BYTES * sum(values_held(group, peak_length(group, length)) for group in plan.all_groups())


@dataclass
class Ledger:
    """Adds up the bytes of the sequences that pass through a plan. Nothing leaves the device before `settle`."""

    plan: Plan
    _pending: list[tuple[HeadGroup, list[Tensor], Tensor]] = field(default_factory=list)
    _unit_bytes: dict[str, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0]))  # sum, count
    _bytes: float = 0.0
    _values: float = 0.0
    _read: set[tuple[str, Stage]] = field(default_factory=set)  # by a scored query, with the kind
    largest: dict[int, float] = field(default_factory=dict)  # the greatest magnitude quantized in each layer

    def record(self, group: HeadGroup, x: Tensor, stored: Sequence[Coded]) -> None:
        """Note what `store` gave for `x`."""
        sizes = [(coded.payload_bytes + coded.metadata_bytes).sum(1) for coded in stored]
        self._pending.append((group, sizes, torch.maximum(x.amax(), -x.amin()).detach()))

    def discard(self) -> None:
        """Forget what was recorded by a pass that did not finish."""
        self._pending.clear()

    def settle(self, scored: Tensor, batch: int = 1) -> None:
        """Count what was recorded as it stood at each of the `scored` positions."""
        schedule, lengths = self.plan.schedule, scored.cpu() + 1
        for group, sizes, largest in self._pending:
            # Where no sequence filled a unit, nothing was stored.
            each = [size.cpu().double().sum(0) for size in sizes] or [torch.zeros(0)] * len(group.stages)
            exact, *stored = held_bytes(schedule, group, lengths, each)
            units = [(float(size.sum()), batch * len(size)) for size in each]
            self._add(group, lengths, batch, batch * exact + sum(stored), units)
            if sizes:
                self.largest[group.layer.index] = max(self.largest.get(group.layer.index, 0.0), float(largest))
        self._pending.clear()

    def hold(self, group: HeadGroup, length: int, stage_bytes: Sequence[int], queries: int) -> None:
        """Count a sequence of a live cache, whose stages hold so many bytes, as read by so many scored queries."""
        schedule, lengths = self.plan.schedule, torch.tensor([length])
        exact = held_bytes(schedule, group, lengths, [0] * len(stage_bytes))[0]
        counts = [stop - first for first, stop in held_ranges(schedule, group, length)[2:]]
        self._add(group, lengths, queries, queries * (exact + sum(stage_bytes)), zip(stage_bytes, counts, strict=True))

    def _add(
        self, group: HeadGroup, lengths: Tensor, times: int, size: float, units: Iterable[tuple[float, int]]
    ) -> None:
        """Sequences of `lengths`, each so many `times`, take `size`. `units` has each stage's bytes and its count."""
        self._bytes += size
        self._values += times * int(values_held(group, lengths).sum())
        held = zip(group.stages, held_ranges(self.plan.schedule, group, lengths)[2:], strict=True)
        self._read |= {(group.kind, stage) for stage, (first, stop) in held if bool((stop > first).any())}
        for stage, (own, count) in zip(group.stages, units, strict=True):
            total = self._unit_bytes[group.key(stage)]
            total[:] = total[0] + own, total[1] + count

    @property
    def unread(self) -> list[tuple[str, Stage]]:
        """Each kind and stage whose tokens no scored query read, in any layer."""
        every = dict.fromkeys((group.kind, stage) for group, stage in self.plan.stages())
        return [each for each in every if each not in self._read]

    @property
    def bits_per_value(self) -> float:
        return 8 * self._bytes / self._values

    def unit_bytes(self, group: HeadGroup) -> list[float]:
        """The mean size of a unit in each stage; NaN if no sequence was long enough to fill one."""
        totals = (self._unit_bytes[group.key(stage)] for stage in group.stages)
        return [size / count if count else math.nan for size, count in totals]

    @property
    def stored_bits_per_value(self) -> float:
        """The limit at long context, where sliding layers count for nothing beside full ones."""
        groups = list(self.plan.all_groups())
        size = values = 0.0
        for group in [group for group in groups if group.layer.window is None] or groups:
            width = len(group.heads) * group.channels
            size += self.unit_bytes(group)[-1] / self.plan.schedule.unit if group.stages else width * EXACT_BYTES
            values += width
        return 8 * size / values

    def bytes_at(self, length: int) -> float:
        """The size of one sequence of `length` tokens, if its pages were of the mean size seen."""
        schedule, lengths = self.plan.schedule, torch.tensor([length])
        return sum(
            sum(held_bytes(schedule, group, lengths, self.unit_bytes(group))) for group in self.plan.all_groups()
        )
