"""Causal attention over several views of the same tokens, a block of queries at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvlab.attention.backends import Block, by_head, fused, joined, sdpa, unfused
from kvlab.attention.scoring import Scoring
from kvlab.attention.views import View
from kvlab.cache.store import Indices, on_device
from kvlab.cache.storing import TokenSpan
from kvlab.numerics.matmul import onednn_pays

# A token that crosses an age boundary is scored in both views; short blocks limit that. A GPU needs longer ones.
_CPU_BLOCK, _HEAD_BLOCK, _GPU_BLOCK = 192, 128, 1024
_MOST_SCORES = 2**25
# Past this many tokens a head's scores outgrow the CPU's cache, and oneDNN would keep a kernel for each of many blocks.
_MOST_BY_HEAD = 4096


def attend(queries: Sequence[Tensor], position: int | Indices, views: Sequence[View], scoring: Scoring) -> Tensor:
    """The output, `[batch, query_heads, queries, channels]`, of consecutive queries from `position` on.

    `position` is one for the batch or one for each sequence. `queries` holds them as each view meets them, which is
    one and the same tensor unless a codec transforms it.
    """
    q, (earliest, latest) = queries[0], bounds(position)
    count, backend, size = q.shape[2], fused, _CPU_BLOCK if q.is_cpu else _GPU_BLOCK
    expanded = [scoring.expand(q, view.keys.values, view.values.values) for view in views]
    if not (scoring.is_plain and all(other is q for other in queries)):
        backend, size = unfused, max(1, min(size, _MOST_SCORES // (len(q) * q.shape[1] * (latest + count))))
    elif earliest == latest and _pays_by_head(q, latest, expanded):
        backend, size = by_head, _HEAD_BLOCK
    elif earliest == latest and len(views) == 1 and _has_tiled_kernel(q):
        # A decoding step, or a whole sequence from which no token slides out, needs no mask.
        whole = views[0].ages.span(latest + count) == (views[0].keys.start, views[0].keys.stop)
        if whole and (count == 1 or latest == views[0].keys.start == 0):
            return sdpa(q, *expanded[0], scoring, None, causal=count > 1)
    lengths = torch.arange(earliest + 1, earliest + count + 1, device=q.device)
    if earliest != latest:
        lengths = lengths + on_device(np.asarray(position) - earliest, q.device)[:, None, None]
    # Filled in place: small results kept between ever larger scores would fragment the heap. Tokens come before heads,
    # as the model wants them next.
    output = q.new_empty(len(q), count, q.shape[1], expanded[0][1].shape[-1]).transpose(1, 2)
    for first in range(0, count, size):
        rows = slice(first, min(first + size, count))
        shortest, longest = earliest + rows.start + 1, latest + rows.stop
        seen, keys, values, partial_columns, width = [], [], [], [], 0
        for query, view, (k, v) in zip(queries, views, expanded, strict=True):
            start, stop = view.ages.span(shortest)[0], view.ages.span(longest)[1]
            if start < stop:
                seen.append(query[:, :, rows])
                keys.append(TokenSpan(view.keys.start, k).between(start, stop))
                values.append(TokenSpan(view.values.start, v).between(start, stop))
                for low, high in view.ages.partial_columns(shortest, longest):
                    columns = slice(width + low - start, width + high - start)
                    partial_columns.append((columns, view.ages.mask(lengths[..., rows], low, high)))
                width += stop - start
        # oneDNN compiles a kernel for each shape, and that of a last block may never come again.
        own = fused if backend is by_head and first + size > count else backend
        output[:, :, rows] = own(Block(seen, keys, joined(values, 2), partial_columns), scoring)
    return output


def bounds(position: int | Indices) -> tuple[int, int]:
    each = np.ravel(position).tolist()
    return min(each), max(each)


def _pays_by_head(q: Tensor, position: int, expanded: Sequence[tuple[Tensor, Tensor]]) -> bool:
    _, heads, count, channels = q.shape
    if count < _HEAD_BLOCK or position + count > _MOST_BY_HEAD:
        return False
    rows = heads // expanded[0][0].shape[1] * _HEAD_BLOCK
    return onednn_pays(rows, rows * channels * (position + count // 2), q, *(x for pair in expanded for x in pair))


def _has_tiled_kernel(q: Tensor) -> bool:
    """Whether torch can attend a whole sequence without holding all its scores."""
    return q.is_cpu or (q.is_cuda and q.dtype != torch.float64 and q.shape[-1] % 8 == 0)
