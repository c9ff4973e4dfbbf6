"""Causal attention over several views of the same tokens, a block of queries at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvlab.attention.scoring import Scoring, grouped_matmul
from kvlab.attention.views import View
from kvlab.cache.storing import TokenSpan
from kvlab.numerics.matmul import linear, onednn_pays

# A token is paid for twice only if the queries of one block read it in different views, so blocks are short. A GPU
# needs longer ones to stay busy.
_CPU_BLOCK, _HEAD_BLOCK, _GPU_BLOCK = 192, 128, 1024
_MOST_SCORES = 2**25
# Past this many tokens a head's scores outgrow the CPU's cache, and oneDNN would keep a kernel for each of many blocks.
_MOST_BY_HEAD = 4096


@dataclass(frozen=True)
class _Block:
    """Some consecutive queries and what they read, with an entry for each view that any of them needs."""

    queries: list[Tensor]
    keys: list[Tensor]
    values: Tensor  # the views side by side
    partial_columns: list[
        tuple[slice, Tensor]
    ]  # the columns that not every query reads, each with its `[queries, columns]` mask

    def mask(self) -> Tensor:
        """`[queries, columns]`: what each query reads."""
        mask = self.values.new_ones(self.queries[0].shape[2], self.values.shape[2], dtype=torch.bool)
        for columns, visible in self.partial_columns:
            mask[:, columns] = visible
        return mask


def attend(queries: Sequence[Tensor], position: int, views: Sequence[View], scoring: Scoring) -> Tensor:
    """The output, `[batch, query_heads, queries, channels]`, of consecutive queries from `position` on.

    `queries` holds them as each view meets them, which is one and the same tensor unless a codec transforms it.
    """
    q = queries[0]
    count = q.shape[2]
    expanded = [scoring.expand(q, view.keys.values, view.values.values) for view in views]
    plain = scoring.is_plain and all(other is q for other in queries)
    size = _CPU_BLOCK if q.is_cpu else _GPU_BLOCK
    if not plain:
        kernel, size = _unfused, max(1, min(size, _MOST_SCORES // (len(q) * q.shape[1] * (position + count))))
    elif _pays_by_head(q, position, expanded):
        kernel, size = _by_head, _HEAD_BLOCK
    elif position == 0 and len(views) == 1 and _is_causal(views[0], count) and _has_tiled_kernel(q):
        return _sdpa(q, *expanded[0], scoring, None, causal=True)
    else:
        kernel = _fused
    # Filled in place: small results kept between ever larger scores would fragment the heap. Tokens come before heads,
    # as the model wants them next.
    output = q.new_empty(len(q), count, q.shape[1], expanded[0][1].shape[-1]).transpose(1, 2)
    for first in range(0, count, size):
        rows = slice(first, min(first + size, count))
        output[:, :, rows] = kernel(_block(queries, position, rows, views, expanded), scoring)
    return output


def _block(
    queries: Sequence[Tensor],
    position: int,
    rows: slice,
    views: Sequence[View],
    expanded: Sequence[tuple[Tensor, Tensor]],
) -> _Block:
    shortest, longest = position + rows.start + 1, position + rows.stop
    lengths = torch.arange(shortest, longest + 1, device=queries[0].device)
    seen, keys, values, partial_columns, width = [], [], [], [], 0
    for query, view, (k, v) in zip(queries, views, expanded, strict=True):
        start, stop = view.ages.span(shortest)[0], view.ages.span(longest)[1]
        if start < stop:
            seen.append(query[:, :, rows])
            keys.append(TokenSpan(view.keys.start, k).between(start, stop))
            values.append(TokenSpan(view.values.start, v).between(start, stop))
            for first, last in view.ages.partial_columns(shortest, longest):
                partial_columns.append(
                    (slice(width + first - start, width + last - start), view.ages.mask(lengths, first, last))
                )
            width += stop - start
    return _Block(seen, keys, _joined(values, 2), partial_columns)


def _joined(pieces: list[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def _pays_by_head(q: Tensor, position: int, expanded: Sequence[tuple[Tensor, Tensor]]) -> bool:
    _, heads, count, channels = q.shape
    if count < _HEAD_BLOCK or position + count > _MOST_BY_HEAD:
        return False
    rows = heads // expanded[0][0].shape[1] * _HEAD_BLOCK
    return onednn_pays(rows, rows * channels * (position + count // 2), q, *(x for pair in expanded for x in pair))


def _by_head(block: _Block, scoring: Scoring) -> Tensor:
    """One KV head at a time, so that its scores stay in the CPU's cache. torch's fused kernel would call MKL."""
    if block.queries[0].shape[2] < _HEAD_BLOCK:  # a last block, whose shape may never come again
        return _fused(block, scoring)
    keys = _joined(block.keys, 2)
    groups = (block.queries[0] * scoring.scale).unflatten(1, (keys.shape[1], -1))
    hiding = [(columns, torch.where(visible, 0.0, -torch.inf)) for columns, visible in block.partial_columns]
    outputs = []
    for sequence in zip(groups, keys, block.values, strict=True):
        for q, k, v in zip(*sequence, strict=True):
            scores = linear(q, k)
            for columns, bias in hiding:
                scores[..., columns].add_(bias)
            outputs.append(linear(torch.softmax(scores, -1, out=scores), v.T))
    return torch.cat(outputs).unflatten(0, (len(keys), -1))


def _fused(block: _Block, scoring: Scoring) -> Tensor:
    mask = block.mask() if block.partial_columns else None
    return _sdpa(block.queries[0], _joined(block.keys, 2), block.values, scoring, mask, causal=False)


def _unfused(block: _Block, scoring: Scoring) -> Tensor:
    scores = _joined(list(map(scoring.scores, block.queries, block.keys)), -1).masked_fill(~block.mask(), -torch.inf)
    weights = scoring.log_weights(scores)[..., : scores.shape[-1]].exp()
    return grouped_matmul(weights, block.values.to(weights.dtype))


def _is_causal(view: View, count: int) -> bool:
    """Whether the only view, which must then show each query all its tokens, never lets one slide out."""
    return view.ages.span(count) == (0, count)


def _has_tiled_kernel(q: Tensor) -> bool:
    """Whether torch can attend a whole sequence without holding all its scores."""
    return q.is_cpu or (q.is_cuda and q.dtype != torch.float64 and q.shape[-1] % 8 == 0)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, mask: Tensor | None, causal: bool) -> Tensor:
    # The memory-efficient kernels need channels side by side, equal widths and, on a GPU, equal head counts.
    width, channels = max(q.shape[-1], v.shape[-1]), v.shape[-1]
    q, k, v = (torch.nn.functional.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in (q, k, v))
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    if q.device.type != "cpu":
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    out = scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out[..., :channels]
