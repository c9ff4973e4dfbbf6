"""Casts that never make an infinity."""

import torch
from torch import Tensor


def saturate(x: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """`x` in the float type `dtype`, with values past its range clipped to the largest it holds."""
    if x.dtype == dtype:
        return x
    limit = torch.finfo(dtype).max
    return (x.clamp(-limit, limit) if limit < torch.finfo(x.dtype).max else x).to(dtype)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which codecs and metrics compute on values of `dtype`: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)
