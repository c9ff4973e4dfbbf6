"""Spending bytes across layers by equal marginal return."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


@dataclass(frozen=True)
class Option(Generic[T]):
    size: float
    kl: float
    choice: T


@dataclass(frozen=True)
class Front(Generic[T]):
    """The options that no other beats in both size and KL, smallest first. Few are chosen, so `choice` makes them."""

    sizes: NDArray[np.float64]
    kls: NDArray[np.float64]
    choice: Callable[[int], T]

    @classmethod
    def among(cls, sizes: NDArray[np.float64], kls: NDArray[np.float64], choice: Callable[[int], T]) -> Self:
        kept = front_indices(sizes, kls)
        return cls(sizes[kept], kls[kept], lambda at: choice(kept[at]))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, at: int) -> Option[T]:
        return Option(self.sizes[at], self.kls[at], self.choice(at))

    def __or__(self, other: "Front[T]") -> "Front[T]":
        sizes, kls = np.concatenate([self.sizes, other.sizes]), np.concatenate([self.kls, other.kls])
        return Front.among(sizes, kls, lambda at: self.choice(at) if at < len(self) else other.choice(at - len(self)))


def front(options: Sequence[Option[T]]) -> Front[T]:
    sizes, kls = np.array([own.size for own in options], float), np.array([own.kl for own in options], float)
    return Front.among(sizes, kls, lambda at: options[at].choice)


def front_indices(sizes: NDArray[np.float64], kls: NDArray[np.float64]) -> NDArray[np.intp]:
    order = np.lexsort((kls, sizes))
    better, ordered = np.ones(len(order), bool), kls[order]
    better[1:] = ordered[1:] < np.fmin.accumulate(ordered[:-1])
    return order[better]


def allocate(
    groups: Sequence[Front[T] | Sequence[Option[T]]], *, size: float = np.inf, kl: float = -np.inf
) -> list[Option[T]]:
    """One option of each group: the least KL within `size`, or the least size that reaches `kl`.

    From the smallest options it takes, again and again, the affordable upgrade that removes most KL per byte. If even
    the smallest options exceed `size`, it returns those.
    """
    fronts = [own if isinstance(own, Front) else front(own) for own in groups]
    chosen = [0] * len(fronts)
    sizes, kls = np.array([own.sizes[0] for own in fronts]), np.array([own.kls[0] for own in fronts])
    room, excess = size - sizes.sum(), kls.sum() - kl
    upgrades: list[tuple[float, int, int]] = []  # a heap of each front's best: the KL added per byte, and its place

    def offer(row: int) -> None:
        own, first = fronts[row], chosen[row] + 1
        extra = own.sizes[first:] - sizes[row]
        if count := extra.searchsorted(room, "right"):
            # KL removed beyond the target is worth nothing, which keeps the last upgrade small.
            returns = np.minimum(kls[row] - own.kls[first : first + count], excess) / extra[:count]
            best = int(returns.argmax())
            heapq.heappush(upgrades, (-float(returns[best]), row, first + best))

    for row in range(len(fronts)):
        offer(row)
    while upgrades and excess > 0:
        promised, row, at = heapq.heappop(upgrades)
        own = fronts[row]
        # Returns only fall as the room and the excess shrink, so one that still holds is the best of all.
        extra = own.sizes[at] - sizes[row]
        if extra <= room and not min(kls[row] - own.kls[at], excess) / extra < -promised:
            chosen[row], sizes[row], kls[row] = at, own.sizes[at], own.kls[at]
            room, excess = size - sizes.sum(), kls.sum() - kl
        offer(row)
    return [own[at] for own, at in zip(fronts, chosen, strict=True)]
