"""Asymmetric rounding with a clipped range, as QuaRot (arXiv:2404.00456) applies it to the cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.formats.bit_packed import BitPacked
from kvlab.errors import require
from kvlab.numerics.casts import saturate


@dataclass(frozen=True)
class ZeroPoint(BitPacked):
    """Evenly spaced levels, one of them zero, over `clip` times the range of a token's head.

    Parts: `payload`; fp16 `scales` and `zero_points`, `[pages, heads, tokens, 1]`.
    """

    name = "zero_point"

    bits: int = 4
    clip: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.clip <= 1, f"clip must be above 0 and at most 1, not {self.clip}.")

    def quantize(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        top = 2**self.bits - 1
        low = x.amin(-1, keepdim=True).clamp_max(0) * self.clip
        high = x.amax(-1, keepdim=True).clamp_min(0) * self.clip
        scales = saturate((high - low) / x.new_full((), top))
        step = scales.to(x.dtype).clamp_min(1e-8)
        zero = (-low / step).round().clamp(0, top)
        codes = (x / step).round_().add_(zero).clamp_(0, top)
        return codes.to(torch.int16).to(torch.uint8), {"scales": scales, "zero_points": saturate(zero)}

    def restore(self, codes: Tensor, metadata: Parts, site: Site) -> Tensor:
        return (codes.to(site.dtype) - metadata["zero_points"]) * metadata["scales"]
