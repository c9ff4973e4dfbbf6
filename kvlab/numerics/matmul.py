"""float32 matrix products on an x86 CPU: through oneDNN with AVX-512, and through NumPy's OpenBLAS with only AVX2.

torch sends them to MKL, which is slow on AMD's processors. All three add up in float32, and differ only in the order of
the sums. oneDNN's operators are private, as no public one takes plain float32 tensors; a torch without them uses MKL.

oneDNN compiles a kernel for each shape and keeps it, at about half a megabyte. Use it only where shapes recur.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

CHUNK = 128  # tokens whose logits exist at once
AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
_USABLE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
)
# Below these, a call to oneDNN costs more than it saves.
_FEWEST_ROWS, _FEWEST_PRODUCTS = 32, 2**21
_ROW_STEP = 32  # rows are padded to a multiple, so that sequences of different lengths share kernels
_FEWEST_WEIGHTS = 2**16  # for OpenBLAS
# OpenBLAS's threads and torch's each spin for a while after their work, which only so long a product a thread outlasts.
_THREAD_PRODUCTS = 2**31
_LAID_OUT_BYTES = 2**30

_Place = tuple[int, torch.Size, tuple[int, ...]]  # a tensor's address, shape and strides
_laid_out: ContextVar[Mapping[_Place, Tensor] | None] = ContextVar("laid_out", default=None)


def openblas_pays(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `linear` gives these to OpenBLAS."""
    rows, threads = x.shape[:-1].numel(), torch.get_num_threads()
    return (
        AVX2
        and rows >= _FEWEST_ROWS
        and weight.numel() >= _FEWEST_WEIGHTS
        and (threads == 1 or rows * weight.numel() >= threads * _THREAD_PRODUCTS)
        and _are_plain(x, weight, bias)
        and len(_openblas()) > 0
    )


@cache
def _openblas() -> Any:
    return ThreadpoolController().select(internal_api="openblas")


def _are_plain(*given: Tensor | None) -> bool:
    operands = [x for x in given if x is not None]
    return (
        all(x.is_cpu and x.dtype == torch.float32 and type(x) in (Tensor, torch.nn.Parameter) for x in operands)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in operands))
        and not torch.is_autocast_enabled("cpu")
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for `x` of `[..., inputs]` and `weight` of `[outputs, inputs]`."""
    rows = x.shape[:-1].numel()
    large = rows >= _FEWEST_ROWS and rows * weight.numel() >= _FEWEST_PRODUCTS
    onednn = _USABLE and large and _are_plain(x, weight, bias)
    if not (onednn or openblas_pays(x, weight, bias)):
        return torch.nn.functional.linear(x, weight, bias)
    # Either has fast kernels only for a weight with no gaps between its rows or columns.
    dense = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
    product = (_by_onednn if onednn else _by_openblas)(x.reshape(rows, -1), dense, bias)
    return product.view(*x.shape[:-1], -1)


@contextmanager
def unchanging(weights: Iterable[Tensor]) -> Iterator[None]:
    """Within the block nothing may write to `weights`, since oneDNN reads copies of up to 1 GiB of them.

    Otherwise it lays a weight out anew for each product, which takes about a twentieth of the time.
    """
    held, copies, room = list(weights), {}, _LAID_OUT_BYTES  # held, so that no other tensor gets their addresses
    for weight in held:
        if _USABLE and weight.nbytes <= room and _are_plain(weight):
            copies[_place(weight)] = torch.ops.mkldnn._reorder_linear_weight(weight)
            room -= weight.nbytes
    token = _laid_out.set(copies)
    try:
        yield
    finally:
        _laid_out.reset(token)


def _place(x: Tensor) -> _Place:
    return x.data_ptr(), x.shape, x.stride()


def logit_rows(hidden: Tensor) -> int:
    """How many tokens of `hidden`, `[tokens, width]`, have their logits at once.

    A CPU lays out the whole output layer anew for each product, so a wide one gets an eighth of its size in logits.
    A GPU reads that layer anew, which takes longer than the product of fewer than about 300 rows.
    """
    return max(CHUNK, hidden.shape[1] // 8) if hidden.is_cpu else 4 * CHUNK if hidden.is_cuda else CHUNK


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, bias = len(x), None if bias is None else bias.contiguous()
    if short := -rows % _ROW_STEP:
        x = torch.nn.functional.pad(x, (0, 0, 0, short))
    weight = (_laid_out.get() or {}).get(_place(weight), weight)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product[:rows]


def _by_openblas(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = x.new_empty(len(x), len(weight))
    threads, libraries = torch.get_num_threads(), _openblas()
    as_set = all(each.num_threads == threads for each in libraries.lib_controllers)  # asking costs less than setting
    with nullcontext() if as_set else libraries.limit(limits=threads), np.errstate(all="ignore"):
        np.matmul(x.detach().contiguous().numpy(), weight.detach().numpy().T, out=product.numpy())
    return product if bias is None else product.add_(bias)
