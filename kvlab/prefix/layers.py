"""A group of layers in a prefix codec: predict each token, transform the rest so that squared error is loss, and round.

A token's vector in a group is its keys and values in the group's layers, side by side.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from kvlab.errors import require
from kvlab.layout import KINDS, Layer
from kvlab.numerics.casts import saturate
from kvlab.numerics.matmul import linear
from kvlab.numerics.rope import Rope
from kvlab.prefix.quantizer import LARGEST_CODE, PLAIN_LEVEL, Quantizer
from kvlab.prefix.rans import LEVELS, Block

AGE_KNOTS = 7
_RECENT = 8  # the tokens whose mean embedding helps to predict the last of them
_REACH = 64  # at any step, a group can code values this many times its largest spread from the prediction


@dataclass(frozen=True)
class Inputs:
    """What a group's tokens are predicted from."""

    embeddings: Tensor  # [distinct tokens, hidden]
    index: Tensor  # [tokens]: each token's row of `embeddings`
    source: Tensor  # [tokens, channels]: `context_features`, then any earlier layer as decoded

    def joined(self) -> Tensor:
        return torch.cat([self.embeddings[self.index], self.source], 1)


@dataclass(frozen=True, eq=False)
class GroupTables:
    """The fitted tables of one group. `predictor` and `inverse`, the two large ones, are in float16."""

    centre: Tensor  # [hidden + source width]: the inputs' mean. Without centring, a decoder's rounding would grow
    predictor: Tensor  # [width, hidden + source width]
    mean: Tensor  # [width]
    scale: Tensor  # [width]: gives each channel a gradient of one size
    inverse: Tensor  # [width, width]: scaled channels by coefficients
    spread: Tensor  # [width]: each coefficient's standard deviation, largest first
    sensitivity: Tensor  # [clues]: gives the log of a token's squared gradient
    base: Tensor  # [width] int16: each coefficient's class at level and gain 0
    step: Tensor  # []

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to(self, device: torch.device) -> Self:
        return type(self)(**{name: x.to(device) for name, x in self.tensors().items()})

    @property
    def finest_step(self) -> float:
        """With a finer step, ordinary tokens would overflow the codes. A large budget is therefore not all spent."""
        return _REACH * float(self.spread.max()) / LARGEST_CODE / 2 ** (PLAIN_LEVEL / 2)

    def with_step(self, step: float) -> Self:
        quantizer = Quantizer.of(self.spread, max(step, self.finest_step))
        return replace(self, base=quantizer.base, step=quantizer.step)

    @property
    def quantizer(self) -> Quantizer:
        return Quantizer(self.spread, self.base, self.step)

    @cached_property
    def forward(self) -> Tensor:
        return (torch.linalg.inv(self.inverse.cpu().double()) * self.scale.cpu()).float().to(self.scale.device)

    def guess(self, inputs: Inputs) -> Tensor:
        """The predicted vectors less the mean, `[tokens, width]`, in the dtype of the inputs."""
        sizes = inputs.embeddings.shape[1], inputs.source.shape[1]
        centres, weights = (x.to(inputs.embeddings.dtype).split(sizes, -1) for x in (self.centre, self.predictor))
        by_token = linear(inputs.embeddings - centres[0], weights[0])[inputs.index]
        return by_token.add_(linear(inputs.source - centres[1], weights[1]))

    def coefficients(self, x: Tensor, guess: Tensor) -> Tensor:
        return linear(x - self.mean - guess, self.forward)

    def clues(self, x: Tensor, y: Tensor, ages: Tensor | None = None) -> Tensor:
        """Features that predict a token's gradient: its vector, surprise and age. Ages count back from 1."""
        surprise = (y / self.spread).square().mean(1, keepdim=True).add(1e-3).log()
        return torch.cat([x - self.mean, surprise, age_clues(x, ages)], 1)

    def quantize(self, x: Tensor, guess: Tensor, ages: Tensor | None = None) -> tuple[Block, Tensor, Tensor]:
        """Round what `guess` leaves of the vectors `x`. Gives the block, the rounded coefficients and their errors.

        All tensors but `ages` are `[tokens, width]`.
        """
        require(x.isfinite().all(), "The cache holds NaN or inf.")
        y = self.coefficients(x, guess)
        levels = (self.clues(x, y, ages) @ self.sensitivity / math.log(2)).round() + PLAIN_LEVEL
        finest = (2 * (LARGEST_CODE * self.step / y.abs().amax(1)).log2()).floor() + PLAIN_LEVEL
        require(
            (finest >= 0).all(),
            "The cache holds values far beyond those that its codec was fitted on. Fit one on text more like this, "
            "or with fewer bits.",
        )
        block = self.quantizer.quantize(y, levels.clamp(0, LEVELS - 1).minimum(finest))
        rounded = self.quantizer.dequantize(block)
        return block, rounded, y.sub_(rounded)

    def residuals(self, coefficients: Tensor, channels: int = 0) -> Tensor:
        """What `coefficients`, `[tokens, width]`, add to a guess: in all channels, or in the last `channels`."""
        return linear(coefficients, self._backward[-channels:].to(coefficients.dtype))

    def restore(self, coefficients: Tensor, guess: Tensor, channels: int = 0) -> Tensor:
        """The decoded vectors, in the dtype of `guess`. `channels` is as for `residuals`."""
        x = self.residuals(coefficients.to(guess.dtype), channels)
        return x.add_(guess[:, -channels:]).add_(self.mean[-channels:].to(guess.dtype))

    @cached_property
    def _backward(self) -> Tensor:
        return self.inverse / self.scale[:, None]


