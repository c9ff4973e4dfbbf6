"""float32 matrix products on a CPU with AVX-512, through oneDNN.

torch sends them to MKL, which runs at half speed on AMD's processors. oneDNN, which torch also ships, does not. Both
add up in float32, and differ only in the order of the sums. The operator is private, since no public one takes plain
float32 tensors to oneDNN; a torch without it uses MKL.

oneDNN compiles a kernel for each shape and keeps it, at about half a megabyte. Use it only where shapes recur.
"""

import torch
from torch import Tensor

_USABLE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Below these, a call to oneDNN costs more than it saves.
_FEWEST_ROWS, _FEWEST_PRODUCTS = 32, 2**21
_ROW_STEP = 32  # rows are padded to a multiple, so that sequences of different lengths share kernels


def onednn_pays(rows: int, products: int, *operands: Tensor) -> bool:
    """Whether oneDNN can take these operands, and should for a result of `rows` that needs so many `products`."""
    return (
        _USABLE
        and rows >= _FEWEST_ROWS
        and products >= _FEWEST_PRODUCTS
        and all(x.is_cpu and x.dtype == torch.float32 and type(x) in (Tensor, torch.nn.Parameter) for x in operands)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in operands))
        and not torch.is_autocast_enabled("cpu")
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for `x` of `[..., inputs]` and `weight` of `[outputs, inputs]`."""
    rows = x.shape[:-1].numel()
    if not onednn_pays(rows, rows * weight.numel(), x, weight, *(() if bias is None else (bias,))):
        return torch.nn.functional.linear(x, weight, bias)
    # oneDNN has fast kernels only for a weight with no gaps between its rows or columns.
    dense = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    flat = x.reshape(rows, -1)
    if short := -rows % _ROW_STEP:
        flat = torch.nn.functional.pad(flat, (0, 0, 0, short))
    product: Tensor = torch.ops.mkldnn._linear_pointwise(flat, dense, bias, "none", [], "")
    return product[:rows].view(*x.shape[:-1], -1)
