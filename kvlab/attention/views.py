"""The views of a layer's cache: each query reads each token in exactly one of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from kvlab.cache.storing import TokenSpan
from kvlab.layout import Kind
from kvlab.numerics.casts import saturate
from kvlab.policies.plan import HeadGroup, Plan, Stage
from kvlab.policies.schedule import Length, Schedule, at_most, window_start


@dataclass(frozen=True)
class AgeRange:
    """The tokens that are at least `recent` old but not yet `until` old. `recent=None` starts at the query itself."""

    schedule: Schedule
    window: int | None
    recent: int | None = None
    until: int | None = None
    sinks: bool = False  # the sink tokens instead, which never age

    def span(self, length: Length) -> tuple[Length, Length]:
        """The first token in the band and one past its last, for a query that sees `length` tokens."""
        start, schedule = window_start(length, self.window), self.schedule
        if self.sinks:
            return start, at_most(length, schedule.sink)
        oldest = length * 0 + schedule.sink if self.until is None else schedule.boundary(length, self.until)
        stop = length if self.recent is None else schedule.boundary(length, self.recent)
        return (max(start, oldest) if isinstance(start, int) else torch.maximum(start, oldest)), stop

    def mask(self, lengths: Tensor, start: int, stop: int) -> Tensor:
        """`[queries, stop - start]`: which of those tokens each query reads in this band."""
        first, last = self.span(lengths[:, None])
        tokens = torch.arange(start, stop, device=lengths.device)
        return (tokens >= first) & (tokens < last)

    def partial_columns(self, shortest: int, longest: int) -> list[tuple[int, int]]:
        """The runs of tokens that the queries of these lengths do not all read in this band, though some may."""
        (start, shared_stop), (shared_start, stop) = self.span(shortest), self.span(longest)
        runs = [(start, shared_start), (shared_stop, stop)] if shared_start < shared_stop else [(start, stop)]
        return [(first, last) for first, last in runs if first < last]


@dataclass(frozen=True)
class View:
    """A band's keys and values as cached, and the stages whose codecs transform the queries that read them."""

    ages: AgeRange
    keys: TokenSpan
    values: TokenSpan
    query_stages: tuple[tuple[HeadGroup, Stage], ...] = ()


@dataclass(frozen=True)
class DecodedGroup:
    """What a group can show: its sinks, then its exact tokens and each stage's decoding."""

    group: HeadGroup
    sinks: TokenSpan
    runs: Sequence[TokenSpan]


def exact_view(k: Tensor, v: Tensor, window: int | None) -> View:
    """A whole sequence as the model made it."""
    return View(AgeRange(Schedule(), window), TokenSpan(0, k), TokenSpan(0, v))


def assemble(schedule: Schedule, held: Sequence[DecodedGroup], first: int, last: int) -> list[View]:
    """The views that the queries of lengths `first .. last` read, each cut to the tokens that any of them needs."""
    window, dtype = held[0].group.layer.window, held[0].sinks.values.dtype
    recents = sorted({stage.recent for item in held for stage in item.group.stages})
    ranges = [AgeRange(schedule, window, recent, until) for recent, until in pairwise([None, *recents, None])]
    if recents[:1] == [0] and schedule.unit == 1:
        del ranges[0]  # even a query's own token is stored
    views = []
    for ages in [AgeRange(schedule, window, sinks=True), *reversed(ranges)]:
        start, stop = ages.span(first)[0], ages.span(last)[1]
        if start >= stop:
            continue
        reached = [sum(ages.recent is not None and s.recent <= ages.recent for s in item.group.stages) for item in held]
        pieces = [
            (item.group, (item.sinks if ages.sinks else item.runs[count]).between(start, stop))
            for item, count in zip(held, reached, strict=True)
        ]
        stages = [(item.group, item.group.stages[n - 1]) for item, n in zip(held, reached, strict=True) if n]
        transforming = tuple((t, s) for t, s in stages if "K" in t.kind and s.codec.traits.transforms_query)
        views.append(
            View(
                ages,
                TokenSpan(start, _join(pieces, "K", dtype)),
                TokenSpan(start, _join(pieces, "V", dtype)),
                transforming,
            )
        )
    return views


def view_query(plan: Plan, view: View, q: Tensor, positions: Tensor) -> Tensor:
    """`q`, `[batch, query_heads, queries, channels]` at `positions`, as it meets the keys of `view`."""
    for group, stage in view.query_stages:
        site = plan.site(group, stage, positions.expand(len(q), -1), q.dtype)
        by_head = list(q.chunk(group.layer.kv_heads, 1))
        changed = stage.codec.query(torch.cat([by_head[head] for head in group.heads], 1).to(site.dtype), site)
        for head, own in zip(group.heads, saturate(changed, q.dtype).chunk(len(group.heads), 1), strict=True):
            by_head[head] = own
        q = torch.cat(by_head, 1)
    return q


def _join(pieces: Sequence[tuple[HeadGroup, Tensor]], kind: Kind, dtype: torch.dtype) -> Tensor:
    mine = [(group, saturate(group.only(kind, x), dtype)) for group, x in pieces if kind in group.kind]
    if len(mine) == 1:
        return mine[0][1]
    by_head = {head: x[:, row] for group, x in mine for row, head in enumerate(group.heads)}
    return torch.stack([by_head[head] for head in sorted(by_head)], 1)
