"""Two things that engines do beside their block formats. Neither costs any bytes."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kvlab.codecs.base import Codec, Parts, Site, Traits
from kvlab.codecs.wrapper import ChangeOfBasis, Wrapper
from kvlab.errors import require


@dataclass(frozen=True)
class Interleave(ChangeOfBasis):
    """Puts the channels in the order 0, d/2, 1, d/2 + 1, ..., so that each RoPE pair lies side by side."""

    name = "interleave"

    def check(self, site: Site) -> None:
        require(site.channels % 2 == 0, f"interleave pairs channels, so it needs an even number, not {site.channels}.")
        require(site.kind != "KV", "interleave reorders keys or values, not both side by side.")
        super().check(site)

    def inner_site(self, site: Site) -> Site:
        return site if site.rope is None else replace(site, rope=None)

    def inward(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        return torch.stack(x.chunk(2, -1), -1).flatten(-2), {}

    def outward(self, y: Tensor, own: Parts, site: Site) -> Tensor:
        return torch.cat([y[..., 0::2], y[..., 1::2]], -1)


@dataclass(frozen=True)
class QuantizedQuery(Wrapper):
    """Stores keys with `inner`, and rounds each query with `queries` before it meets them."""

    name = "quantized_query"

    queries: Codec  # any scale per head is per KV head, and serves that head's queries

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.queries.traits == Traits(),
            f"queries cannot use {self.queries.mode}: it must round each token alone, uncalibrated. Try q8_0 or fp8.",
        )

    @cached_property
    def traits(self) -> Traits:
        return replace(self.inner.traits, transforms_query=True)

    def check(self, site: Site) -> None:
        super().check(site)
        self.queries.check(replace(site, kind="K", channels=site.key_channels or site.channels, key_channels=0))

    def query(self, q: Tensor, site: Site) -> Tensor:
        grouped = super().query(q, site).reshape(len(q), len(site.heads), -1, q.shape[-1])
        query_site = Site.of(grouped, heads=site.heads, layer=site.layer, seed=site.seed)
        return self.queries.round_trip(grouped, query_site).values.reshape(q.shape)
