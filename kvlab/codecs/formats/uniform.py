"""M0: evenly spaced levels, with a scale for each token and group of channels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kvlab.codecs.base import Coded, Parts, Site
from kvlab.codecs.formats.grouped import (
    MIN_SCALE,
    PageMode,
    WordOrder,
    check_group_size,
    coded_groups,
    join_groups,
    pack_groups,
    payload_group_axis,
    split_groups,
    unpack_groups,
)
from kvlab.errors import require
from kvlab.numerics.casts import saturate

_CPU_RUN = 2**18  # values


@dataclass(frozen=True)
class Uniform(PageMode):
    """Rounds to levels from each group's minimum to its maximum (affine), or from -absmax to absmax (symmetric).

    Parts: `payload`; fp16 `scales` and, if affine, `bias`, each `[pages, heads, tokens, groups]`.
    """

    name = "m0"

    bits: int = 4
    group_size: int = 32
    layout: WordOrder = "group_major"
    scheme: Literal["affine", "symmetric"] = "affine"

    def __post_init__(self) -> None:
        require(2 <= self.bits <= 8, f"bits must be 2 to 8, not {self.bits}.")
        check_group_size(self.group_size)

    @property
    def group_axes(self) -> Mapping[str, int]:
        return {"payload": payload_group_axis(self.layout), "scales": -1, "bias": -1}

    def encode(self, x: Tensor, site: Site) -> Parts:
        runs = []
        for pages in _runs(site):
            steps, metadata = self._round(x[pages])
            if self.scheme == "symmetric":
                steps += self._top
            runs.append({"payload": pack_groups(steps, self.bits, self.layout), **metadata})
        return {name: torch.cat([run[name] for run in runs]) for name in runs[0]}

    def decode(self, parts: Parts, site: Site) -> Tensor:
        groups = parts["scales"].new_empty((*parts["scales"].shape, self.group_size), dtype=site.dtype)
        for pages in _runs(site):
            run = {name: part[pages] for name, part in parts.items()}
            steps = groups[pages].copy_(unpack_groups(run["payload"], self.bits, self.group_size, self.layout))
            if self.scheme == "symmetric":
                steps -= self._top
            self._scale(steps, run)
        return join_groups(groups, site.channels)

    def round_trip(self, x: Tensor, site: Site) -> Coded:
        steps, metadata = self._round(x)
        size = 2 * len(metadata) * steps.shape[2] * steps.shape[3]
        return coded_groups(self._scale(steps, metadata), site, self.bits, size)

    @property
    def _top(self) -> int:
        """The number of steps from the bias, or from zero, to the highest level."""
        return 2**self.bits - 1 if self.scheme == "affine" else 2 ** (self.bits - 1) - 1

    def _round(self, x: Tensor) -> tuple[Tensor, Parts]:
        """Whole numbers of steps, `[pages, heads, tokens, groups, size]`, and the metadata."""
        groups = split_groups(x.detach(), self.group_size)
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        span = high - low if self.scheme == "affine" else torch.maximum(high, -low)
        scales = (span / span.new_full((), self._top)).clamp_(MIN_SCALE, torch.finfo(x.dtype).max)
        metadata = {"scales": saturate(scales[..., 0])}
        if self.scheme == "symmetric":
            return (groups / scales).round_(), metadata
        steps = (groups - low).div_(scales).round_().clamp_max_(self._top)
        return steps, {**metadata, "bias": saturate(low[..., 0])}

    def _scale(self, steps: Tensor, metadata: Parts) -> Tensor:
        """Turn `steps` into values, in place."""
        steps *= metadata["scales"].to(steps.dtype)[..., None]
        return steps.add_(metadata["bias"].to(steps.dtype)[..., None]) if self.scheme == "affine" else steps


def _runs(site: Site) -> list[slice]:
    """Runs of pages to code at a time: on a CPU, few enough that the many passes of packing stay in its cache."""
    pages, heads, tokens, channels = site.shape
    step = max(1, _CPU_RUN // (heads * tokens * channels))
    if site.device.type != "cpu" or pages <= step:
        return [slice(None)]
    return [slice(start, start + step) for start in range(0, pages, step)]
