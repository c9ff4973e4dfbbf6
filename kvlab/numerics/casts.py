"""Casts that never make an infinity, and the choice of float types."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


def saturate(x: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """`x` in the float type `dtype`, with values past its range clipped to the largest it holds."""
    if x.dtype == dtype:
        return x
    limit = torch.finfo(dtype).max
    return (x.clamp(-limit, limit) if limit < torch.finfo(x.dtype).max else x).to(dtype)


def round_to_16_bits(x: Tensor) -> Tensor:
    """`x`, `[..., channels]`, rounded to float16 but in its own dtype. Gradients pass through unchanged.

    A row with a value past float16's range is rounded to bfloat16, the type in which such a model is served.
    """
    values = x.detach()
    in_range = values.abs().amax(-1, keepdim=True) <= torch.finfo(torch.float16).max
    rounded = torch.where(in_range, values.half().to(x.dtype), values.bfloat16().to(x.dtype))
    return rounded + (x - values) if x.requires_grad else rounded


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which codecs and metrics compute on values of `dtype`: float32, or float64 for float64."""
    return torch.float64 if dtype == torch.float64 else torch.float32


@contextmanager
def without_autocast() -> Iterator[None]:
    """A caller's autocast would choose the dtype of the products, and on a CPU it cannot join float16 parts."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def has_float64(device: torch.device) -> bool:
    """Apple's MPS has none, and other devices are not known to."""
    return device.type in ("cpu", "cuda")


def in_float64(x: Tensor) -> Tensor:
    """On its own device, or on the CPU if that has no float64."""
    return (x if has_float64(x.device) else x.cpu()).double()


def sum_dtype(x: Tensor) -> torch.dtype:
    """The type in which to add up `x` without leaving its device: float64 where there is one."""
    return torch.float64 if has_float64(x.device) else working_dtype(x.dtype)
