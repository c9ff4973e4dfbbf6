"""Spending bytes across layers by equal marginal return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


@dataclass(frozen=True)
class Option(Generic[T]):
    size: float
    kl: float
    choice: T


def front(options: Sequence[Option[T]]) -> list[Option[T]]:
    """The options that no other beats in both size and KL, smallest first."""
    sizes, kls = np.array([own.size for own in options]), np.array([own.kl for own in options])
    return [options[index] for index in front_indices(sizes, kls)]


def front_indices(sizes: NDArray[np.float64], kls: NDArray[np.float64]) -> list[int]:
    order = np.lexsort((kls, sizes))
    better = np.ones(len(order), bool)
    better[1:] = kls[order[1:]] < np.fmin.accumulate(kls[order[:-1]])
    return list(order[better].tolist())


def allocate(groups: Sequence[Sequence[Option[T]]], *, size: float = np.inf, kl: float = -np.inf) -> list[Option[T]]:
    """One option of each group: the least KL within `size`, or the least size that reaches `kl`.

    From the smallest options it takes, again and again, the affordable upgrade that removes most KL per byte. If even
    the smallest options exceed `size`, it returns those.
    """
    fronts = [front(group) for group in groups]
    longest = max(map(len, fronts))
    padded = [own + own[-1:] * (longest - len(own)) for own in fronts]
    sizes = np.array([[option.size for option in own] for own in padded], float)
    kls = np.array([[option.kl for option in own] for own in padded])
    rows, chosen = np.arange(len(fronts)), np.zeros(len(fronts), int)
    while (excess := kls[rows, chosen].sum() - kl) > 0:
        extra = sizes - sizes[rows, chosen, None]
        affordable = (extra > 0) & (extra <= size - sizes[rows, chosen].sum())
        if not affordable.any():
            break
        # KL removed beyond the target is worth nothing, which keeps the last upgrade small.
        removed = np.minimum(kls[rows, chosen, None] - kls, excess)
        returns = np.divide(removed, extra, out=np.full_like(extra, -np.inf), where=affordable)
        row, column = divmod(int(returns.argmax()), longest)
        chosen[row] = column
    return [own[index] for own, index in zip(padded, chosen, strict=True)]
