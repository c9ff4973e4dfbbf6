"""Hadamard rotation, which spreads a few large channels over all of them (QuaRot, arXiv:2404.00456)."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.wrapper import ChangeOfBasis
from kvlab.errors import require
from kvlab.numerics.hadamard import WIDEST_ROTATION, hadamard, largest_power_of_two_dividing
from kvlab.numerics.rope import Rope


@dataclass(frozen=True)
class Rotate(ChangeOfBasis):
    """Encodes each token in the orthonormal Sylvester Hadamard basis. It costs no bytes."""

    name = "rotate"

    block: int | None = None  # channels mixed together; by default the largest power of two that divides them
    signs: bool = False  # flip channels at random first, by the policy's seed

    def __post_init__(self) -> None:
        super().__post_init__()
        fits = self.block is None or (self.block > 1 and self.block.bit_count() == 1)
        require(fits, f"block must be a power of two, 2 or more, not {self.block}.")

    def check(self, site: Site) -> None:
        self._block(site)
        super().check(site)

    def inner_site(self, site: Site) -> Site:
        return site if site.rope in (None, Rope()) else replace(site, rope=None)  # RoPE's pairs get mixed up

    def inward(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        return hadamard(self._flip(x, site), self._block(site)), {}

    def outward(self, y: Tensor, own: Parts, site: Site) -> Tensor:
        return self._flip(hadamard(y, self._block(site)), site)

    def _flip(self, x: Tensor, site: Site) -> Tensor:
        return x * random_signs(f"rotate {site.seed}", x.shape[-1], x.dtype, x.device) if self.signs else x

    def _block(self, site: Site) -> int:
        # No block may straddle the keys and values of kind KV, since the query meets the keys alone.
        width = math.gcd(site.channels, site.key_channels)
        block = self.block or largest_power_of_two_dividing(width)
        require(block > 1, f"rotate cannot mix an odd number of channels ({width}). Leave the rotation out.")
        require(width % block == 0, f"rotate: block={block} does not divide {width} channels. Leave block unset.")
        require(block <= WIDEST_ROTATION, f"rotate mixes {WIDEST_ROTATION} channels at most, not {block}. Lower block.")
        return block


@lru_cache(maxsize=256)
def random_signs(seed: str, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[count]` of 1 and -1. They come from a hash, so no device or library version changes them."""
    with torch.inference_mode(False):
        stream = hashlib.shake_128(seed.encode()).digest(count)
        return torch.tensor([1 - 2 * (byte & 1) for byte in stream], dtype=dtype, device=device)
