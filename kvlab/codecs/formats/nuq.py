"""Non-uniform levels fitted on calibration text (KVQuant, Hooper et al. 2024, arXiv:2401.18079)."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from kvlab.codecs.base import Coded, Parts, Sample, Site, Traits
from kvlab.codecs.formats.bit_packed import BitPacked
from kvlab.errors import InputError, require
from kvlab.numerics.casts import in_float64, saturate
from kvlab.numerics.lloyd import nearest_level

_BINS = 2**14
_LLOYD_STEPS = 200


@dataclass(frozen=True)
class NonUniform(BitPacked):
    """Rounds to levels that k-means found for each head.

    With `scale=token` a token's range is first mapped to -1 .. 1, and kept as fp16 `midpoints` and `radii`,
    `[pages, heads, tokens, 1]`. With `scale=none` the codes are all there is, which suits `channel_range`.

    Tables: `levels`, `[heads, 2**bits]`; with `scale=none`, also the calibration's `limits`, `[heads, 2]`.
    """

    name = "nuq"

    bits: int = 3
    scale: Literal["token", "none"] = "token"
    fisher: bool = True  # weigh each calibration value by its squared gradient

    @property
    def traits(self) -> Traits:
        return Traits(calibrated=True, needs_gradients=self.fisher)

    def fit(self, sample: Sample, site: Site) -> dict[str, Tensor]:
        values, metadata = self._normalize(sample.values.detach())
        gradients = sample.gradients if self.fisher else torch.ones_like(values)
        if gradients is None:
            raise InputError("nuq was calibrated without gradients. Set fisher=false.")
        # An error in the unit range grows by the radius.
        weights = in_float64(gradients) * (in_float64(metadata["radii"]) if metadata else 1)
        by_head = (x.transpose(0, 1).flatten(1) for x in (in_float64(values), weights.square_()))
        levels = [_k_means(mass, moment, self.bits) for mass, moment in _histograms(*by_head).cpu().numpy()]
        tables = {"levels": torch.tensor(np.stack(levels), dtype=torch.float32).to(values.device)}
        if self.scale == "none":
            tables["limits"] = torch.stack([values.amin((0, 2, 3)), values.amax((0, 2, 3))], -1).float()
        return tables

    def quantize(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        values, metadata = self._normalize(x)
        return nearest_level(values.flatten(2), self._levels(site)).reshape(x.shape), metadata

    def restore(self, codes: Tensor, metadata: Parts, site: Site) -> Tensor:
        values = self._levels(site).gather(-1, codes.flatten(2).long()).reshape(site.shape)
        return values * metadata["radii"] + metadata["midpoints"] if self.scale == "token" else values

    def round_trip(self, x: Tensor, site: Site) -> Coded:
        coded = super().round_trip(x, site)
        if self.scale == "token":
            return coded
        low, high = site.tables["limits"][:, None, None].unbind(-1)
        return replace(coded, notes={"clipped": ((x < low) | (x > high)).float().mean((-2, -1))})

    def _normalize(self, x: Tensor) -> tuple[Tensor, Parts]:
        if self.scale == "none":
            return x, {}
        low, high = x.amin(-1, keepdim=True) / 2, x.amax(-1, keepdim=True) / 2
        midpoints, radii = saturate(high + low), saturate(high - low)
        values = (x - midpoints).div_(radii.to(x.dtype).clamp_min(1e-8)).clamp_(-1, 1)
        return values, {"midpoints": midpoints, "radii": radii}

    def _levels(self, site: Site) -> Tensor:
        """`[pages, heads, 2**bits]`"""
        require("levels" in site.tables, "nuq has no levels yet. Calibrate it, and pass its tables in the site.")
        return site.tables["levels"].to(site.dtype).expand(site.shape[0], -1, -1)


def _histograms(values: Tensor, weights: Tensor) -> Tensor:
    """Of rows `[heads, count]`: each bin's weight, and its sum of weighted values, as `[heads, 2, bins]`."""
    low, high, mean = values.amin(1, keepdim=True), values.amax(1, keepdim=True), weights.mean(1, keepdim=True)
    # A trace of equal weight settles the levels where the gradients are all zero.
    weights = (weights / mean.where(mean > 0, 1)).add_(1e-9)
    bins = (values - low).div_(high - low).nan_to_num_(0).mul_(_BINS).long().clamp_max_(_BINS - 1)
    sums = (values.new_zeros(len(values), _BINS).scatter_add_(1, bins, x) for x in (weights, weights * values))
    return torch.stack(list(sums), 1)


def _k_means(mass: np.ndarray, moment: np.ndarray, bits: int) -> np.ndarray:
    """Rising levels of least weighted squared error. Lloyd's steps run on a histogram, whatever the sample's size."""
    mass, moment = mass[mass > 0], moment[mass > 0]
    points = moment / mass
    if len(points) == 1:
        return points.repeat(2**bits)
    # The best levels are about as dense as the cube root of the density (Panter and Dite, 1951).
    spread = np.cumsum(np.cbrt(mass * np.gradient(points) ** 2))
    levels = np.interp((np.arange(2**bits) + 0.5) / 2**bits * spread[-1], spread, points)
    sums = np.pad([mass, moment], ((0, 0), (0, 1)))  # the last cells may be empty, and start past the end
    for _ in range(_LLOYD_STEPS):
        edges = np.concatenate([[0], points.searchsorted((levels[1:] + levels[:-1]) / 2, "right"), [len(points)]])
        held, total = np.add.reduceat(sums, edges[:-1], 1)
        moved = np.sort(np.divide(total, held, out=levels.copy(), where=edges[1:] > edges[:-1]))
        if np.array_equal(moved, levels):
            break
        levels = moved
    return levels
