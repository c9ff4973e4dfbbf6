"""Groups that run over tokens, so that each channel has scales of its own (KIVI, arXiv:2402.02750)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site, Traits
from kvlab.codecs.wrapper import Grouping, Wrapper, grouping_of


@dataclass(frozen=True)
class PerChannel(Wrapper):
    """Hands `inner` the page transposed, so its `group_size` counts tokens.

    A short last group is filled with repeats of its own tokens and paid for in full. Zeros would stretch the range of
    a channel that lies far from zero.
    """

    name = "per_channel"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_any_shape()

    @property
    def traits(self) -> Traits:
        return replace(self.inner.traits, spans_tokens=True)

    @property
    def grouping(self) -> Grouping:
        inner = grouping_of(self.inner)
        return replace(inner, over_tokens=not inner.over_tokens)

    def inner_site(self, site: Site) -> Site:
        pages, _, tokens, channels = site.shape
        rows = torch.arange(channels, device=site.device).expand(pages, channels)
        return replace(site, positions=rows, channels=tokens + -tokens % self._group_tokens, rope=None)

    def inward(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        if short := x.shape[-2] % self._group_tokens:
            repeats = torch.arange(self._group_tokens - short, device=x.device) % short
            x = torch.cat([x, x[..., -short:, :].index_select(-2, repeats)], -2)
        return x.mT.contiguous(), {}

    def outward(self, y: Tensor, own: Parts, site: Site) -> Tensor:
        return y.mT[..., : site.shape[2], :].contiguous()

    @property
    def _group_tokens(self) -> int:
        grouping = self.grouping
        return grouping.size if grouping.over_tokens and grouping.size else 1
