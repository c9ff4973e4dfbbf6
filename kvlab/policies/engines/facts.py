"""The table of what each engine runs, support.yaml, and which of its facts hold for a model on a card."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal

from kvlab.files.yaml import read_yaml
from kvlab.layout import Layer, Layout
from kvlab.options import build
from kvlab.policies.engines.hardware import CARDS, Card

Features = frozenset[str]
_BUILDS = {"cuda": "NVIDIA cards", "metal": "Apple silicon", "cpu": "CPUs"}


def _matches(names: Iterable[str], patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


@dataclass(frozen=True)
class Fact:
    """What holds for some cache types, cards and layers. Each list is of shell patterns, any of which may match."""

    source: str  # the engine's file
    types: tuple[str, ...] = ("*",)
    other_than: tuple[str, ...] = ()
    cards: tuple[str, ...] = ()  # of `Card.architecture`; by default all
    when: tuple[str, ...] = ()  # of a layer's `features`; by default all layers
    unless: tuple[str, ...] = ()
    refuses: str = ""  # why it fails or leaves the GPU
    slow: str = ""
    note: str = ""
    exact_query: bool = False  # the query stays in 16 bits, where the preset would otherwise round it

    def holds(self, cache_type: str, card: Card | None, layers: Iterable[Features]) -> bool:
        """Without a card, only what is true of all cards holds."""
        return (
            _matches([cache_type], self.types)
            and not _matches([cache_type], self.other_than)
            and (not self.cards or (card is not None and _matches([card.architecture], self.cards)))
            and any((not self.when or _matches(own, self.when)) and not _matches(own, self.unless) for own in layers)
        )


@dataclass(frozen=True)
class Baseline:
    """The unquantized cache."""

    name: str
    flags: str


@dataclass(frozen=True)
class Holds:
    """The models whose place in an engine's memory is known, by transformers' model_type.

    A model with full attention alone needs no entry. Any other gets a count only where each of its traits is listed.
    """

    window: tuple[str, ...] = ()  # sliding layers get a smaller cache
    whole: tuple[str, ...] = ()  # sliding layers keep every token
    latent: tuple[str, ...] = ()  # the latent is cached, and not the keys and values that it expands to
    recurrent: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()  # a layer that reads another's cache has none of its own
    weights: tuple[str, ...] = ()  # not models, but the schemes that the engine keeps at their stored size

    def lists(self, trait: str, name: str | None) -> bool:
        return _matches([name or ""], getattr(self, trait))


@dataclass(frozen=True)
class Support:
    """One engine."""

    name: str
    version: str
    platforms: tuple[Literal["cuda", "metal", "cpu"], ...]  # those whose builds were read
    baseline: Baseline
    offered: tuple[Mapping[str, Any], ...]  # the preset's keys for each option worth listing
    holds: Holds
    facts: tuple[Fact, ...]


@dataclass(frozen=True)
class Table:
    features: Mapping[str, tuple[str, ...]]
    engines: Mapping[str, Support]  # by the `type` of the engine's preset


@cache
def table() -> Table:
    return build(Table, read_yaml(Path(__file__).with_name("support.yaml")), "support")


def features(layer: Layer, layout: Layout, *more: str) -> Features:
    """What facts may ask of a layer."""
    k, v = layer.k_channels, layer.v_channels
    shown = {
        "sliding": layer.window is not None and not layer.chunked,
        "chunked": layer.chunked,
        "latent": layer.latent,
        "hybrid": len(layout.layers) < layout.depth,
        **{name: layout.model_type in models for name, models in table().features.items()},
    }
    named = f"head_dim={k}" if k == v else f"head_dim={k}/{v}", f"model={layout.model_type}"
    return frozenset((*named, *more, *(name for name, has in shown.items() if has)))


@dataclass(frozen=True)
class Case:
    """A cache type of one engine, on the layers that it would hold."""

    support: Support
    cache_type: str
    layers: frozenset[Features]

    def with_features(self, more: Iterable[str]) -> "Case":
        """With features of the checkpoint, which hold for every layer."""
        return replace(self, layers=frozenset(layer.union(more) for layer in self.layers))

    def facts(self, card: Card | None) -> list[Fact]:
        return [fact for fact in self.support.facts if fact.holds(self.cache_type, card, self.layers)]

    def refusal(self, card: Card | None) -> str | None:
        """Why it would fail or leave the GPU on `card`, or, without one, on every card."""
        name = self.support.name
        if card and card.platform not in self.support.platforms:
            return f"kvlab covers {name} only on {' and '.join(_BUILDS[each] for each in self.support.platforms)}."
        if reasons := [fact.refuses for fact in self.facts(card) if fact.refuses]:
            return f"{name} does not run {self.cache_type} here: {reasons[0]}."
        if card is None and all(map(self.refusal, CARDS.values())):
            return self.refusal(self._served()[0])
        return None

    def remarks(self, card: Card | None) -> list[str]:
        """The refusal, or else the notes. Without a card, also where it is refused or slow."""
        if refusal := self.refusal(card):
            return [refusal]
        name, facts = self.support.name, self.facts(card)
        remarks = [f"In {name} this is slow: {fact.slow}." for fact in facts if fact.slow]
        remarks += [f"In {name}, {fact.note}." for fact in facts if fact.note]
        return remarks if card else self.limits() + remarks

    def limits(self) -> list[str]:
        """A sentence for each reason why some of the cards that the engine serves do not run this, or do so slowly."""
        where: dict[tuple[str, str], list[Card]] = {}
        for card in self._served():
            facts = [fact for fact in self.facts(card) if fact.cards]
            reasons = [("does not run", fact.refuses) for fact in facts if fact.refuses]
            for reason in (reasons + [("is slow with", fact.slow) for fact in facts if fact.slow])[:1]:
                where.setdefault(reason, []).append(card)
        return [
            f"On {_names(cards)}, {self.support.name} {verdict} {self.cache_type}: {reason}."
            for (verdict, reason), cards in where.items()
        ]

    def _served(self) -> list[Card]:
        """The cards on which the engine runs at all."""
        never = [fact for fact in self.support.facts if fact.refuses and not (fact.when or fact.unless)]
        return [
            card
            for card in CARDS.values()
            if card.platform in self.support.platforms
            and not any(fact.holds(self.support.baseline.name, card, self.layers) for fact in never)
        ]


def _names(cards: list[Card]) -> str:
    nvidia = [card for card in CARDS.values() if card.platform == "cuda"]
    names = [card.name for card in cards]
    if set(nvidia) <= set(cards):
        names = ["NVIDIA cards", *(card.name for card in cards if card not in nvidia)]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
