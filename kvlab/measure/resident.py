"""The reference's tensors without the disk: measured in the pass that makes them, and kept for the next job."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor
from torch.nn.functional import linear

from kvlab.attention.scoring import Scoring
from kvlab.layout import Layer
from kvlab.measure.context import Context, corpus_hash
from kvlab.measure.progress import progress
from kvlab.measure.reference import Replay, measures_bf16, reference_trace, trace_bytes, watch
from kvlab.models.loading.placement import free_memory
from kvlab.traces.trace import Content, Trace, Visitor, up_matrix

_SHARE = 1 / 3  # of the device's free memory that may be kept

_Layers = list[tuple[Layer, Tensor | None, Tensor, Tensor, Scoring]]


@dataclass
class _Kept:
    """The first windows of one text, by number, as far as `room`, in bytes, allowed."""

    room: float
    layers: dict[tuple[int, Content], _Layers] = field(default_factory=dict)
    hidden: dict[int, Tensor] = field(default_factory=dict)
    ups: dict[int, Tensor] = field(default_factory=dict)  # by layer

    def as_in_a_trace(self, layer: Layer, k: Tensor, scoring: Scoring) -> Scoring:
        """MLA's projection as a plain product. The model's own module may use another kernel, or be offloaded."""
        if scoring.up is None:
            return scoring
        if layer.index not in self.ups:
            self.ups[layer.index] = up_matrix(scoring.up, k)
        return replace(scoring, up=partial(linear, weight=self.ups[layer.index]))

    def reserve(self, size: int) -> bool:
        fits = size <= self.room
        self.room -= size * fits
        return fits


def on_device(context: Context) -> bool:
    """Whether the reference's layers stay off the disk. On CUDA a pass is faster than reading its tensors back."""
    settings = context.settings
    fast = context.device.type == "cuda" and settings.backend.device_map is None
    return not settings.trace and {"auto": fast, "disk": False, "device": True}[settings.cache.tensors]


def measure_on_device(
    context: Context, measure: Callable[[int, Tensor, Replay], None], *, queries: bool, capture: bool
) -> Iterator[None]:
    """Call `measure` with each window's number, scored positions and layers, one for each step of the result.

    With `capture`, the same passes write the trace of the hidden states, unless it is cached. Those come at once.
    """
    corpus, kept, done = context.corpus, _kept(context), set[int]()
    content: Content = "qkv" if queries else "kv"

    def run(number: int, also: Visitor = lambda *_: None) -> Tensor:
        window, outputs = corpus.windows[number], list[Tensor]()
        layers: _Layers = []
        size = trace_bytes(context, replace(corpus, windows=(window,)), content)
        keep = (number, content) not in kept.layers and size <= kept.room

        def show(visit: Visitor, layer: Layer, q: Tensor | None, k: Tensor, v: Tensor, scoring: Scoring) -> None:
            also(layer, q, k, v, scoring)
            scoring = kept.as_in_a_trace(layer, k, scoring)
            visit(layer, q, k, v, scoring)
            if keep:
                layers.append((layer, q if queries else None, k, v, scoring))

        measure(
            number, window.scored, lambda visit: outputs.append(watch(context.model, window.ids, partial(show, visit)))
        )
        if keep and kept.reserve(size):
            kept.layers[number, content] = layers
        done.add(number)
        return outputs.pop()

    def rest() -> Iterator[None]:
        for number in progress([number for number in range(len(corpus.windows)) if number not in done], "pages"):
            if layers := kept.layers.get((number, content)) or kept.layers.get((number, "qkv")):
                measure(number, corpus.windows[number].scored, partial(_replay, layers))
            else:
                run(number)
            yield

    if capture and not kept.hidden:  # which came from that trace
        with reference_trace(context, corpus, "hidden", run):
            pass
    return rest()


def reference_hidden(context: Context, trace: Trace) -> Callable[[int], Tensor]:
    """Gives each window's final hidden states from `trace`, that of the job's text, or from the device."""
    if not on_device(context):
        return trace.hidden
    kept = _kept(context)

    def hidden(number: int) -> Tensor:
        if number in kept.hidden:
            return kept.hidden[number]
        states = trace.hidden(number).to(context.device, copy=True)
        if kept.reserve(states.nbytes):
            kept.hidden[number] = states
        return states

    return hidden


def _replay(layers: _Layers, visit: Visitor) -> None:
    for each in layers:
        visit(*each)


def _kept(context: Context) -> _Kept:
    settings, device = context.settings, context.device

    def make() -> _Kept:
        weights = sum(weight.nbytes for weight in context.model.hf.parameters())
        free = free_memory(device.index if device.type == "cuda" else device.type)
        free -= weights // 2 * measures_bf16(settings)  # the yardstick's copy
        return _Kept(min(_SHARE * free, settings.cache.limit_gb * 1e9))

    key = corpus_hash(context.corpus), settings.backend.attention, settings.cache.limit_gb
    return context.with_model.latest("reference", key, make)
