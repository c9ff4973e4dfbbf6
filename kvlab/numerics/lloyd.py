"""Lloyd-Max levels, and rounding to the nearest of a set of levels."""

import math
from functools import cache

import torch
from torch import Tensor

from kvlab.errors import require

_NEWTON_STEPS = 12
_COMPARE_UP_TO = 32  # levels; on a CPU, so many vectorized comparisons still beat a binary search


@cache
def gaussian_levels(bits: int) -> tuple[float, ...]:
    """The `2**bits` rising levels that give a unit Gaussian the least squared error (Max, 1960)."""
    require(1 <= bits <= 8, f"Lloyd-Max levels have 1 to 8 bits, not {bits}.")
    # Each positive level is the mean of its cell. Lloyd's iteration needs some 4**bits steps to get there, so this
    # takes Newton steps from the high-resolution optimum, the quantiles of a Gaussian of variance 3.
    half = 2 ** (bits - 1)
    ranks = torch.arange(half, dtype=torch.float64, device="cpu")
    levels = math.sqrt(3) * torch.special.ndtri(0.5 + (ranks + 0.5) / (2 * half))
    for _ in range(_NEWTON_STEPS):
        edges = torch.cat([levels.new_zeros(1), (levels[:-1] + levels[1:]) / 2, levels.new_full((1,), 40.0)])
        density = torch.exp(-edges.square() / 2) / math.sqrt(2 * math.pi)
        mass = -torch.special.ndtr(-edges).diff()
        means = -density.diff() / mass
        by_lower = density[:-1] * (means - edges[:-1]) / mass / 2
        by_lower[0] = 0  # the edge at zero does not move
        by_upper = density[1:] * (edges[1:] - means) / mass / 2
        slope = (by_lower + by_upper - 1).diag() + by_lower[1:].diag(-1) + by_upper[:-1].diag(1)
        levels = levels - torch.linalg.solve(slope, means - levels)
    return tuple(torch.cat([-levels.flip(0), levels]).tolist())


def nearest_level(x: Tensor, levels: Tensor) -> Tensor:
    """For each value of `x`, `[..., count]`, the uint8 index of the nearest level; a tie takes the lower.

    `levels` rise, and are `[levels]` for all of `x` or `[..., levels]` for each row. There are 256 at most.
    """
    edges = (levels[..., :-1] + levels[..., 1:]) / 2
    if levels.shape[-1] > _COMPARE_UP_TO:
        return torch.searchsorted(edges.contiguous(), x.contiguous(), out_int32=True).to(torch.uint8)
    x = x.detach()
    # A comparison is faster when it writes the type that it reads.
    index, above = torch.zeros_like(x), torch.empty_like(x)
    for edge in edges.detach().split(1, -1):
        index += torch.gt(x, edge, out=above)
    return index.to(torch.uint8)
