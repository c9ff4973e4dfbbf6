"""The unquantized model's side of a measurement: captured once, then read from the trace cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from torch import Tensor

from kvlab.attention.readers import read_exact
from kvlab.attention.scoring import Scoring
from kvlab.data.windows import Corpus
from kvlab.errors import JobError
from kvlab.files.disk import remembered
from kvlab.layout import Layer
from kvlab.measure.context import Context, corpus_hash, source_hash, versions
from kvlab.measure.drift import drift_tables
from kvlab.measure.progress import progress
from kvlab.measure.settings import Settings
from kvlab.models.model import Model
from kvlab.traces.trace import Content, Trace, TraceWriter, Visitor

Replay = Callable[[Visitor], object]
"""Shows a visitor each layer of one window."""
Pass = Callable[[int, Visitor], Tensor]
"""Does as `watch` does, for the window of that number."""


def watch(model: Model, ids: Tensor, visit: Visitor, first: int = 0) -> Tensor:
    """Run one window, `[tokens]`, unquantized, showing `visit` each layer. Returns `Model.hidden`'s states."""

    def reader(layer: Layer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        # Laid out as when read from a trace, so that sums run in the same order and give the same bits.
        visit(layer, q.contiguous(), k.contiguous(), v.contiguous(), scoring)
        return read_exact(layer, q, k, v, scoring)

    hidden = model.hidden(ids[None], reader, first)[0]
    if not hidden.isfinite().all():
        raise JobError(f"The unquantized model overflows in {hidden.dtype}. Use backend.dtype=bfloat16 or float32.")
    return hidden


def write_trace(context: Context, corpus: Corpus, folder: Path, content: Content, run: Pass | None = None) -> None:
    writer = TraceWriter(folder, context.model.layout, content)
    for number, window in enumerate(progress(corpus.windows, "capturing")):
        hidden = run(number, writer.add_layer) if run else watch(context.model, window.ids, writer.add_layer)
        writer.end_window(window.ids, window.scored, hidden)
    model = context.settings.model
    writer.finish(
        {"model": model.label, **trace_origin(context, corpus), **model.recorded_scales(), "versions": versions()}
    )


def trace_origin(context: Context, corpus: Corpus) -> dict[str, str]:
    """What a trace is a capture of."""
    hashes = {"model_hash": context.model_hash, "text_hash": corpus.text_hash, "tokens_hash": corpus_hash(corpus)}
    return hashes | {"dtype": context.settings.backend.dtype}


def trace_bytes(context: Context, corpus: Corpus, content: Content) -> int:
    """An estimate from the model's config."""
    text, layout = context.config.get_text_config(decoder=True), context.planned_layout
    width = text.hidden_size
    if content != "hidden":
        width += sum(layer.kv_heads * (layer.k_channels + layer.v_channels) for layer in layout.cached)
    if content == "qkv":
        width += text.num_attention_heads * sum(getattr(text, "qk_head_dim", x.k_channels) for x in layout.layers)
    return int(
        width * context.settings.backend.torch_dtype.itemsize * sum(len(window.ids) for window in corpus.windows)
    )


@contextmanager
def reference_trace(context: Context, corpus: Corpus, content: Content, run: Pass | None = None) -> Iterator[Trace]:
    """The cached trace, which `run` captures if need be. If `content` is too big, it holds only the hidden states."""
    with context.settings.cache.lease(
        context.run_key(corpus_hash(corpus)),
        content,
        lambda each: trace_bytes(context, corpus, each),
        partial(write_trace, context, corpus, run=run),
    ) as trace:
        yield trace


def replays(context: Context, queries: bool) -> Iterator[tuple[Tensor, Replay]]:
    """Each window's scored positions and its layers: from a trace, or from the model where none can be kept."""
    if context.settings.trace:
        given = context.given_trace
        for number in progress(range(given.windows), "pages"):
            yield given.scored(number), partial(given.replay, number, device=context.device, queries=queries)
        return
    with reference_trace(context, context.corpus, "qkv" if queries else "kv") as trace:
        for number, window in enumerate(progress(context.corpus.windows, "pages")):
            replay = partial(trace.replay, number, device=context.device, queries=queries)
            too_big = trace.manifest.content == "hidden"
            yield window.scored, partial(watch, context.model, window.ids) if too_big else replay


def measures_bf16(settings: Settings) -> bool:
    return settings.yardstick and settings.backend.dtype == "float32" and not settings.backend.device_map


def bf16_kl(context: Context, trace: Trace) -> float | None:
    """The KL, on the first window, of merely running the model in bfloat16. None unless it now runs in float32."""
    if not measures_bf16(context.settings):
        return None
    model, window = context.model, context.corpus.windows[0]

    def measure() -> float:
        with model.in_bfloat16():
            states = model.hidden(window.ids[None], read_exact, int(window.scored[0])).float()
        (drift,) = drift_tables([window], [states], trace.hidden, lambda x: model.logits(x).bfloat16(), model.logits)
        return float(drift["kl"].mean())

    key = context.run_key("bfloat16", window.ids.tolist(), window.scored.tolist(), source_hash())
    return float(remembered("yardsticks", key, measure))
