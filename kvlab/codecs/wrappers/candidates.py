"""A ladder's candidates: a codec, and the limits within which a page may take it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import Tensor

from kvlab.codecs.base import Codec
from kvlab.errors import require
from kvlab.options import build

LadderTier = Literal["strict", "balanced", "aggressive"]

# outlier_fraction, abs_max and channel range
_TIER_LIMITS = {"strict": (0.02, 4.5, 3.0), "balanced": (0.05, 6.0, 4.0), "aggressive": (0.10, 8.0, 5.5)}
_M1_QUANT_ERROR = 0.35


def page_statistics(x: Tensor) -> dict[str, Tensor]:
    """What `x`, `[pages, heads, tokens, channels]`, looks like before any codec is tried: `[pages, heads]` each."""
    rms = x.square().mean((2, 3), keepdim=True).sqrt()
    outliers = x.abs() >= (3 * rms).clamp_min(6)  # at or past both 3 times the RMS, and 6
    low, high = x.amin(2), x.amax(2)
    return {
        "outlier_fraction": outliers.sum((2, 3)) / x.new_full((), x.shape[2] * x.shape[3]),
        "abs": torch.maximum(high, -low).amax(2),
        "channel_range": (high - low).mean(2),
    }


@dataclass(frozen=True)
class Candidate:
    """A page may take `codec` if its statistics, and then its errors in a trial, are at most these limits."""

    codec: Codec
    max_outlier_fraction: float | None = None
    max_abs: float | None = None
    max_channel_range: float | None = None
    max_quant_error: float | None = None
    max_token_p95_error: float | None = None

    def __post_init__(self) -> None:
        for name, limit in self.limits.items():
            require(limit >= 0, f"{name} must be 0 or more, not {limit}.")

    @classmethod
    def from_spec(cls, spec: Any, where: str = "candidate") -> Candidate:
        """From `{codec: SPEC, max_abs: ...}`, or from a codec's spec alone."""
        if isinstance(spec, Mapping) and "name" not in spec:
            return build(cls, spec, where)
        return cls(Codec.from_spec(spec, where))

    @classmethod
    def in_tier(cls, codec: Codec, tier: LadderTier) -> Candidate:
        """`codec` with the limits that a tier sets for its mode. M3, M0 from 4 bits up and other codecs have none."""
        outliers, peak, spread = _TIER_LIMITS[tier]
        by_width: dict[float | None, Candidate] = {
            2: cls(codec, outliers, max_abs=peak),
            3: cls(codec, 1.25 * outliers, max_abs=1.2 * peak),
        }
        by_mode = {
            "M0": by_width.get(codec.nominal_bits, cls(codec)),
            "M1": cls(codec, outliers, max_channel_range=spread, max_quant_error=_M1_QUANT_ERROR),
            "M2": cls(codec, outliers, max_channel_range=spread),
            "M4": cls(codec, outliers, max_channel_range=spread),
        }
        return by_mode.get(codec.mode, cls(codec))

    @property
    def limits(self) -> dict[str, float]:
        """The limits that are set."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "codec"}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def has_trial(self) -> bool:
        return self.max_quant_error is not None or self.max_token_p95_error is not None

    def allows(self, pages: Tensor, **figures: Tensor) -> Tensor:
        """Those of `pages`, a mask `[pages, heads]`, in which each figure `NAME` is within any limit `max_NAME`."""
        for name, figure in figures.items():
            if (limit := getattr(self, f"max_{name}")) is not None:
                pages = pages & (figure <= limit)
        return pages
