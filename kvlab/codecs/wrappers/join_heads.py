"""All KV heads of a token as one vector."""

from dataclasses import dataclass, replace

from torch import Tensor

from kvlab.codecs.base import Parts, Site, Traits
from kvlab.codecs.wrapper import Wrapper
from kvlab.numerics.rope import Rope


@dataclass(frozen=True)
class JoinHeads(Wrapper):
    """Hands `inner` one head of `heads * channels`, so that a scale or a budget of outliers can cover them all."""

    name = "join_heads"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_any_shape()

    @property
    def traits(self) -> Traits:
        return replace(self.inner.traits, spans_heads=True)

    def inner_site(self, site: Site) -> Site:
        rope = site.rope if site.rope == Rope() else None
        return replace(site, heads=site.heads[:1], channels=len(site.heads) * site.channels, rope=rope)

    def inward(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        return x.transpose(1, 2).flatten(2)[:, None], {}

    def outward(self, y: Tensor, own: Parts, site: Site) -> Tensor:
        return y[:, 0].unflatten(2, (len(site.heads), site.channels)).transpose(1, 2).contiguous()
