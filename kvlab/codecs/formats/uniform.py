"""M0: evenly spaced levels, with a scale for each token and group of channels."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.formats.grouped import MIN_SCALE, GroupPacked, WordOrder, split_groups
from kvlab.codecs.formats.scaled import Scaled
from kvlab.numerics.casts import saturate
from kvlab.numerics.floats import constant


@dataclass(frozen=True)
class Uniform(GroupPacked, Scaled):
    """Rounds to levels from each group's minimum to its maximum (affine), or from -absmax to absmax (symmetric).

    Parts: `payload`; fp16 `scales` and, if affine, `bias`, each `[pages, heads, tokens, groups]`.
    """

    name = "m0"

    bits: int = 4
    group_size: int = 32
    layout: WordOrder = "group_major"
    scheme: Literal["affine", "symmetric"] = "affine"

    @property
    def _top(self) -> int:
        """The number of steps from the bias, or from zero, to the highest level."""
        return 2**self.bits - 1 if self.scheme == "affine" else 2 ** (self.bits - 1) - 1

    def quantize(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        """Whole numbers of steps, `[pages, heads, tokens, groups, size]`, and the metadata."""
        groups = split_groups(x, self.group_size)
        if x.is_cpu:  # where aminmax is slower
            low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        else:
            low, high = groups.aminmax(dim=-1, keepdim=True)
        span = high - low if self.scheme == "affine" else torch.maximum(high, -low)
        scales = (span / constant(self._top, x.device, x.dtype)).clamp_(MIN_SCALE, torch.finfo(x.dtype).max)
        metadata = {"scales": saturate(scales[..., 0])}
        if self.scheme == "symmetric":
            return (groups / scales).round_(), metadata
        steps = (groups - low).div_(scales).round_().clamp_max_(self._top)
        return steps, {**metadata, "bias": saturate(low[..., 0])}

    def pack(self, codes: Tensor, site: Site) -> Tensor:
        """Symmetric steps have a sign, so they are stored counting from the lowest level."""
        return super().pack(codes.add_(self._top) if self.scheme == "symmetric" else codes, site)

    def unpack(self, payload: Tensor, site: Site) -> Tensor:
        codes = super().unpack(payload, site)
        return codes.short().sub_(self._top) if self.scheme == "symmetric" else codes
