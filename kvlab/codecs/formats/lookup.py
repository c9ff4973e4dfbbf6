"""M1: codes that index a codebook fitted to the page."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvlab.codecs.base import Parts, Site, Traits
from kvlab.codecs.formats.grouped import (
    GroupPacked,
    WordOrder,
    check_segments,
    join_groups,
    segment_slices,
    split_groups,
)
from kvlab.errors import require
from kvlab.numerics.casts import saturate, sum_dtype
from kvlab.numerics.lloyd import nearest_level

_STRENGTH = 2.0
_MOST_STEPS = 10_000
_MIN_STD = 1e-6
_TANH_LIMIT = 0.999


@dataclass(frozen=True)
class Lookup(GroupPacked):
    """Fits a codebook to each group of channels and segment of tokens, by Lloyd steps from the quantiles.

    The tanh preconditioner fits on compressed values, so that outliers draw fewer levels.
    Parts: `payload`; fp16 `codebooks`, `[pages, heads, groups, segments, levels]`.
    """

    name = "m1"
    fewest_bits = 1

    bits: int = 4
    group_size: int = 32
    layout: WordOrder = "group_major"
    segments: int = 1
    steps: int = 6
    preconditioner: Literal["none", "tanh"] = "none"
    strength: float = _STRENGTH

    def __post_init__(self) -> None:
        super().__post_init__()
        check_segments(self.segments)
        require(0 <= self.steps <= _MOST_STEPS, f"steps must be 0 to {_MOST_STEPS}, not {self.steps}.")
        require(self.strength > 0, f"strength must be above 0, not {self.strength}.")
        used = self.preconditioner == "tanh" or self.strength == _STRENGTH
        require(used, "strength has no effect without a preconditioner. Set preconditioner=tanh too.")

    @property
    def traits(self) -> Traits:
        return Traits(spans_tokens=True)

    def quantize(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        # No level can lie past fp16's range, so none should be spent there.
        limit = torch.finfo(torch.float16).max
        x = x.clamp(-limit, limit)
        fits = [self._fit_segment(x[:, :, tokens]) for tokens in segment_slices(x.shape[2], self.segments)]
        codes = split_groups(torch.cat([codes for codes, _ in fits], 2), self.group_size)
        return codes, {"codebooks": saturate(torch.stack([levels for _, levels in fits], 3))}

    def restore(self, codes: Tensor, metadata: Parts, site: Site) -> Tensor:
        codebooks = metadata["codebooks"].to(site.dtype)
        segments = [
            codebooks[:, :, None, :, i]
            .expand(-1, -1, tokens.stop - tokens.start, -1, -1)
            .gather(4, codes[:, :, tokens].long())
            for i, tokens in enumerate(segment_slices(site.shape[2], self.segments))
        ]
        return join_groups(torch.cat(segments, 2), site.channels)

    def _fit_segment(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Codes of the shape of `x`, and levels `[pages, heads, groups, levels]`."""
        codes, levels = [], []
        # A short last group is fitted apart, so that no padding enters its codebook.
        for run in x.tensor_split([x.shape[3] - x.shape[3] % self.group_size], 3):
            if run.shape[3]:
                groups = run.unflatten(3, (-1, min(self.group_size, run.shape[3]))).transpose(2, 3)
                run_codes, run_levels = self._fit_rows(groups.flatten(3))
                codes.append(run_codes.reshape(groups.shape).transpose(2, 3).flatten(3))
                levels.append(run_levels)
        return torch.cat(codes, 3), torch.cat(levels, 2)

    def _fit_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Codes `[..., count]` and levels `[..., levels]` for each of `rows`, `[..., count]`."""
        if self.preconditioner == "none":
            levels = _lloyd(rows, 2**self.bits, self.steps)
            return nearest_level(rows, levels), levels
        std, mean = torch.std_mean(rows, -1, correction=0, keepdim=True)
        width = std.clamp_min(_MIN_STD) * self.strength
        squeezed = torch.tanh((rows - mean) / width)
        levels = _lloyd(squeezed, 2**self.bits, self.steps)
        return nearest_level(squeezed, levels), levels.clamp(-_TANH_LIMIT, _TANH_LIMIT).atanh() * width + mean


def _lloyd(rows: Tensor, count: int, steps: int) -> Tensor:
    """`count` rising levels for each of `rows`, `[..., values]`.

    In a sorted row a cell is a run, so a step needs only the runs' ends and the running sums there.
    """
    wide = sum_dtype(rows)  # differences of running sums cancel
    ordered = rows.contiguous().sort(-1).values.to(wide)
    last = ordered.shape[-1] - 1
    ranks = torch.linspace(0, last, count, dtype=wide, device=rows.device)
    below = ranks.long()
    levels = torch.lerp(ordered[..., below], ordered[..., (below + 1).clamp_max(last)], ranks - below)
    sums = pad(ordered.cumsum(-1), (1, 0))
    for _ in range(steps):
        ends = torch.searchsorted(ordered, (levels[..., :-1] + levels[..., 1:]) / 2, right=True)
        ends = pad(pad(ends, (1, 0)), (0, 1), value=last + 1)
        sizes = ends.diff()
        levels = torch.where(sizes > 0, sums.gather(-1, ends).diff() / sizes, levels)
    return levels.to(rows.dtype)
