"""Calibrated per-channel ranges, with which a key can be stored as soon as it is made (KVQuant, arXiv:2401.18079)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Sample, Site
from kvlab.codecs.wrapper import Wrapper
from kvlab.codecs.wrappers.outliers import Outliers
from kvlab.errors import InputError, require
from kvlab.numerics.rope import Rope


@dataclass(frozen=True)
class ChannelRange(Wrapper):
    """Maps the central `coverage` of each channel's calibration values to -1 .. 1. It clips nothing itself.

    A `coverage` of None is what the `outliers` inside it leave.
    Tables: `midpoints` and `radii`, `[heads, 1, channels]`.
    """

    name = "channel_range"
    added_traits = ("calibrated",)

    coverage: float | None = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coverage is None:
            inner = self.inner
            while isinstance(inner, Wrapper) and not isinstance(inner, Outliers):
                inner = inner.inner
            if not isinstance(inner, Outliers):
                raise InputError("coverage: null needs an outliers codec inside it. Give a number.")
            object.__setattr__(self, "coverage", 1 - inner.share)
        assert self.coverage is not None
        require(0 < self.coverage <= 1, f"coverage must be above 0 and at most 1, not {self.coverage}.")

    def fit(self, sample: Sample, site: Site) -> dict[str, Tensor]:
        assert self.coverage is not None
        tokens = sample.values.detach().permute(1, 3, 0, 2).flatten(2)  # [heads, channels, all tokens]
        rank = 1 + round((1 - self.coverage) / 2 * (tokens.shape[-1] - 1))
        low, high = (tokens.topk(rank, largest=top).values[:, None, :, -1].float() / 2 for top in (False, True))
        # A channel that never moved in calibration borrows a radius, so that it stays in range if it moves later.
        floor = (1e-3 * (high - low).mean(-1, keepdim=True)).clamp_min(1e-8)
        own = {"midpoints": high + low, "radii": torch.maximum(high - low, floor)}
        return self.join_names(own, super().fit(sample, replace(site, tables=self.join_names(own, {}))))

    def inner_site(self, site: Site) -> Site:
        rope = site.rope if site.rope == Rope() else None
        return replace(site, tables=self.split_names(site.tables)[1], rope=rope)

    def inward(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        midpoints, radii = self._ranges(site)
        return (x - midpoints) / radii, {}

    def outward(self, y: Tensor, own: Parts, site: Site) -> Tensor:
        midpoints, radii = self._ranges(site)
        return y * radii + midpoints

    def inward_gradients(self, gradients: Tensor, own: Parts, site: Site) -> Tensor:
        return gradients * self._ranges(site)[1]

    def query(self, q: Tensor, site: Site) -> Tensor:
        if not self.traits.transforms_query:
            return q
        # Keys divided by the radii meet a query multiplied by them.
        radii = self._ranges(site)[1][..., : q.shape[-1]].repeat_interleave(q.shape[1] // len(site.heads), 0)
        return super().query(q * radii, site) / radii

    def _ranges(self, site: Site) -> tuple[Tensor, Tensor]:
        own = self.split_names(site.tables)[0]
        require(own, "channel_range has no ranges yet. Calibrate it, and pass its tables in the site.")
        return own["midpoints"].to(site.dtype), own["radii"].to(site.dtype)
