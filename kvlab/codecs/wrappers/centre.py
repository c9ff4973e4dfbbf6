"""Centring, for keys with a large constant offset on a few channels."""

from dataclasses import dataclass

from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.wrapper import Grouping, Wrapper, grouping_of
from kvlab.numerics.casts import saturate, sum_dtype


@dataclass(frozen=True)
class Centre(Wrapper):
    """Subtracts each channel's mean over the page, and keeps it in fp16."""

    name = "centre"
    added_traits = ("spans_tokens",)

    @property
    def grouping(self) -> Grouping:
        inner = grouping_of(self.inner)
        return inner if inner.over_tokens else Grouping(over_tokens=True)

    def inward(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        # In float32 the order of the sum, which varies with the device and the batch, would reach the fp16 mean.
        mean = saturate(x.mean(-2, keepdim=True, dtype=sum_dtype(x)).to(x.dtype))
        return x - mean, {"mean": mean}

    def outward(self, y: Tensor, own: Parts, site: Site) -> Tensor:
        return y + own["mean"]

    def inward_gradients(self, gradients: Tensor, own: Parts, site: Site) -> Tensor:
        return gradients


@dataclass(frozen=True)
class Center(Centre):
    """`centre` in its other spelling."""

    name = "center"
