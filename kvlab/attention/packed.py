"""A decoding step that attends straight from packed pages. Each view's spans are merged by log-sum-exp."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvlab.attention.attend import attend
from kvlab.attention.backends import merged
from kvlab.attention.choice import TO_PLAIN, check_once, noise
from kvlab.attention.packings import PARTS, Packing, is_known, packings, stored_by
from kvlab.attention.scoring import Scoring
from kvlab.attention.views import age_ranges, assemble, staged_query, stages_reached, view_query
from kvlab.cache.group import EXACT_STORES, GroupCache, Step
from kvlab.cache.store import Indices, PageStore, on_device
from kvlab.codecs.formats.fp8 import Fp8
from kvlab.errors import require
from kvlab.layout import Layer
from kvlab.policies.plan import HeadGroup, Plan

KERNELS = "kvlab.attention.packed_triton"  # imported on first use, as only CUDA has Triton
# Measured on an H200 for M0 at 4 bits and 128 channels: 16 pages of 64 tokens a program, 4 warps and 3 stages.
_TILE, _SPAN, _WARPS, _STAGES = 64, 16, 4, 3
_TILE_BYTES = _TILE * 128 * 2  # wider tokens take a shorter tile, to fit in shared memory


@dataclass(frozen=True)
class _Reading:
    """How a step reads one view. The pairs are the keys' and the values'. Layers that are alike share it."""

    stores: tuple[int, ...]
    tables: tuple[tuple[Tensor, int], ...]  # each with the token at which it starts
    bounds: Tensor  # [batch, 3]: the first tile, the first token and one past the last
    span: int  # the tiles of a program
    spans: int


def layer_packings(plan: Plan, layer: Layer) -> list[Sequence[Packing]] | None:
    """Of the keys' and the values' stores, or None if the layer takes the general path."""
    groups = plan.groups[layer.index]
    stages = [stage for group in groups for stage in group.stages]
    if layer.latent or [group.kind for group in groups] != ["K", "V"] or not all(is_known(s.codec) for s in stages):
        return None
    both = [packings(tuple(stored_by(s.codec) for s in g.stages), g.channels, plan.schedule.unit) for g in groups]
    return [own for own in both if own] if all(both) else None


def check_packed(plan: Plan, layer: Layer, layouts: Sequence[Sequence[Packing]], q: Tensor, scoring: Scoring) -> None:
    require(q.is_cuda or find_spec("triton"), f"attention=triton needs Triton, which is not installed. {TO_PLAIN}")
    require(not q.is_cpu or _kernels().INTERPRETED, f"attention=triton needs CUDA or TRITON_INTERPRET=1. {TO_PLAIN}")
    recents = (tuple(stage.recent for stage in group.stages) for group in plan.groups[layer.index])
    case = *layouts, *recents, plan.schedule, layer.kv_heads, scoring.softcap, scoring.sinks is None
    check_once("triton", q, case, lambda: _both(plan, layer, layouts, q, scoring))


def attend_packed(
    plan: Plan,
    caches: Sequence[GroupCache],
    layouts: Sequence[Sequence[Packing]],
    step: Step,
    q: Tensor,
    scoring: Scoring,
) -> Tensor:
    """The output of `q`, `[batch, query_heads, 1, channels]`, once the keys' and values' `caches` hold its token."""
    groups, (batch, heads, _, _) = [own.group for own in caches], q.shape
    widest = max(own.width for layout in layouts for own in layout)
    tile = min(_TILE, _TILE_BYTES // (widest * q.dtype.itemsize))
    key = groups[0].layer.reach, *(tuple(s.recent for s in group.stages) for group in groups), tile, q.device
    if key not in step.readings:
        step.readings[key] = _readings(plan, caches, step.after, tile, q.device)
    readings: list[_Reading] = step.readings[key]
    held = [
        own.stores[number].addresses(PARTS[: layout[number].parts]).ravel()
        for reading in readings
        for own, layout, number in zip(caches, layouts, reading.stores, strict=True)
    ]
    addresses, firsts = _upload(np.concatenate(held), q.device), iter(np.cumsum([0, *map(len, held)]).tolist())
    slot, slots, kv_heads = 0, sum(reading.spans for reading in readings), len(groups[0].heads)
    outputs = q.new_empty(batch, heads, 1, slots, groups[1].channels, dtype=torch.float32)
    totals = q.new_empty(batch, heads, 1, slots, dtype=torch.float32)
    for reading in readings:
        query, sides = q, list[Any]()
        if reading.stores[0] >= EXACT_STORES:
            stage = groups[0].stages[reading.stores[0] - EXACT_STORES]
            if stage.codec.traits.transforms_query:
                query = staged_query(plan, [(groups[0], stage)], q, step.before[:, None])
        for group, number, (table, origin) in zip(groups, reading.stores, reading.tables, strict=True):
            sides += [table, _head_scales(plan, group, number, q), table.shape[1], origin, next(firsts)]
        launch(
            (batch * kv_heads, reading.spans),
            query.contiguous(),
            *(reading.bounds, addresses, outputs, totals, *sides, slot, slots, scoring.scale),
            K=layouts[0][reading.stores[0]],
            V=layouts[1][reading.stores[1]],
            CAP=scoring.softcap and float(scoring.softcap),
            G=kv_heads,
            R=heads // kv_heads,
            ROWS=max(1 << (heads // kv_heads - 1).bit_length(), 16),
            TILE=tile,
            SPAN=reading.span,
            num_warps=_WARPS,
            num_stages=_STAGES,
        )
        slot += reading.spans
    return merged(outputs, totals, scoring).to(q.dtype)


def launch(grid: tuple[int, int], q: Tensor, *arguments: Any, **constants: Any) -> None:
    if not q.is_meta:
        with torch.cuda.device_of(q):
            _kernels().attend_view[grid](q, *arguments, **constants)


def _kernels() -> Any:
    return import_module(KERNELS)


def _readings(
    plan: Plan, caches: Sequence[GroupCache], lengths: Indices, tile: int, device: torch.device
) -> list[_Reading]:
    schedule, readings = plan.schedule, []
    for ages in age_ranges(schedule, [own.group for own in caches]):
        first, stop = ages.span(lengths)
        reads = first < stop
        if not reads.any():
            continue
        grid = 0 if ages.sinks else schedule.sink  # tiles lie on the grid of the pages
        base = first - (first - grid) % tile
        reached = [stages_reached(own.group, ages) for own in caches]
        stores = tuple(0 if ages.sinks else EXACT_STORES - 1 + count for count in reached)
        tables = []
        for own, number in zip(caches, stores, strict=True):
            start, unit = (0, 1) if number < EXACT_STORES else (schedule.sink, schedule.unit)
            units = slice((int(base[reads].min()) - start) // unit, -((start - int(stop[reads].max())) // unit))
            tables.append((_table(own.stores[number], units, device), start + units.start * unit))
        span = _SPAN if ages.until is None and not ages.sinks else 1  # only the oldest tokens grow without end
        spans = -(-int((stop - base)[reads].max()) // (span * tile))
        bounds = _upload(np.stack([base * reads, first * reads, stop * reads], 1).astype(np.int32), device)
        readings.append(_Reading(stores, tuple(tables), bounds, span, spans))
    return readings


def _table(store: PageStore, units: slice, device: torch.device) -> Tensor:
    """The block table, with each page as its chunk times `chunk_pages` plus its place in that chunk."""
    pages, counts = _upload(np.ascontiguousarray(store.table[:, units]), device), store.counts
    ends = counts.cumsum()
    # With a page for each token the table is long, so it is worked out on the device.
    ends, gaps = _upload(np.stack([ends, np.arange(len(ends)) * store.chunk_pages - ends + counts]), device).int()
    return pages + gaps[torch.bucketize(pages, ends, right=True)]


def _upload(values: Indices, device: torch.device) -> Tensor:
    """From pinned memory, since a large copy from any other would make the host wait."""
    if device.type != "cuda":
        return on_device(values, device)
    return torch.from_numpy(values).pin_memory().to(device, non_blocking=True)


def _head_scales(plan: Plan, group: HeadGroup, number: int, q: Tensor) -> Tensor | None:
    stage = group.stages[number - EXACT_STORES] if number >= EXACT_STORES else None
    if stage is None or not isinstance(codec := stored_by(stage.codec), Fp8):
        return None
    site = plan.site(group, stage, q.new_empty(0, 0), q.dtype)
    return codec.scales(site).expand(len(group.heads), 1, 1).contiguous()


def _both(
    plan: Plan, layer: Layer, layouts: Sequence[Sequence[Packing]], like: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """A step of two sequences of unequal length, in which every stage holds pages."""
    groups, schedule = plan.groups[layer.index], plan.schedule
    oldest = max((stage.recent for group in groups for stage in group.stages), default=0)
    before = schedule.sink + oldest + np.array([1, 2]) * (max(schedule.unit, _TILE) + 3)
    q = noise(like, 0, 2, like.shape[1], 1, like.shape[3]) * (2 / scoring.scale / like.shape[3] ** 0.5)
    packed, decoded, step = [], [], Step(before, before + 1)
    for seed, group in enumerate(groups, 1):
        old, new = noise(like, seed, 2, len(group.heads), int(before[1]) + 1, group.channels).tensor_split([-1], 2)
        fast, plain = (GroupCache(plan, group, 2, keep_decoded=False) for _ in range(2))
        for own in (fast, plain):
            own.feed(old, Step(0 * before, before))
        fast.append(new, step)
        packed.append(fast)
        decoded.append(plain.feed(new, step))
    views = assemble(schedule, decoded, int(before[0]) + 1, int(before[1]) + 1)
    queries = [view_query(plan, view, q, before[:, None]) for view in views]
    return attend_packed(plan, packed, layouts, step, q, scoring), attend(queries, before, views, scoring)