def age_clues(x: Tensor, ages: Tensor | None = None) -> Tensor:
    """For the tokens `x`, how far the log of the age is past 0, 1, 2 and so on, then a 1: `[tokens, AGE_KNOTS + 1]`."""
    ages = torch.arange(len(x), 0, -1) if ages is None else ages
    hinges = (ages.log()[:, None] - torch.arange(AGE_KNOTS)).relu()
    return torch.nn.functional.pad(hinges, (0, 1), value=1).to(x.device)


def context_features(embeddings: Tensor, components: Tensor | None, ids: Tensor, start: int) -> Tensor:
    """For each of `ids` from `start` on, the `components` of the embedding before it and of the recent ones' mean.

    `components` is `[components, hidden]`, and the result `[tokens, 2 * components]`. `start` is 1 or more.
    """
    if components is None or start == len(ids):
        return torch.zeros(len(ids) - start, 0 if components is None else 2 * len(components), device=ids.device)
    # The first token stands in for those before it.
    recent = ids[torch.arange(start - _RECENT + 1, len(ids), device=ids.device).clamp_min(0)]
    windows = linear(embeddings[recent].float(), components).unfold(0, _RECENT, 1)
    return torch.cat([windows[..., -2], windows.mean(2)], 1)


def width(layer: Layer) -> int:
    return layer.kv_heads * (layer.k_channels + layer.v_channels)


def held(layer: Layer, tokens: int) -> int:
    """How many of a prefix's last tokens a later query can read."""
    return tokens if layer.window is None else min(tokens, layer.window - 1)


def source_of(layers: tuple[Layer, ...], number: int) -> int | None:
    """The nearest earlier layer that holds every token that this one does."""
    reach = [layer.window or math.inf for layer in layers]
    return next((other for other in reversed(range(number)) if reach[other] >= reach[number]), None)


def to_vectors(layer: Layer, k: Tensor, v: Tensor, end: int) -> Tensor:
    """Undo RoPE and join `k` and `v`, `[heads, tokens, channels]`, as `[tokens, width]`. They end before `end`."""
    back = -torch.arange(end - k.shape[1], end, device=k.device)
    return torch.cat([x.transpose(0, 1).flatten(1) for x in _turned(layer, k.float(), v.float(), back)], 1)


def from_vectors(layer: Layer, x: Tensor, end: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The inverse of `to_vectors`."""
    parts = x.float().split([layer.kv_heads * layer.channels(kind) for kind in KINDS], 1)
    k, v = (part.unflatten(1, (layer.kv_heads, -1)).transpose(0, 1) for part in parts)
    k, v = _turned(layer, k, v, torch.arange(end - len(x), end, device=x.device))
    return saturate(k, dtype), saturate(v, dtype)


def _turned(layer: Layer, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    turned = (layer.rope or Rope()).apply((v if layer.latent else k)[None], positions[None])[0]
    return (k, turned) if layer.latent else (turned, v)
