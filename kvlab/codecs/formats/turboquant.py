"""TurboQuant (Zandieh et al. 2025, arXiv:2504.19874): after a random rotation, every vector suits the same levels."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.formats.bit_packed import BitPacked
from kvlab.errors import require
from kvlab.numerics.casts import saturate, sum_dtype
from kvlab.numerics.floats import constant
from kvlab.numerics.hadamard import WIDEST_ROTATION
from kvlab.numerics.lloyd import gaussian_levels, nearest_level


@dataclass(frozen=True)
class TurboQuant(BitPacked):
    """Rotates a token's head, scales it to unit RMS and rounds to the Lloyd-Max levels of a Gaussian.

    Those levels shrink inner products. With `qjl`, the lowest of the `bits` goes instead to the signs of a Gaussian
    projection of the residual, which removes the bias and adds variance.

    Parts: `payload`; fp16 `rms` and, with `qjl`, `residual_rms`, each `[pages, heads, tokens, 1]`.
    """

    name = "turboquant"

    bits: int = 3
    qjl: bool = False

    def check(self, site: Site) -> None:
        super().check(site)
        require(
            site.channels <= WIDEST_ROTATION,
            f"it rotates {WIDEST_ROTATION} channels at most, not {site.channels}. Join fewer heads or tokens.",
        )

    def quantize(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        rotation, projection = _matrices(site.seed, site.channels, x.dtype, x.device)
        levels, rms = self._levels(site), _rms(x)
        rotated = x @ rotation
        codes = nearest_level(rotated / rms.clamp_min(1e-20), levels)
        metadata = {"rms": saturate(rms)}
        if not self.qjl:
            return codes, metadata
        residual = rotated - levels[codes.int()] * metadata["rms"]
        return 2 * codes + (residual @ projection > 0), {**metadata, "residual_rms": saturate(_rms(residual))}

    def restore(self, codes: Tensor, metadata: Parts, site: Site) -> Tensor:
        rotation, projection = _matrices(site.seed, site.channels, site.dtype, site.device)
        rotated = self._levels(site)[(codes >> int(self.qjl)).int()] * metadata["rms"]
        if self.qjl:
            signs = 2 * (codes & 1).to(site.dtype) - 1
            # For a Gaussian vector s, the mean of s * sign(s . r) is sqrt(2 / pi) * r / |r|.
            gain = metadata["residual_rms"].to(site.dtype) * math.sqrt(math.pi / 2 / site.channels)
            rotated = rotated + signs @ projection.mT * gain
        return rotated @ rotation.mT

    def _levels(self, site: Site) -> Tensor:
        return constant(gaussian_levels(self.bits - self.qjl), site.device, site.dtype)


def _rms(x: Tensor) -> Tensor:
    # In float64, so that no square overflows and the order of the sum does not reach the fp16 result.
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=sum_dtype(x))
    return (norm * x.shape[-1] ** -0.5).to(x.dtype)


@lru_cache(maxsize=16)
def _matrices(seed: int, size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """A uniformly random rotation and a Gaussian matrix, `[size, size]` each."""
    # NumPy has frozen the stream of RandomState, so stored pages decode under later versions too.
    first, gaussian = np.random.RandomState(seed % 2**32).standard_normal((2, size, size))
    q, r = np.linalg.qr(first)
    with torch.inference_mode(False):
        rotation, projection = torch.tensor(np.stack([q * np.sign(r.diagonal()), gaussian]), dtype=dtype, device=device)
    return rotation, projection
