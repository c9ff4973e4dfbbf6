"""All tokens of a page as one vector."""

from dataclasses import dataclass, replace

from torch import Tensor

from kvlab.codecs.base import Parts, Site, Traits
from kvlab.codecs.wrapper import Wrapper


@dataclass(frozen=True)
class JoinTokens(Wrapper):
    """Hands `inner` one token of `tokens * channels`, so a group runs on into the next token instead of padding."""

    name = "join_tokens"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_any_shape()

    @property
    def traits(self) -> Traits:
        return replace(self.inner.traits, spans_tokens=True)

    def inner_site(self, site: Site) -> Site:
        return replace(site, positions=site.positions[:, :1], channels=site.shape[2] * site.channels, rope=None)

    def inward(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        return x.flatten(2)[:, :, None], {}

    def outward(self, y: Tensor, own: Parts, site: Site) -> Tensor:
        return y.reshape(site.shape)
