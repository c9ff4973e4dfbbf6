"""ggml's iq4_nl: 4-bit codes for 16 fixed levels that lie closer together near zero."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from kvlab.codecs.base import Parts
from kvlab.codecs.formats.ggml import Blocks, first_extreme, reciprocal
from kvlab.numerics.floats import constant, look_up

_NEGLIGIBLE = 1e-15
_HALF_STEPS = 256


@dataclass(frozen=True)
class IQ4_NL(Blocks):
    """Follows the reference quantizer, which the cache uses. For weights, ggml also searches over scales."""

    name, bits, payload_size = "iq4_nl", 4, 16

    def round_blocks(self, x: Tensor) -> tuple[Tensor, Parts]:
        extreme = first_extreme(x)
        live = extreme.abs() >= _NEGLIGIBLE
        inverse = reciprocal(extreme / constant(_levels()[0], x.device)) * live
        halves = (x * inverse).mul_(2).floor_().add_(_HALF_STEPS)
        codes = look_up(_code_of_half_step(), halves.nan_to_num_().clamp_(0, 2 * _HALF_STEPS - 1)).to(torch.int8)
        # Refit the scale by least squares, weighting each value by its square.
        levels = self.levels(codes)
        weighted = x * x * levels
        cross, energy = _sum_in_order(weighted * x), _sum_in_order(weighted * levels)
        return codes, {"scales": torch.where(live & (energy > 0), cross / energy, 0)}

    def levels(self, codes: Tensor) -> Tensor:
        return look_up(_levels(), codes)


@cache
def _levels() -> tuple[int, ...]:
    from gguf.quants import IQ4_NL as Reference

    return tuple(Reference.kvalues)


@cache
def _code_of_half_step() -> tuple[int, ...]:
    # The levels are whole numbers, so the nearest one changes only at multiples of a half. A tie goes up.
    doubled_midpoints = [low + high for low, high in pairwise(_levels())]
    return tuple(bisect_right(doubled_midpoints, step) for step in range(-_HALF_STEPS, _HALF_STEPS))


def _sum_in_order(terms: Tensor) -> Tensor:
    # torch sums in another order than a C loop, which now and then changes the scale's last bit.
    first, *rest = terms.movedim(-1, 0).contiguous()
    for term in rest:
        first = first + term
    return first[..., None]
