"""What each layer caches for a window, and how much the model's predictions depend on it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from kvlab.attention.attend import attend
from kvlab.attention.readers import read_exact
from kvlab.attention.scoring import Scoring
from kvlab.attention.views import View
from kvlab.attention.visibility import AgeRange
from kvlab.cache.storing import TokenSpan
from kvlab.cache.tables import LayerSample
from kvlab.layout import Layer
from kvlab.models.model import Model
from kvlab.numerics.casts import working_dtype
from kvlab.numerics.matmul import linear
from kvlab.policies.schedule import Schedule

_BY_TOKEN = Schedule(seal="token")
_CHUNK = 128
_CHECKPOINT_FROM = 10**9  # parameters


def sample_values(model: Model, ids: Tensor) -> dict[int, LayerSample]:
    """Each layer's keys and values for one window, `ids` `[tokens]`, on the CPU."""
    samples = {}

    def reader(layer: Layer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if layer.reads is None:
            samples[layer.index] = LayerSample(k.cpu().clone(), v.cpu().clone())
        return read_exact(layer, q, k, v, scoring)

    with torch.no_grad():
        model.hidden(ids[None], reader)
    return samples


def sample_gradients(
    model: Model, ids: Tensor, seed: int, *, checkpointing: bool | None = None
) -> dict[int, LayerSample]:
    """As `sample_values`, with gradients of the log-likelihood of tokens drawn from the model.

    Half the squared product of such a gradient and a small change estimates the KL, summed over the positions, that
    the change causes. Checkpointing, the default for large models, holds one layer's activations at a time.
    """
    return gradients_by_age(model, ids, seed, (0,), checkpointing=checkpointing)[0]


def gradients_by_age(
    model: Model,
    ids: Tensor,
    seed: int,
    ages: Sequence[int],
    scored: Tensor | None = None,
    schedule: Schedule = _BY_TOKEN,
    checkpointing: bool | None = None,
) -> list[dict[int, LayerSample]]:
    """As `sample_gradients` for each of the rising `ages`, through only the reads of tokens stored at that age.

    Tokens are drawn at the `scored` positions, by default all. One backward pass serves every age.
    """
    cached: dict[int, tuple[Tensor, Tensor]] = {}
    perturbations: dict[int, list[Tensor]] = {}  # the keys' and the values', each with a leading axis of ages

    def reader(layer: Layer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        index = layer.index if layer.reads is None else layer.reads
        if index not in perturbations:  # checkpointing calls a layer twice
            cached[index] = k.detach().cpu().clone(), v.detach().cpu().clone()
            perturbations[index] = [x.new_zeros(len(ages), *x.shape, requires_grad=True) for x in (k, v)]
        keys, values = (
            x + perturbation.to(x.device) for x, perturbation in zip((k, v), perturbations[index], strict=True)
        )
        views = [
            View(AgeRange(schedule, layer.window, age, until), TokenSpan(0, own_k), TokenSpan(0, own_v))
            for age, until, own_k, own_v in zip(ages, [*ages[1:], None], keys, values, strict=True)
        ]
        if ages[0] or schedule != _BY_TOKEN:
            exact = AgeRange(schedule, layer.window, None, ages[0]), AgeRange(schedule, layer.window, sinks=True)
            views += [View(own, TokenSpan(0, k), TokenSpan(0, v)) for own in exact]
        return attend([q] * len(views), 0, views, scoring)

    if checkpointing is None:
        checkpointing = sum(weight.numel() for weight in model.hf.parameters()) >= _CHECKPOINT_FROM
    # Running a recurrent layer again would start from the state that its first run left.
    checkpointing = checkpointing and len(model.layout.layers) == model.layout.depth
    # A checkpointed layer is run again outside any function mode, and must save the same tensors both times.
    passes = _checkpointed(model) if checkpointing else _FastFrozenLinear()
    with torch.enable_grad(), _frozen(model), passes, model.reading(reader) as arguments:
        hidden = model.hf.base_model(input_ids=ids[None].to(model.device), **arguments).last_hidden_state[0]
        hidden = hidden if scored is None else hidden[scored.to(hidden.device)]
        pull = _likelihood_gradient(model, hidden.detach(), seed)
        leaves = [perturbation for pair in perturbations.values() for perturbation in pair]
        by_range = torch.autograd.grad(hidden, leaves, pull, materialize_grads=True)
    older = [gradient.cpu().flip(0).cumsum(0).flip(0) for gradient in by_range]
    layers = list(zip(perturbations, older[::2], older[1::2], strict=True))
    return [{index: LayerSample(*cached[index], k[age], v[age]) for index, k, v in layers} for age in range(len(ages))]


def _likelihood_gradient(model: Model, hidden: Tensor, seed: int) -> Tensor:
    draws = torch.rand(len(hidden), 1, generator=torch.Generator().manual_seed(seed))
    pulls = []
    for chunk, draw in zip(hidden.split(_CHUNK), draws.split(_CHUNK), strict=True):
        chunk = chunk.clone().requires_grad_()
        log_p = model.logits(chunk).to(working_dtype(chunk.dtype)).log_softmax(-1)
        below = log_p.detach().exp().cumsum(-1)
        tokens = torch.searchsorted(below, draw.to(below) * below[:, -1:]).clamp_max(below.shape[1] - 1)
        pulls.append(torch.autograd.grad(log_p.gather(1, tokens).sum(), chunk)[0])
    return torch.cat(pulls)


class _FrozenLinear(torch.autograd.Function):
    """`linear` has no derivative where it takes its fast way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient.contiguous(), ctx.weight.T), None, None


class _FastFrozenLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and len(args) == 3 and args[0].is_cpu:
            return _FrozenLinear.apply(*args)
        return func(*args, **(kwargs or {}))


@contextmanager
def _frozen(model: Model) -> Iterator[None]:
    trainable = [weight for weight in model.hf.parameters() if weight.requires_grad]
    try:
        for weight in trainable:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


@contextmanager
def _checkpointed(model: Model) -> Iterator[None]:
    # transformers' own checkpointing needs training mode and drops the cache through which kvlab sees the keys.
    layers = [module for module in model.hf.modules() if isinstance(module, GradientCheckpointingLayer)]
    own = [vars(layer).get("forward") for layer in layers]
    try:
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, early_stop=False)
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            del layer.forward
            if forward is not None:
                layer.forward = forward
