"""From prices to policies: the best codecs under each schedule.

A page that moves to a second age keeps the error of its first, and the two errors are taken as independent. So the
KL of two ages is that of each codec from its own age on, added.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvlab.codecs.base import Codec
from kvlab.codecs.exact import Exact
from kvlab.layout import KINDS, Kind, Layer, Layout
from kvlab.policies.basic import RulePolicy
from kvlab.policies.plan import HeadGroup, Stage
from kvlab.policies.rules import Rule
from kvlab.policies.schedule import Schedule
from kvlab.search.allocate import Front, Option, allocate, front, front_indices
from kvlab.search.budget import BitCounter, Target
from kvlab.search.menu import BY_TOKEN, Candidate, GroupKind
from kvlab.search.pricing import Pricer

_SINKS, _FINALISTS = (1, 4), 8
_FIRST_AGES, _SECOND_AGES = (0, 2, 4, 8, 16, 32, 64, 128), (32, 64, 128, 256)

_Ages = tuple[Schedule, tuple[int, ...]]  # a grid, and the age at which each stage begins
Choice = tuple[tuple[GroupKind, tuple[Codec, ...]], ...]  # for each group of a layer, its codec at each age


@dataclass(frozen=True)
class _Offer:
    codec: Codec
    grid: Schedule
    token_bytes: float  # with the margin
    kl: dict[int, NDArray[np.float64]]  # by sink, then by age


class _Offers(NamedTuple):
    """All that a group may take under one schedule."""

    codecs: list[Codec]
    token_bytes: NDArray[np.float64]
    kls: dict[int, NDArray[np.float64]]  # by the age at which a stage begins
    best: dict[int, NDArray[np.intp]]  # likewise, those on the front


class Designer:
    def __init__(self, pricer: Pricer, menu: Sequence[Candidate], counter: BitCounter) -> None:
        self._gradients, self._layout, self._counter = pricer.gradients, pricer.layout, counter
        menu = [candidate for candidate in menu if 4 * candidate.grid.unit <= self._gradients.longest]
        self._grids = list(dict.fromkeys([BY_TOKEN, *(candidate.grid for candidate in menu)]))
        self._offers: dict[tuple[int, GroupKind], list[_Offer]] = defaultdict(list)
        self._groups: dict[_Ages, list[Front[Choice]]] = {}
        self._scheduled: dict[tuple[Schedule, int, GroupKind], _Offers] = {}
        served = [(layer, own) for layer in self._layout.cached for own in menu if own.serves(self._layout, layer)]
        prices = pricer.prices([candidate.query(layer) for layer, candidate in served])
        for (layer, candidate), price in zip(served, prices, strict=True):
            size = price.token_bytes * (1 if candidate.codec.traits.fixed_rate else 1 + counter.margin)
            offer = _Offer(candidate.codec, candidate.grid, size, {sink: price.by_age(sink) for sink in _SINKS})
            self._offers[layer.index, candidate.kind].append(offer)

    def best(self, ages: int, target: Target) -> RulePolicy | None:
        """The best design of so many ages, or the nearest to the target. None if the windows are too short for them."""
        size = np.inf if target.bits is None else target.bits / self._counter.bits_per_byte

        def allocated(key: _Ages) -> tuple[tuple[float, ...], _Ages, list[Option[Choice]]]:
            if key not in self._groups:
                self._groups[key] = [self._options(*key, layer) for layer in self._layout.cached]
            chosen = allocate(self._groups[key], size=size, kl=-np.inf if target.loss is None else target.loss)
            bits = self._counter.bits_per_byte * sum(own.size for own in chosen)
            return target.rank(bits, sum(own.kl for own in chosen)), key, chosen

        found = sorted(map(allocated, self._schedules(ages)), key=itemgetter(0))[:_FINALISTS]
        if not found:
            return None
        # The sink hardly changes the order of the schedules, so only the best are tried with the smaller one.
        found = [allocated((replace(grid, sink=min(_SINKS)), recents)) for _, (grid, recents), _ in found] + found
        _, key, chosen = min(found, key=itemgetter(0))
        return replace(_policy(self._layout, *key, [own.choice for own in chosen]), evict=self._counter.evict)

    def _schedules(self, ages: int) -> Iterator[_Ages]:
        oldest = self._gradients.longest // 4  # a later age could not be checked
        for grid, recents in product(self._grids, product(*(_FIRST_AGES, _SECOND_AGES)[:ages])):
            if recents[-1] <= oldest and (ages == 1 or 4 * recents[0] <= recents[1]):
                yield replace(grid, sink=max(_SINKS)), recents

    def _options(self, schedule: Schedule, recents: tuple[int, ...], layer: Layer) -> Front[Choice]:
        keys, values = (self._group_options(schedule, recents, layer, kind) for kind in KINDS)
        apart = Front.among(
            np.add.outer(keys.sizes, values.sizes).ravel(),
            np.add.outer(keys.kls, values.kls).ravel(),
            lambda at: keys.choice(at // len(values)) + values.choice(at % len(values)),
        )
        return self._group_options(schedule, recents, layer, "KV") | apart

    def _group_options(
        self, schedule: Schedule, recents: tuple[int, ...], layer: Layer, kind: GroupKind
    ) -> Front[Choice]:
        def choice(*codecs: Codec) -> Choice:
            return ((kind, (codecs * len(recents))[: len(recents)]),)

        group = HeadGroup(layer, kind, tuple(range(layer.kv_heads)), ())
        whole = front([Option(self._counter.group_bytes(schedule, group, [])[0], 0.0, choice(Exact()))])
        reached = [recent for recent in recents if layer.window is None or recent < layer.window]
        codecs, sizes, kls, best = self._under(schedule, layer.index, kind)
        if not (codecs and reached):
            return whole
        staged = replace(group, stages=tuple(Stage(0, recent, Exact()) for recent in reached))
        exact, *stored = self._counter.group_bytes(schedule, staged, [1] * len(reached))  # so `stored` counts tokens
        young = old = best[reached[0]]
        if len(reached) > 1:  # a page may also keep its first codec
            later = best[reached[1]]
            first, second = (sizes[later] < sizes[young, None]).nonzero()
            young, old = np.concatenate([young, young[first]]), np.concatenate([old, later[second]])
        size = exact + stored[0] * sizes[young] + sum(stored[1:]) * sizes[old]
        kl = kls[reached[0]][young] + np.where(young == old, 0, kls[reached[-1]][old])
        return whole | Front.among(size, kl, lambda at: choice(codecs[young[at]], codecs[old[at]]))

    def _under(self, schedule: Schedule, index: int, kind: GroupKind) -> _Offers:
        if (key := (schedule, index, kind)) not in self._scheduled:
            grids = BY_TOKEN, replace(schedule, sink=1)
            offers = [offer for offer in self._offers[index, kind] if offer.grid in grids]
            sizes = np.array([offer.token_bytes for offer in offers])
            by_age = np.reshape([offer.kl[schedule.sink] for offer in offers], (-1, len(self._gradients.ages)))
            kls = {age: by_age @ self._gradients.age_weights(schedule, age) for age in {*_FIRST_AGES, *_SECOND_AGES}}
            best = {age: front_indices(sizes, own) for age, own in kls.items()}
            self._scheduled[key] = _Offers([offer.codec for offer in offers], sizes, kls, best)
        return self._scheduled[key]


def _policy(layout: Layout, schedule: Schedule, recents: tuple[int, ...], choices: Sequence[Choice]) -> RulePolicy:
    layers: dict[tuple[int, Kind | None, Codec], list[int]] = defaultdict(list)
    for layer, choice in zip(layout.cached, choices, strict=True):
        for kind, codecs in choice:
            for age, codec in enumerate(codecs):
                layers[age, None if kind == "KV" else kind, codec].append(layer.index)
    rules = tuple(
        Rule(codec, kind, tuple(indices), age=(age,) if len(recents) > 1 else None)
        for (age, kind, codec), indices in sorted(layers.items(), key=lambda item: item[0][0])
    )
    return RulePolicy(
        name="searched",
        sink=schedule.sink,
        page_size=schedule.page_size,
        seal=schedule.seal,
        recent=recents,
        rules=rules,
    )
