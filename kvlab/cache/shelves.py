"""What one sequence really holds for one group, as tokens arrive."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvlab.cache.accounting import exact_start, held_units
from kvlab.cache.storing import TokenSpan, from_pages, to_pages
from kvlab.codecs.base import Parts, Site, join_pages, slice_pages
from kvlab.numerics.casts import working_dtype
from kvlab.policies.plan import HeadGroup, Plan, Stage
from kvlab.policies.schedule import window_start


@dataclass
class _Shelf:
    """The packed units `first .. stop - 1` of one stage."""

    stage: Stage
    first: int = 0
    stop: int = 0
    parts: Parts = field(default_factory=dict)


class Shelves:
    """The exact sinks, the exact recent tokens, and the packed pages of each stage."""

    def __init__(self, plan: Plan, group: HeadGroup, like: Tensor) -> None:
        self._plan, self._group = plan, group
        self._sinks = TokenSpan(0, like[:, :, :0].clone())
        self._recent = TokenSpan(plan.schedule.sink, like[:, :, :0].clone())
        self._shelves = [_Shelf(stage) for stage in group.stages]
        self.length = 0

    def exact_tensors(self) -> Iterator[Tensor]:
        return iter((self._sinks.values, self._recent.values))

    def packed_tensors(self) -> Iterator[Tensor]:
        return (part for shelf in self._shelves for part in shelf.parts.values())

    def feed(self, x: Tensor) -> tuple[TokenSpan, list[TokenSpan]]:
        """Take new tokens, `[1, heads, tokens, channels]`, and give all that their queries may read.

        That is the sinks, then the exact tokens and each stage's decoding. Only what later queries need is kept.
        """
        schedule = self._plan.schedule
        new_sinks = max(schedule.sink - self.length, 0)
        self.length += x.shape[2]
        sinks = TokenSpan(self._sinks.start, torch.cat([self._sinks.values, x[:, :, :new_sinks]], 2))
        runs = [TokenSpan(self._recent.start, torch.cat([self._recent.values, x[:, :, new_sinks:]], 2))]
        for shelf, (first, stop) in zip(self._shelves, held_units(schedule, self._group, self.length), strict=True):
            self._seal(shelf, runs[-1], stop)
            runs.append(self._decode(shelf))
            self._drop(shelf, first)
        self._sinks = _from(sinks, window_start(self.length, self._group.layer.window))
        self._recent = _from(runs[0], exact_start(schedule, self._group, self.length))
        return sinks, runs

    def _site(self, shelf: _Shelf, first: int, stop: int) -> Site:
        like = self._recent.values
        positions = self._plan.unit_positions(first, stop - first, like.device)
        return self._plan.site(self._group, shelf.stage, positions, like.dtype)

    def _seal(self, shelf: _Shelf, source: TokenSpan, stop: int) -> None:
        if stop == shelf.stop:
            return
        schedule = self._plan.schedule
        x = source.between(schedule.start(shelf.stop), schedule.start(stop))
        pages = to_pages(x.to(working_dtype(x.dtype)), schedule.unit)
        parts = shelf.stage.codec.encode(pages, self._site(shelf, shelf.stop, stop))
        # A part may be a view of something larger, which would stay alive uncounted.
        shelf.parts = join_pages(shelf.parts, parts) if shelf.parts else {n: p.clone() for n, p in parts.items()}
        shelf.stop = stop

    def _decode(self, shelf: _Shelf) -> TokenSpan:
        start = self._plan.schedule.start(shelf.first)
        if not shelf.parts:
            return TokenSpan(start, self._recent.values[:, :, :0])
        return TokenSpan(
            start, from_pages(shelf.stage.codec.decode(shelf.parts, self._site(shelf, shelf.first, shelf.stop)), 1)
        )

    def _drop(self, shelf: _Shelf, first: int) -> None:
        if first == shelf.stop:
            shelf.parts = {}
        elif first > shelf.first:
            site = self._site(shelf, shelf.first, shelf.stop)
            shelf.parts = slice_pages(
                shelf.stage.codec, shelf.parts, site, first - shelf.first, shelf.stop - shelf.first
            )
        shelf.first = first


def _from(run: TokenSpan, start: int) -> TokenSpan:
    start = min(start, run.stop)
    return run if start <= run.start else TokenSpan(start, run.between(start, run.stop).clone())
