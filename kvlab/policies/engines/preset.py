"""What the engines' presets share: a card, and the table's verdict on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from kvlab.errors import explained, require
from kvlab.layout import Kind, Layer, Layout
from kvlab.options import convert
from kvlab.policies.engines.facts import Case, Support, features, table
from kvlab.policies.engines.hardware import Card, card
from kvlab.policies.engines.kv_scales import LayerScales, read_kv_scales
from kvlab.policies.policy import Engine, Policy


@dataclass(frozen=True, kw_only=True)
class Preset(Policy):
    """An engine's cache. Its `type` names the engine in support.yaml.

    What the engine would refuse is still measured, with a remark and without an `engine`.
    """

    seal: Literal["page", "token"] = "token"
    gpu: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu is not None:
            object.__setattr__(self, "gpu", card(self.gpu).name)

    @property
    def cache_type(self) -> str:
        """Its name in support.yaml and in a plan."""
        raise NotImplementedError

    def flags(self, layout: Layout) -> str:
        raise NotImplementedError

    def checked(self, layout: Layout) -> str:
        """What this was checked against, and what it leaves out."""
        raise NotImplementedError

    def departs(self, layout: Layout) -> bool:
        """Whether any setting is one that the engine lacks."""
        return not self.stores_at_once

    def quantized_layers(self, layout: Layout) -> Iterable[Layer]:
        return layout.cached

    @property
    def own_features(self) -> tuple[str, ...]:
        """What facts may ask of the settings."""
        return ()

    @property
    def support(self) -> Support:
        return table().engines[self.type]

    @property
    def card(self) -> Card | None:
        return card(self.gpu) if self.gpu else None

    def case(self, layout: Layout, layers: Iterable[Layer] | None = None) -> Case:
        layers = self.quantized_layers(layout) if layers is None else layers
        return Case(self.support, self.cache_type, frozenset(features(x, layout, *self.own_features) for x in layers))

    def refusal(self, layout: Layout) -> str | None:
        """Why the engine would fail or leave the GPU on this card, or on every card if none is named."""
        return self.case(layout).refusal(self.card)

    def keeps_query(self, layer: Layer, layout: Layout) -> bool:
        """Whether this card's kernel leaves a query in 16 bits that the engine rounds elsewhere."""
        return any(fact.exact_query for fact in self.case(layout, [layer]).facts(self.card))

    def engine(self, layout: Layout) -> Engine | None:
        if self.departs(layout) or self.refusal(layout):
            return None
        return Engine(
            self.support.name, self.flags(layout), f"{self.checked(layout)} Kernel arithmetic is not modelled."
        )

    def remarks(self, layout: Layout) -> tuple[str, ...]:
        departure = f"These settings depart from what {self.support.name} runs, so they do not predict it."
        return (departure,) if self.departs(layout) else tuple(self.case(layout).remarks(self.card))


@dataclass(frozen=True, kw_only=True)
class ScaledPreset(Preset):
    """For an engine with types that take static scales from the checkpoint."""

    # `for_trace` sets `unrecorded` where a trace does not tell what the checkpoint's are.
    scales: Literal["checkpoint", "unit", "calibrated_layer", "calibrated_head", "unrecorded"] = "checkpoint"
    layer_scales: tuple[LayerScales, ...] = ()  # `for_checkpoint` fills it

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            (self.scales == "checkpoint" and not self.layer_scales) or self.takes_scales,
            f"Static scales have no effect on {self.cache_type}, which takes none. Leave policy.scales out.",
        )
        require(not self.layer_scales or self.scales == "checkpoint", "layer_scales needs scales=checkpoint.")

    @property
    def takes_scales(self) -> bool:
        raise NotImplementedError

    @property
    def reads_checkpoint(self) -> bool:
        return self.scales == "checkpoint" and not self.layer_scales and self.takes_scales

    def for_checkpoint(self, source: str) -> Self:
        # A tiny model has no files.
        return self.with_scales(read_kv_scales(source), source) if source and self.reads_checkpoint else self

    def for_trace(self, source: Mapping[str, Any], path: str) -> Self:
        """As `for_checkpoint`, from the `source` in the manifest of the trace at `path`."""
        if not self.reads_checkpoint:
            return self
        if "kv_scales" not in source:
            return replace(self, scales="unrecorded") if self.takes_scales else self
        with explained(f"{path} is damaged: ", " Capture it again with runner=capture."):
            found = convert(source["kv_scales"], tuple[LayerScales, ...], "kv_scales")
        return self.with_scales(found, path)

    def with_scales(self, found: tuple[LayerScales, ...], source: str) -> Self:
        return replace(self, layer_scales=found)

    @property
    def per_head(self) -> bool:
        return self.scales == "calibrated_head" or any(len(s.k) > 1 or len(s.v) > 1 for s in self.layer_scales)

    def scales_of(self, layer: Layer) -> LayerScales:
        return next((own for own in self.layer_scales if own.layer == layer.index), LayerScales(0, (1.0,), (1.0,)))

    def scale(
        self, kind: Kind, layer: Layer
    ) -> float | tuple[float, ...] | Literal["calibrated_layer", "calibrated_head"]:
        """The `scale` of a `StaticScale` codec. A latent and its RoPE key are one row, under `k_scale`."""
        if self.scales == "calibrated_layer" or self.scales == "calibrated_head":
            return self.scales
        own = self.scales_of(layer)
        return per_kv_head(own.k if kind == "K" or layer.latent else own.v, layer, f"{kind.lower()}_scale")

    def departs(self, layout: Layout) -> bool:
        return super().departs(layout) or self.scales != "checkpoint"

    def remarks(self, layout: Layout) -> tuple[str, ...]:
        remarks, name = [], self.support.name
        if self.layer_scales:
            bare = {layer.index for layer in layout.cached} - {scales.layer for scales in self.layer_scales}
            but = f", and 1 in layers {sorted(bare)}, which have none" if bare else ""
            remarks.append(f"The scales are the checkpoint's own{but}.")
        elif self.takes_scales and self.scales == "checkpoint":
            remarks.append(
                f"No k_scale or v_scale was read, so they are 1, as in {name} for a checkpoint without them."
            )
        elif self.scales == "unrecorded":
            remarks.append(
                "This trace does not record its checkpoint's k_scale and v_scale, so they are 1 here. For "
                f"{name}'s own figures, capture the trace again with runner=capture, or use model=."
            )
        elif self.scales.startswith("calibrated"):
            remarks.append(
                f"{name} runs calibrated scales only from a checkpoint that holds them. The query's scale is 1."
            )
        return (*remarks, *super().remarks(layout))


def per_kv_head(scales: tuple[float, ...], layer: Layer, name: str) -> float | tuple[float, ...]:
    require(
        len(scales) in (1, layer.kv_heads),
        f"Layer {layer.index} has {layer.kv_heads} KV heads but {len(scales)} values of {name}. Give one, or one each.",
    )
    return scales[0] if len(scales) == 1 else scales
