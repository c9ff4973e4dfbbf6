"""vLLM's quantized cache, under the names of its `--kv-cache-dtype`. It follows the source of vLLM 0.35."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from kvlab.codecs.base import Codec
from kvlab.codecs.exact import Exact
from kvlab.codecs.formats.fp8 import Fp8, Fp8PerToken
from kvlab.codecs.formats.microscaling import Nvfp4
from kvlab.codecs.formats.mla import LATENT, ROPE, MlaFp8
from kvlab.codecs.formats.vllm import Int4, Int8, TurboQuantKeys, TurboQuantValues
from kvlab.codecs.wrappers.engines import QuantizedQuery
from kvlab.errors import accepted, explained, require
from kvlab.layout import KINDS, Kind, Layer, Layout
from kvlab.options import convert
from kvlab.policies.engines.kv_scales import LayerScales, read_kv_scales
from kvlab.policies.policy import Engine, Policy
from kvlab.policies.rules import Indices, Rule, select

CacheDtype = Literal[
    "fp8",
    "fp8_e4m3",
    "fp8_e5m2",
    "fp8_per_token_head",
    "int8_per_token_head",
    "int4_per_token_head",
    "nvfp4",
    "nvfp4_4over6",
    "turboquant_k8v4",
    "turboquant_4bit_nc",
    "turboquant_k3v4_nc",
    "turboquant_3bit_nc",
    "fp8_ds_mla",
]
_FP8_QUERIES = ("fp8", "fp8_e4m3", "nvfp4", "nvfp4_4over6")  # also the types for which vLLM takes a checkpoint's scales
_SELF_SCALED: dict[str, tuple[Codec, Codec]] = {
    "fp8_per_token_head": (Fp8PerToken(), Fp8PerToken()),
    "int8_per_token_head": (Int8(), Int8()),
    "int4_per_token_head": (Int4(), Int4()),
    "turboquant_k8v4": (Fp8(), TurboQuantValues(4)),
    "turboquant_4bit_nc": (TurboQuantKeys(4), TurboQuantValues(4)),
    "turboquant_k3v4_nc": (TurboQuantKeys(3), TurboQuantValues(4)),
    "turboquant_3bit_nc": (TurboQuantKeys(3), TurboQuantValues(3)),
    "fp8_ds_mla": (MlaFp8(), MlaFp8()),
}
_BOUNDARY = 2  # layers at each end that TurboQuant leaves exact
_NVFP4_WIDTHS = (64, 128, 256, 512)  # FlashInfer's, the only backend for it
_CHECKED = "Checked only against a description, the source of vLLM 0.35; the engine was not run. "


@dataclass(frozen=True, kw_only=True)
class VllmPolicy(Policy):
    """What `--kv-cache-dtype DTYPE` does to the tokens that decoding reads."""

    type = "vllm"

    name: str = "vllm"
    seal: Literal["page", "token"] = "token"
    dtype: CacheDtype = "fp8"
    skip_layers: Indices = ()  # indices, ranges and `sliding_window`
    skip_boundary: bool | None = None  # for TurboQuant; by default as in vLLM, unless that would skip every layer
    quantize_query: bool | None = None  # by default, wherever FlashAttention 3 or a Blackwell kernel would
    # `for_trace` sets `unrecorded` where a trace does not tell what the checkpoint's are.
    scales: Literal["checkpoint", "unit", "calibrated_layer", "calibrated_head", "unrecorded"] = "checkpoint"
    layer_scales: tuple[LayerScales, ...] = ()  # `for_checkpoint` fills it

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.skip_boundary is None or self._turboquant,
            f"skip_boundary is for TurboQuant; it has no effect on {self.dtype}.",
        )
        require(
            self.quantize_query is None or self.dtype in _FP8_QUERIES,
            f"quantize_query has no effect on {self.dtype}: vLLM quantizes queries only for {', '.join(_FP8_QUERIES)}.",
        )
        require(
            (self.scales == "checkpoint" and not self.layer_scales) or self.dtype in _FP8_QUERIES,
            f"Static scales have no effect on {self.dtype}: vLLM takes them only for {', '.join(_FP8_QUERIES)}.",
        )
        require(not self.layer_scales or self.scales == "checkpoint", "layer_scales needs scales=checkpoint.")
        per_head = self.scales == "calibrated_head" or any(len(s.k) > 1 or len(s.v) > 1 for s in self.layer_scales)
        require(not (per_head and "nvfp4" in self.dtype), "vLLM takes scales per head only for fp8. Use dtype=fp8.")

    @property
    def reads_checkpoint(self) -> bool:
        return self.scales == "checkpoint" and not self.layer_scales and self.dtype in (*_FP8_QUERIES, "fp8_e5m2")

    def for_checkpoint(self, source: str) -> Policy:
        if not self.reads_checkpoint:
            return self
        return self._with_scales(read_kv_scales(source) if source else (), source)  # a tiny model has no files

    def for_trace(self, source: Mapping[str, Any], path: str) -> Policy:
        """As `for_checkpoint`, from the `source` in the manifest of the trace at `path`."""
        if not self.reads_checkpoint:
            return self
        if "kv_scales" not in source:
            return replace(self, scales="unrecorded") if self.dtype in _FP8_QUERIES else self
        with explained(f"{path} is damaged: ", " Capture it again with runner=capture."):
            found = convert(source["kv_scales"], tuple[LayerScales, ...], "kv_scales")
        return self._with_scales(found, path)

    def _with_scales(self, found: tuple[LayerScales, ...], source: str) -> Policy:
        require(
            not (found and self.dtype == "fp8_e5m2"),
            f"vLLM refuses fp8_e5m2 for {source}, whose cache scales are for e4m3. Use policy.dtype=fp8.",
        )
        return replace(self, layer_scales=found)

    def rules_for(self, layout: Layout) -> tuple[Rule, ...]:
        skipped = self._skipped(layout)
        require(
            any(layer.index not in skipped for layer in layout.cached),
            f"vLLM would quantize no layer of this model, since it skips {sorted(skipped)}. Shorten policy.skip_layers"
            + (", or set policy.skip_boundary=false." if self._boundary(layout) else "."),
        )
        return tuple(
            Rule(Exact() if layer.index in skipped else self._codec(kind, layer), kind, (layer.index,))
            for layer in layout.cached
            for kind in KINDS
        )

    def engine(self, layout: Layout) -> Engine | None:
        own_scales = self.scales in ("checkpoint", "unrecorded")
        if not self.stores_at_once or not own_scales or self._boundary(layout) != self._ends(layout):
            return None
        flags = f"--kv-cache-dtype {self.dtype}"
        if self.skip_layers:
            names = [str(index) for index in sorted(self._listed(layout))]
            flags += " --kv-cache-dtype-skip-layers " + " ".join(names + ["sliding_window"] * self._skips_sliding)
        needs = ""
        if self.dtype in _FP8_QUERIES:
            backend = "keeps queries in 16 bits" if self.quantize_query is False else "rounds queries to FP8"
            needs = f"It holds for an attention backend that {backend}. "
        elif self.dtype == "fp8_ds_mla":
            needs = "It holds for the sparse MLA backends, which are those that have this format. "
        return Engine("vLLM", flags, f"{_CHECKED}{needs}Kernel arithmetic is not modelled.")

    def remarks(self, layout: Layout) -> tuple[str, ...]:
        remarks = []
        if boundary := self._boundary(layout):
            remarks.append(f"As in vLLM, TurboQuant leaves layers {sorted(boundary)} exact.")
        elif self.skip_boundary is None and self._ends(layout):
            remarks.append(f"vLLM's TurboQuant would skip all {layout.depth} layers of this model. Here it skips none.")
        if self.dtype in _FP8_QUERIES and self.scales == "checkpoint":
            bare = {layer.index for layer in layout.cached} - {scales.layer for scales in self.layer_scales}
            if not self.layer_scales:
                remarks.append("No checkpoint gave a k_scale or v_scale, so they are 1, as in vLLM.")
            else:
                but = f", and 1 in layers {sorted(bare)}, which have none" if bare else ""
                remarks.append(f"The scales are the checkpoint's own{but}.")
        if self.scales == "unrecorded":
            remarks.append(
                "This trace does not record its checkpoint's k_scale and v_scale, so they are 1 here. If it has its "
                "own, these are not vLLM's figures: capture the trace again with runner=capture, or use model=."
            )
        if self.scales.startswith("calibrated"):
            remarks.append(
                "vLLM runs calibrated scales only from a checkpoint that holds them. The query's scale is 1."
            )
        if self.engine(layout) is None:
            remarks.append(f"These settings depart from what vLLM runs. {_CHECKED}Kernel arithmetic is not modelled.")
        return tuple(remarks)

    @property
    def _turboquant(self) -> bool:
        return self.dtype.startswith("turboquant")

    @property
    def _skips_sliding(self) -> bool:
        return "sliding_window" in self.skip_layers

    def _listed(self, layout: Layout) -> set[int]:
        indices = tuple(item for item in self.skip_layers if item != "sliding_window")
        return select(indices, layout.depth, "policy.skip_layers")

    def _ends(self, layout: Layout) -> set[int]:
        """The layers that vLLM leaves exact unasked."""
        hybrid = len(layout.layers) < layout.depth
        count = min(_BOUNDARY, layout.depth // 2) if self._turboquant and not hybrid else 0
        return {*range(count), *range(layout.depth - count, layout.depth)}

    def _boundary(self, layout: Layout) -> set[int]:
        ends = self._ends(layout)
        skips = len(ends) < layout.depth if self.skip_boundary is None else self.skip_boundary
        return ends if skips else set()

    def _skipped(self, layout: Layout) -> set[int]:
        listed = self._listed(layout)
        idle = sorted(listed - {layer.index for layer in layout.cached})
        require(not idle, f"policy.skip_layers: layers {idle} hold no cache of their own. Remove them.")
        sliding = {x.index for x in layout.cached if x.window is not None and not x.chunked and self._skips_sliding}
        require(sliding or not self._skips_sliding, "policy.skip_layers: this model has no sliding_window layer.")
        return listed | sliding | self._boundary(layout)

    def _codec(self, kind: Kind, layer: Layer) -> Codec:
        self._require_support(layer)
        if self.dtype in _SELF_SCALED:
            return _SELF_SCALED[self.dtype][KINDS.index(kind)]
        own = next((own for own in self.layer_scales if own.layer == layer.index), LayerScales(0, (1.0,), (1.0,)))
        scale = self.scales if self.scales == "calibrated_layer" or self.scales == "calibrated_head" else None
        fixed = scale or _per_kv_head(own.k if kind == "K" else own.v, layer, f"{kind.lower()}_scale")
        codec: Codec = Fp8(fixed, "e5m2" if self.dtype == "fp8_e5m2" else "e4m3")
        if "nvfp4" in self.dtype:
            codec = Nvfp4(fixed, four_over_six=self.dtype == "nvfp4_4over6")
        if kind == "V" or self.dtype not in _FP8_QUERIES or self.quantize_query is False:
            return codec
        group = max(len(own.q) // layer.kv_heads, 1)  # the queries of one KV head take the largest of their scales
        shared = tuple(max(own.q[start : start + group]) for start in range(0, len(own.q), group))
        return QuantizedQuery(codec, Fp8(_per_kv_head(shared, layer, "q_scale")))

    def _require_support(self, layer: Layer) -> None:
        widths = layer.k_channels, layer.v_channels
        if self.dtype == "fp8_ds_mla":
            require(
                layer.latent and widths == (LATENT, ROPE),
                f"fp8_ds_mla is for latent attention with a {LATENT}-wide latent and a {ROPE}-wide RoPE key. "
                "Use policy.dtype=fp8 for other models.",
            )
            return
        require(not layer.latent, f"For latent attention kvlab models vLLM's fp8_ds_mla, not {self.dtype}. Use that.")
        require(
            "nvfp4" not in self.dtype or set(widths) <= set(_NVFP4_WIDTHS),
            f"vLLM runs {self.dtype} only at a head_dim in {_NVFP4_WIDTHS}, not {widths}. Use policy.dtype=fp8.",
        )
        require(
            "per_token_head" not in self.dtype or min(widths) >= 32,
            f"vLLM runs {self.dtype} only at a head_dim of 32 or more, not {widths}. Use policy.dtype=fp8.",
        )
        if self._turboquant:
            require(
                widths[0] == widths[1] and (self.dtype == "turboquant_k8v4" or widths[0].bit_count() == 1),
                f"vLLM's {self.dtype} cannot hold keys and values of {widths} channels. They must be equally wide "
                "and, except for turboquant_k8v4, a power of two.",
            )


def _per_kv_head(scales: tuple[float, ...], layer: Layer, name: str) -> float | tuple[float, ...]:
    require(
        len(scales) in (1, layer.kv_heads),
        f"Layer {layer.index} has {layer.kv_heads} KV heads but {len(scales)} values of {name}. Give one, or one each.",
    )
    return scales[0] if len(scales) == 1 else scales


def candidates(layout: Layout) -> list[Policy]:
    """Each cache type that vLLM can run for `layout`. Pass them through `for_checkpoint` for a model's own scales."""
    # fp8_e4m3 is another name for fp8.
    policies = [VllmPolicy(name=f"vllm {dtype}", dtype=dtype) for dtype in get_args(CacheDtype) if dtype != "fp8_e4m3"]
    return [policy for policy in policies if accepted(policy.rules_for, layout) and policy.engine(layout)]
