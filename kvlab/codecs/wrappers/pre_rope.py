"""Keys as they were before RoPE, where large channels stay put from token to token (KVQuant, arXiv:2401.18079)."""

from dataclasses import dataclass, replace

from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.wrapper import Wrapper
from kvlab.errors import InputError
from kvlab.numerics.rope import Rope


@dataclass(frozen=True)
class PreRope(Wrapper):
    """Undoes the model's RoPE before encoding and applies it after decoding. Unrotated values pass unchanged."""

    name = "pre_rope"

    def check(self, site: Site) -> None:
        _rope(site)
        super().check(site)

    def inner_site(self, site: Site) -> Site:
        return replace(site, rope=Rope())

    def inward(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        return _rope(site).undo(x, site.positions), {}

    def outward(self, y: Tensor, own: Parts, site: Site) -> Tensor:
        return _rope(site).apply(y, site.positions)


def _rope(site: Site) -> Rope:
    if site.rope is None:
        raise InputError(
            f"pre_rope does not know the RoPE of layer {site.layer}. Use a model or a trace that kvlab captured, "
            "not an imported one, and make pre_rope the outermost wrapper."
        )
    return site.rope
