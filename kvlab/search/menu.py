"""The codecs that a search may choose from, and a quick look that drops the hopeless ones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from kvlab.codecs.base import Codec
from kvlab.codecs.specs import build_codec
from kvlab.codecs.transform.entropy import TransformEntropy
from kvlab.codecs.transform.fixed_rate import Transform
from kvlab.errors import accepted
from kvlab.layout import KINDS, Layer, Layout
from kvlab.policies.plan import HeadGroup, Plan, Stage
from kvlab.policies.policy import Policy
from kvlab.policies.schedule import Schedule
from kvlab.search.pricing import Pricer, Query

GroupKind = Literal["K", "V", "KV"]

_SCREENED_LAYERS = 4
_HOPELESS = 3  # times the KL of a codec that is no larger
_SCREENED_AGE = 16

# Short pages keep few tokens exact. Codecs that take statistics over a page's tokens need longer ones.
BY_TOKEN, SHORT_PAGES, LONG_PAGES = Schedule(1, 64, "token"), Schedule(1, 8), Schedule(1, 32)


@dataclass(frozen=True)
class Candidate:
    """A codec for one kind, or for both together."""

    codec: Codec
    kind: GroupKind

    def group(self, layer: Layer) -> HeadGroup:
        return HeadGroup(layer, self.kind, tuple(range(layer.kv_heads)), (Stage(0, 0, self.codec),))

    @property
    def grid(self) -> Schedule:
        """Where it is priced. One that is priced by token can be used on any grid."""
        if not self.codec.traits.spans_tokens:
            return BY_TOKEN
        return SHORT_PAGES if isinstance(self.codec, TransformEntropy) else LONG_PAGES

    def query(self, layer: Layer) -> Query:
        return Query.of(self.group(layer), self.codec, self.grid)

    def serves(self, layout: Layout, layer: Layer) -> bool:
        group, plan = self.group(layer), Plan(Policy(page_size=self.grid.unit), layout, {})
        return accepted(self.codec.check, plan.unit_site(group, group.stages[0]))


def fixed_codecs() -> list[Codec]:
    """Each family of fixed-rate codecs, over its rates and with the wrappers that help it."""
    specs: list[Any] = [
        *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "tq1_0", "tq2_0", "t3", "m2", "m4"),
        *("fp8", "fp8_per_token", "mxfp4", "mxfp8", "nvfp4", "mla_fp8", "M3/affine/8/int8"),
    ]
    for bits in (2, 3, 4, 6, 8):
        m0 = {"name": "m0", "bits": bits}
        specs += [
            m0,
            {"name": "rotate", "inner": m0},
            {"name": "rotate", "inner": {"name": "zero_point", "bits": bits}},
        ]
        specs += [{"name": "pre_rope", "inner": {"name": "per_channel", "inner": m0}}]
    for bits in (2, 3, 4):
        specs += [{"name": name, "bits": bits} for name in ("m1", "nuq", "turboquant")]
    rates = (0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 8)
    return [*map(build_codec, specs), *(Transform(bits=float(bits)) for bits in rates)]


def entropy_codecs(layout: Layout) -> list[Codec]:
    """Steps that would give this model a KL from 1 down to about 1e-6."""
    values = sum(layer.kv_heads * (layer.k_channels + layer.v_channels) for layer in layout.cached)
    return [TransformEntropy(step=float(f"{(24 / values) ** 0.5 / 1.5**rung:.2g}")) for rung in range(17)]


def candidates(codecs: Sequence[Codec]) -> Iterator[Candidate]:
    for codec in codecs:
        if codec.traits.spans_kinds:
            yield Candidate(codec, "KV")
        else:
            yield from (Candidate(codec, kind) for kind in KINDS[: 1 if codec.traits.keys_only else 2])


def screen(pricer: Pricer, menu: Sequence[Candidate]) -> list[Candidate]:
    """`menu` without the candidates that are hopeless in each of a few layers."""
    layout = pricer.layout
    spaced = layout.cached[:: -(-len(layout.cached) // _SCREENED_LAYERS)]
    shapes = {replace(layer, index=0): layer for layer in reversed(layout.cached)}.values()
    weights = pricer.gradients.age_weights(BY_TOKEN, _SCREENED_AGE)
    hopeful: set[Candidate] = set()
    served = [(layer, own) for layer in {*spaced, *shapes} for own in menu if own.serves(layout, layer)]
    by_layer: dict[Layer, dict[Candidate, tuple[float, float]]] = defaultdict(dict)  # bytes and KL per value
    for (layer, candidate), price in zip(served, pricer.prices([own.query(at) for at, own in served]), strict=True):
        values = layer.kv_heads * candidate.group(layer).channels
        by_layer[layer][candidate] = price.token_bytes / values, float(price.by_age(1) @ weights) / values
    for costs in by_layer.values():
        for candidate, (size, kl) in costs.items():
            if not any(_HOPELESS * less < kl for less in _rival_kls(candidate, size, costs)):
                hopeful.add(candidate)
    return [candidate for candidate in menu if candidate in hopeful]


def _rival_kls(candidate: Candidate, size: float, costs: dict[Candidate, tuple[float, float]]) -> Iterator[float]:
    """Of the candidates that are no larger and can take its place. Those of other grids cannot."""
    for rival, (other, kl) in costs.items():
        if rival.kind in (candidate.kind, "KV") and rival.grid in (candidate.grid, BY_TOKEN) and other <= size:
            yield kl
