"""Dense-and-sparse coding: the largest values are kept apart (KVQuant, arXiv:2401.18079)."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site, Traits
from kvlab.codecs.formats.grouped import join_groups, split_groups
from kvlab.codecs.wrapper import Wrapper
from kvlab.errors import require
from kvlab.numerics.casts import saturate, sum_dtype
from kvlab.numerics.packing import pack_bytes, unpack_bytes


@dataclass(frozen=True)
class Outliers(Wrapper):
    """Keeps the values of largest magnitude in fp16, each with an index of `ceil(log2(values searched))` bits.

    Every token or page keeps the same number, so the rate is fixed. The dense part still spends a code on each hole.
    """

    name = "outliers"

    share: float = 0.01  # rounded to a whole number of values, at least one
    per: Literal["token", "page"] = "token"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.share <= 0.5, f"share must be above 0 and at most 0.5 (1% is 0.01), not {self.share}.")

    @property
    def traits(self) -> Traits:
        traits = self.inner.traits
        return replace(traits, spans_tokens=traits.spans_tokens or self.per == "page")

    def inward(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        rows = self._rows(x)
        count, bits = self._count_and_index_bits(rows)
        # Floats that are not negative sort as their bits do. The index breaks ties, which topk leaves to the device.
        rank = (rows.abs().float().view(torch.int32).long() << 32) - torch.arange(rows.shape[-1], device=x.device)
        index = rank.topk(count).indices
        holes = torch.zeros_like(rows, dtype=torch.bool).scatter(-1, index, True).reshape(x.shape)
        return self._fill(x, holes), {"values": saturate(rows.gather(-1, index)), "indices": pack_bytes(index, bits)}

    def outward(self, y: Tensor, own: Parts, site: Site) -> Tensor:
        rows = self._rows(y)
        count, bits = self._count_and_index_bits(rows)
        index = unpack_bytes(own["indices"], bits, count).long()
        return rows.scatter(-1, index, own["values"].to(y.dtype)).reshape(y.shape)

    def inward_gradients(self, gradients: Tensor, own: Parts, site: Site) -> Tensor:
        return self.outward(gradients, own | {"values": torch.zeros_like(own["values"])}, site)

    def _rows(self, x: Tensor) -> Tensor:
        return x if self.per == "token" else x.flatten(-2)

    def _count_and_index_bits(self, rows: Tensor) -> tuple[int, int]:
        width = rows.shape[-1]
        return max(1, round(self.share * width)), max(1, (width - 1).bit_length())

    def _fill(self, x: Tensor, holes: Tensor) -> Tensor:
        """`x` with each hole at the mean of the rest of its group. A zero could lie far outside the group's range."""
        grouping = self.grouping
        if grouping.over_tokens:
            x, holes = x.mT, holes.mT
        width = x.shape[-1]
        size = grouping.size or width
        total, count = (
            split_groups(part, size).sum(-1, keepdim=True, dtype=sum_dtype(x))
            for part in (x.masked_fill(holes, 0), ~holes)
        )
        means = (total / count.clamp_min(1)).to(x.dtype).expand(*total.shape[:-1], size)
        filled = torch.where(holes, join_groups(means, width), x)
        return filled.mT if grouping.over_tokens else filled
