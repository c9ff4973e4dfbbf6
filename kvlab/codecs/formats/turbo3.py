"""T3: three bits a value after a Hadamard rotation."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.formats.grouped import GroupPacked, WordOrder, join_groups, split_groups
from kvlab.errors import require
from kvlab.numerics.casts import saturate
from kvlab.numerics.floats import constant, look_up
from kvlab.numerics.hadamard import hadamard
from kvlab.numerics.lloyd import gaussian_levels, nearest_level


@dataclass(frozen=True)
class Turbo3(GroupPacked):
    """Rotates each group, which makes it nearly Gaussian, and rounds it to a Gaussian's eight Lloyd-Max levels.

    Parts: `payload`; fp16 `scales` `[pages, heads, tokens, groups]`, which give each group its norm back.
    """

    name = "t3"
    bits = 3

    group_size: int = 32
    layout: WordOrder = "group_major"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.group_size.bit_count() == 1, f"group_size must be a power of two, not {self.group_size}.")

    def with_bits(self, bits: int) -> "Turbo3":
        require(bits == self.bits, f"T3 has 3 bits, not {bits}. Name another codec instead.")
        return self

    def quantize(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        groups = split_groups(x, self.group_size).contiguous()
        norms = groups.norm(dim=-1, keepdim=True)
        rms = (norms * math.sqrt(1 / self.group_size)).clamp_min(torch.finfo(x.dtype).tiny)
        levels = gaussian_levels(self.bits)
        codes = nearest_level(hadamard(groups, self.group_size).div_(rms), constant(levels, x.device, site.dtype))
        return codes, {"scales": saturate(norms[..., 0] / look_up(levels, codes, site.dtype).norm(dim=-1))}

    def restore(self, codes: Tensor, metadata: Parts, site: Site) -> Tensor:
        groups = hadamard(look_up(gaussian_levels(self.bits), codes, site.dtype), self.group_size)
        return join_groups(groups.mul_(metadata["scales"].to(site.dtype)[..., None]), site.channels)
