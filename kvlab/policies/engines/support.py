"""Every engine's cache options for one model on one card."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from kvlab.errors import InputError
from kvlab.layout import Layout
from kvlab.policies.basic import NoPolicy
from kvlab.policies.engines.facts import Case, features, table
from kvlab.policies.engines.hardware import Card
from kvlab.policies.engines.preset import Preset
from kvlab.policies.policy import Policy
from kvlab.policies.registry import policy_types


@dataclass(frozen=True)
class Option:
    engine: str
    version: str
    name: str
    overrides: str  # the words that measure it on this card
    policy: Policy  # what they build, before `for_checkpoint`
    flags: str  # what to pass to the engine
    remarks: tuple[str, ...]
    refusal: str | None  # why the engine would fail or leave the GPU, or why kvlab cannot tell what it does
    slow: bool  # it runs, but decodes the whole cache at every step

    @property
    def baseline(self) -> bool:
        """Whether this is the engine's unquantized cache."""
        return isinstance(self.policy, NoPolicy)


def options(layout: Layout, card: Card, checkpoint: Collection[str] = ()) -> list[Option]:
    """Each engine's baseline and usual options, refused or not. `checkpoint` has its features, for support.yaml."""
    return [each for engine in table().engines for each in engine_options(engine, layout, card, checkpoint)]


def option(
    engine: str, keys: Mapping[str, Any], layout: Layout, card: Card, checkpoint: Collection[str] = ()
) -> Option:
    """Any one option, by its preset's name and keys: `option("llamacpp", {"type_k": ..., "type_v": ...}, ...)`."""
    policy = cast(type[Preset], policy_types()[engine])(**keys, gpu=card.name)
    refusal = policy.case(layout).with_features(checkpoint).refusal(card)
    try:
        policy.rules_for(layout)
    except InputError as error:
        refusal = refusal or str(error)
    if not refusal and policy.departs(layout):
        refusal = policy.remarks(layout)[0]
    words = " ".join(f"policy.{key}={value}" for key, value in {**keys, "gpu": card.name}.items())
    return Option(
        policy.support.name,
        policy.support.version,
        policy.cache_type,
        f"policy={engine} {words}",
        policy,
        policy.flags(layout),
        () if refusal else policy.remarks(layout),
        refusal,
        any(fact.slow for fact in policy.case(layout).facts(card)),
    )


def engine_options(engine: str, layout: Layout, card: Card, checkpoint: Collection[str]) -> Iterator[Option]:
    support = table().engines[engine]
    layers = frozenset(features(layer, layout, *checkpoint) for layer in layout.cached)
    case = Case(support, support.baseline.name, layers)
    refusal = case.refusal(card)
    yield Option(
        support.name,
        support.version,
        support.baseline.name,
        "policy=none",
        NoPolicy(name="none"),
        support.baseline.flags,
        () if refusal else tuple(case.remarks(card)),
        refusal,
        any(fact.slow for fact in case.facts(card)),
    )
    yield from (option(engine, keys, layout, card, checkpoint) for keys in support.offered)
