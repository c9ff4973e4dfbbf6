"""T3: three bits a value after a Hadamard rotation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.formats.grouped import (
    PageMode,
    WordOrder,
    check_group_size,
    join_groups,
    pack_groups,
    payload_group_axis,
    split_groups,
    unpack_groups,
)
from kvlab.errors import require
from kvlab.numerics.casts import saturate
from kvlab.numerics.hadamard import hadamard
from kvlab.numerics.lloyd import gaussian_levels_on, nearest_level


@dataclass(frozen=True)
class Turbo3(PageMode):
    """Rotates each group, which makes it nearly Gaussian, and rounds it to a Gaussian's eight Lloyd-Max levels.

    Parts: `payload`; fp16 `scales` `[pages, heads, tokens, groups]`, which give each group its norm back.
    """

    name = "t3"
    bits: ClassVar[int] = 3

    group_size: int = 32
    layout: WordOrder = "group_major"

    def __post_init__(self) -> None:
        check_group_size(self.group_size)
        require(self.group_size.bit_count() == 1, f"group_size must be a power of two, not {self.group_size}.")

    @property
    def group_axes(self) -> Mapping[str, int]:
        return {"payload": payload_group_axis(self.layout), "scales": -1}

    def with_bits(self, bits: int) -> "Turbo3":
        require(bits == self.bits, f"T3 has 3 bits, not {bits}. Name another codec instead.")
        return self

    def encode(self, x: Tensor, site: Site) -> Parts:
        groups = split_groups(x.detach(), self.group_size).contiguous()
        norms = groups.norm(dim=-1, keepdim=True)
        rms = (norms * math.sqrt(1 / self.group_size)).clamp_min(torch.finfo(x.dtype).tiny)
        codes = nearest_level(hadamard(groups, self.group_size).div_(rms), self._levels(site))
        scales = norms[..., 0] / self._look_up(codes, site).norm(dim=-1)
        return {"payload": pack_groups(codes, self.bits, self.layout), "scales": saturate(scales)}

    def decode(self, parts: Parts, site: Site) -> Tensor:
        codes = unpack_groups(parts["payload"], self.bits, self.group_size, self.layout)
        groups = hadamard(self._look_up(codes, site), self.group_size)
        return join_groups(groups.mul_(parts["scales"].to(site.dtype)[..., None]), site.channels)

    def _levels(self, site: Site) -> Tensor:
        return gaussian_levels_on(self.bits, site.dtype, site.device)

    def _look_up(self, codes: Tensor, site: Site) -> Tensor:
        return self._levels(site).index_select(0, codes.flatten().int()).view(codes.shape)
