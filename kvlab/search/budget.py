"""What a search aims for, and how it counts bits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from kvlab.cache.accounting import Ledger, held_bytes, values_held
from kvlab.layout import Layer, Layout
from kvlab.policies.plan import HeadGroup
from kvlab.policies.schedule import Schedule


@dataclass(frozen=True)
class Target:
    """The least KL within `bits`, or else the fewest bits within a loss: `kl` or `task_drop`."""

    bits: float | None = None
    kl: float | None = None
    task_drop: float | None = None

    @property
    def loss(self) -> float | None:
        return self.kl if self.task_drop is None else self.task_drop

    def excess_bits(self, bits: float) -> float:
        # Rounded, since bytes that heads share are split in float32.
        return 0 if self.bits is None else max(round(bits - self.bits, 6), 0)

    def excess(self, bits: float, loss: float) -> float:
        if self.bits is not None:
            return self.excess_bits(bits)
        assert self.loss is not None
        return max(loss - self.loss, 0)

    def rank(self, bits: float, loss: float) -> tuple[float, ...]:
        """Less is better: all that meet the target come first, then the nearest."""
        return (self.excess(bits, loss), *((round(bits, 6), loss) if self.bits is None else (loss, bits)))


@dataclass(frozen=True, eq=False)
class BitCounter:
    """Sizes in the mean over sequences of `lengths`. Pages of a variable rate count as larger by the share `margin`."""

    layout: Layout
    lengths: Tensor
    margin: float = 0.0
    _held: dict[object, list[float]] = field(default_factory=dict, init=False, repr=False)

    def values(self, layer: Layer) -> float:
        group = HeadGroup(layer, "KV", tuple(range(layer.kv_heads)), ())
        return float(values_held(group, self.lengths).double().mean())

    @cached_property
    def bits_per_byte(self) -> float:
        """The bits per value that one byte held adds."""
        return 8 / sum(map(self.values, self.layout.cached))

    def group_bytes(self, schedule: Schedule, group: HeadGroup, token_bytes: Sequence[float]) -> list[float]:
        """The bytes of a group's exact tokens and of each stage, given the size of a token in each."""
        key = schedule, group.layer.reach, len(group.heads) * group.channels, *(own.recent for own in group.stages)
        if key not in self._held:
            totals = held_bytes(schedule, group, self.lengths, [schedule.unit] * len(group.stages))
            self._held[key] = [total / len(self.lengths) for total in totals]
        exact, *tokens = self._held[key]
        return [exact] + [
            count * size * (1 if stage.codec.traits.fixed_rate else 1 + self.margin) if count else 0.0
            for stage, count, size in zip(group.stages, tokens, token_bytes, strict=True)
        ]

    def bits(self, ledger: Ledger) -> float:
        """If pages are of the mean size that `ledger` saw."""
        schedule = ledger.plan.schedule
        return self.bits_per_byte * sum(
            sum(self.group_bytes(schedule, group, [size / schedule.unit for size in ledger.unit_bytes(group)]))
            for group in ledger.plan.all_groups()
        )
