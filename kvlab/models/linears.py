"""Running a model's linear layers through kvlab's faster matrix product."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kvlab.numerics.matmul import AVX2, linear, openblas_pays, unchanging

_PLAIN = nn.Linear, Conv1D
_FEWEST_ROWS, _VOCABULARY, _BLOCK = 32, 2**14, 512  # the last two count outputs


@contextmanager
def forwards(replacements: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Within the block, these modules have these `forward` methods."""
    own = {module: vars(module).get("forward") for module in replacements}
    for module, forward in replacements.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, before in own.items():
            del module.forward
            if before is not None:
                module.forward = before


def fast_linears(model: nn.Module) -> AbstractContextManager[None]:
    """Within the block, the plain linear layers use `linear`. Subclasses and offloaded layers keep their own way."""
    return forwards({layer: partial(_forward, layer) for layer in _plain_layers(model)})


def fixed_weights(model: nn.Module) -> AbstractContextManager[None]:
    """For a block of many passes, in which no weight changes."""
    return unchanging(_weight(layer).detach() for layer in _plain_layers(model))


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether it only multiplies by its weight, in or out of `fast_linears`. A quantized or offloaded one does more."""
    return type(layer) is nn.Linear and ("forward" not in vars(layer) or getattr(layer.forward, "func", 0) is _forward)


def from_token(model: nn.Module, shape: torch.Size, first: int) -> AbstractContextManager[None]:
    """Within the block, linear layers give zeros for the tokens before `first` of a batch of this `shape`."""

    def later(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return nn.functional.pad(forward(x[:, first:]), (0, 0, first, 0)) if x.shape[:-1] == shape else forward(x)

    return forwards({each: partial(later, each.forward) for each in model.modules() if type(each) in _PLAIN})


def _plain_layers(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if type(each) in _PLAIN and "forward" not in vars(each)]


def _weight(layer: Any) -> Tensor:
    """`[outputs, inputs]`"""
    weight: Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def _forward(layer: Any, x: Tensor) -> Tensor:
    product = _FrozenLinear.apply if x.requires_grad and x.is_cpu and not layer.weight.requires_grad else _linear
    return product(x, _weight(layer), layer.bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With only AVX2, two kinds of product go faster in float32, a block of outputs at a time.

    They are those of an output layer in MKL, and those in bfloat16, which torch adds up in float32 too but far slower.
    """
    vocabulary = x.dtype == torch.float32 and len(weight) >= _VOCABULARY and not openblas_pays(x, weight, bias)
    slow = x.dtype == torch.bfloat16 or vocabulary
    if not (AVX2 and slow and x.is_cpu and x.dtype == weight.dtype and x.shape[:-1].numel() >= _FEWEST_ROWS):
        return linear(x, weight, bias)
    wide = x.float()
    product = torch.cat([linear(wide, part.float()) for part in weight.split(_BLOCK)], -1)
    return (product if bias is None else product + bias).to(x.dtype)


class _FrozenLinear(torch.autograd.Function):
    """`linear` has no derivative where it takes its fast way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _linear(gradient.contiguous(), ctx.weight.T, None), None, None
