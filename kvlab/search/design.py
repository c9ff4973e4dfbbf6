"""From prices to policies: the best codecs under each schedule.

A page that moves to a second age keeps the error of its first, and the two errors are taken as independent. So the
KL of two ages is that of each codec from its own age on, added.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from kvlab.codecs.base import Codec
from kvlab.codecs.exact import Exact
from kvlab.layout import KINDS, Kind, Layer, Layout
from kvlab.measure.progress import progress
from kvlab.policies.basic import RulePolicy
from kvlab.policies.plan import HeadGroup, Stage
from kvlab.policies.rules import Rule
from kvlab.policies.schedule import Schedule
from kvlab.search.allocate import Option, allocate, front
from kvlab.search.budget import BitCounter, Target
from kvlab.search.menu import BY_TOKEN, Candidate, GroupKind
from kvlab.search.pricing import Pricer

_SINKS = (1, 4)
_FIRST_AGES, _SECOND_AGES = (0, 2, 4, 8, 16, 32, 64, 128), (32, 64, 128, 256)

Choice = tuple[tuple[GroupKind, tuple[Codec, ...]], ...]  # for each group of a layer, its codec at each age


@dataclass(frozen=True)
class _Offer:
    candidate: Candidate
    token_bytes: float  # with the margin
    kl: dict[int, NDArray[np.float64]]  # by sink, then by age


class Designer:
    def __init__(self, pricer: Pricer, menu: Sequence[Candidate], counter: BitCounter) -> None:
        self._gradients, self._layout, self._counter = pricer.gradients, pricer.layout, counter
        menu = [candidate for candidate in menu if 4 * candidate.grid.unit <= self._gradients.longest]
        self._grids = list(dict.fromkeys([BY_TOKEN, *(candidate.grid for candidate in menu)]))
        self._offers: dict[tuple[int, GroupKind], list[_Offer]] = defaultdict(list)
        self._groups: dict[tuple[Schedule, tuple[int, ...]], list[list[Option[Choice]]]] = {}
        for layer, candidate in (
            (layer, own) for layer in progress(self._layout.cached, "pricing", "layer") for own in menu
        ):
            if candidate.serves(self._layout, layer):
                price = pricer.price(candidate.group(layer), candidate.codec, candidate.grid)
                size = price.token_bytes * (1 if candidate.codec.traits.fixed_rate else 1 + counter.margin)
                offer = _Offer(candidate, size, {sink: price.by_age(sink) for sink in _SINKS})
                self._offers[layer.index, candidate.kind].append(offer)

    def best(self, ages: int, target: Target) -> RulePolicy | None:
        """The best design of so many ages, or the nearest to the target. None if the windows are too short for them."""
        size = np.inf if target.bits is None else target.bits / self._counter.bits_per_byte
        found = []
        for key in self._schedules(ages):
            if key not in self._groups:
                self._groups[key] = [self._options(*key, layer) for layer in self._layout.cached]
            chosen = allocate(self._groups[key], size=size, kl=-np.inf if target.loss is None else target.loss)
            bits = self._counter.bits_per_byte * sum(own.size for own in chosen)
            found.append((target.rank(bits, sum(own.kl for own in chosen)), key, chosen))
        if not found:
            return None
        _, key, chosen = min(found, key=lambda item: item[0])
        return _policy(self._layout, *key, [own.choice for own in chosen])

    def _schedules(self, ages: int) -> Iterator[tuple[Schedule, tuple[int, ...]]]:
        oldest = self._gradients.longest // 4  # a later age could not be checked
        for grid, sink, recents in product(self._grids, _SINKS, product(*(_FIRST_AGES, _SECOND_AGES)[:ages])):
            if recents[-1] <= oldest and (ages == 1 or 4 * recents[0] <= recents[1]):
                yield replace(grid, sink=sink), recents

    def _options(self, schedule: Schedule, recents: tuple[int, ...], layer: Layer) -> list[Option[Choice]]:
        keys, values = (self._group_options(schedule, recents, layer, kind) for kind in KINDS)
        apart = [Option(k.size + v.size, k.kl + v.kl, k.choice + v.choice) for k, v in product(keys, values)]
        return front(self._group_options(schedule, recents, layer, "KV") + apart)

    def _group_options(
        self, schedule: Schedule, recents: tuple[int, ...], layer: Layer, kind: GroupKind
    ) -> list[Option[Choice]]:
        def option(size: float, kl: float, *codecs: Codec) -> Option[Choice]:
            return Option(size, kl, ((kind, (codecs * len(recents))[: len(recents)]),))

        group = HeadGroup(layer, kind, tuple(range(layer.kv_heads)), ())
        options = [option(self._counter.group_bytes(schedule, group, [])[0], 0.0, Exact())]
        grids = BY_TOKEN, replace(schedule, sink=1)
        offers = [offer for offer in self._offers[layer.index, kind] if offer.candidate.grid in grids]
        reached = [recent for recent in recents if layer.window is None or recent < layer.window]
        if not (offers and reached):
            return options
        staged = replace(group, stages=tuple(Stage(0, recent, Exact()) for recent in reached))
        exact, *stored = self._counter.group_bytes(schedule, staged, [1] * len(reached))  # so `stored` counts tokens
        by_age = []
        for recent in reached:
            weights = self._gradients.age_weights(schedule, recent)
            priced = [Option(o.token_bytes, float(o.kl[schedule.sink] @ weights), o.candidate.codec) for o in offers]
            by_age.append(front(priced))
        for young in by_age[0]:
            options.append(option(exact + sum(stored) * young.size, young.kl, young.choice))
            for old in by_age[1] if len(reached) > 1 else ():
                if old.size < young.size:
                    size = exact + stored[0] * young.size + stored[1] * old.size
                    options.append(option(size, young.kl + old.kl, young.choice, old.choice))
        return front(options)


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
