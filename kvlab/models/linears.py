"""Running a model's linear layers through kvlab's faster matrix product."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kvlab.numerics.matmul import linear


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
    layers = [each for each in model.modules() if type(each) in (nn.Linear, Conv1D) and "forward" not in vars(each)]
    return forwards({layer: partial(_forward, layer) for layer in layers})


def _forward(layer: Any, x: Tensor) -> Tensor:
    product = _FrozenLinear.apply if x.requires_grad and x.is_cpu and not layer.weight.requires_grad else linear
    return product(x, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


class _FrozenLinear(torch.autograd.Function):
    """`linear` has no derivative where it takes its fast way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient.contiguous(), ctx.weight.T), None, None
