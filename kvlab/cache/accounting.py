"""What a cache holds, counted from the bytes that its codecs wrote."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvlab.codecs.base import Coded
from kvlab.policies.plan import HeadGroup, Plan
from kvlab.policies.schedule import Length, Schedule, at_least, at_most, window_start

EXACT_BYTES = 2
"""Per value of an exact token, whatever the model's dtype: engines hold them in 16 bits."""


def held_units(schedule: Schedule, group: HeadGroup, length: Length) -> list[tuple[Length, Length]]:
    """For each stage, the first unit that it holds and the one after its last."""
    ends = [schedule.units(length, stage.recent) for stage in group.stages]
    oldest = schedule.units(window_start(length, group.layer.window))
    return [(ends[age + 1] if age + 1 < len(ends) else oldest, end) for age, end in enumerate(ends)]


def exact_start(schedule: Schedule, group: HeadGroup, length: Length) -> Length:
    """The first token after the sink that is held exact. A page that is still filling outlives a sliding window."""
    if group.stages:
        return schedule.boundary(length, group.stages[0].recent)
    return at_least(window_start(length, group.layer.window), schedule.sink)


def exact_tokens(schedule: Schedule, group: HeadGroup, length: Length) -> Length:
    sinks = at_least(at_most(length, schedule.sink) - window_start(length, group.layer.window), 0)
    return sinks + at_least(length - exact_start(schedule, group, length), 0)


def values_held(group: HeadGroup, length: Length) -> Length:
    return (length - window_start(length, group.layer.window)) * len(group.heads) * group.channels


def exact_bytes_at(plan: Plan, length: int) -> int:
    """The size of an unquantized 16-bit cache of one sequence."""
    return EXACT_BYTES * sum(values_held(group, length) for group in plan.all_groups())


def group_bytes_at(schedule: Schedule, group: HeadGroup, unit_bytes: Sequence[float], length: int) -> float:
    """What a group holds of one sequence, given the mean size of a unit, all heads together, in each stage."""
    spans = held_units(schedule, group, length)
    stored = sum((stop - first) * size for (first, stop), size in zip(spans, unit_bytes, strict=True) if stop > first)
    return stored + exact_tokens(schedule, group, length) * len(group.heads) * group.channels * EXACT_BYTES


@dataclass
class Ledger:
    """Adds up the bytes of the sequences that pass through a plan. Nothing leaves the device before `settle`."""

    plan: Plan
    _pending: list[tuple[HeadGroup, list[Tensor], Tensor]] = field(default_factory=list)
    _unit_bytes: dict[str, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0]))  # sum, count
    _bytes: float = 0.0
    _values: float = 0.0
    saw_stored: bool = False  # whether any scored query read a stored token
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
            self._values += batch * int(values_held(group, lengths).sum())
            exact = int(exact_tokens(schedule, group, lengths).sum()) * len(group.heads) * group.channels
            self._bytes += batch * exact * EXACT_BYTES
            for stage, size, (first, stop) in zip(
                group.stages, sizes, held_units(schedule, group, lengths), strict=False
            ):
                before = torch.nn.functional.pad(size.cpu().double().sum(0).cumsum(0), (1, 0))
                self._bytes += float((before[stop] - before[first]).sum())
                self.saw_stored |= bool((stop > first).any())
                total = self._unit_bytes[group.key(stage)]
                total[:] = total[0] + float(before[-1]), total[1] + size.numel()
            if sizes:
                self.largest[group.layer.index] = max(self.largest.get(group.layer.index, 0.0), float(largest))
        self._pending.clear()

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
        groups = self.plan.all_groups()
        return sum(group_bytes_at(self.plan.schedule, group, self.unit_bytes(group), length) for group in groups)
