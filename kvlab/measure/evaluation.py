"""All that is measured of one plan: pages, attention and logits."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from kvlab.cache.accounting import Ledger, exact_bytes_at
from kvlab.errors import require
from kvlab.measure.context import Context
from kvlab.measure.drift import measure_drift, token_table
from kvlab.measure.layerwise import Layerwise
from kvlab.measure.logits import summarize_tokens
from kvlab.measure.outcome import Outcome, ledger_columns, protocol_columns
from kvlab.measure.reference import bf16_kl, reference_trace, replays
from kvlab.measure.remarks import text_remarks
from kvlab.measure.resident import measure_on_device, on_device, reference_hidden
from kvlab.measure.settings import Measure
from kvlab.models.choosing import choose_kept
from kvlab.policies.plan import Plan


def evaluate(
    context: Context,
    plan: Plan,
    measures: Sequence[Measure],
    length: int | None = None,
    drift: tuple[pd.DataFrame, Ledger] | None = None,
) -> Outcome:
    """Measure `plan` on the job's text or trace. With logits, `length` adds `context_bits`: the bits at that length.

    `drift` is what `measure_drift` would give, if that is known.
    """
    settings, pages, attention = context.settings, "pages" in measures, "attention" in measures
    layerwise = Layerwise(plan, settings.sample, pages=pages, attention=attention, sizes="logits" not in measures)
    unmeasured: Iterable[object] = ()
    if pages or attention:
        if not settings.trace:
            context.model.check_rope(plan, (len(window.ids) for window in context.corpus.windows))
        if (queries := layerwise.needs_queries) and not settings.trace and plan.evict:
            contexts = (window.ids[: window.scored[0]] for window in context.corpus.windows)
            layerwise.chosen = choose_kept(context.model.hf, plan, contexts)
        if on_device(context):
            unmeasured = measure_on_device(context, layerwise.measure, queries=queries, capture="logits" in measures)
        else:
            for number, (scored, replay) in enumerate(replays(context, queries)):
                layerwise.measure(number, scored, replay)
    ledger, summary, tables = layerwise.ledger, dict[str, Any](), dict[str, pd.DataFrame]()
    if "logits" in measures:
        corpus, model = context.corpus, context.model
        context.with_model.once("head", model.check_head)
        prompts = [int(window.scored[0]) for window in corpus.windows] if settings.prefill == "exact" else None
        with reference_trace(context, corpus, "hidden") as trace:
            hidden = reference_hidden(context, trace)
            tokens, ledger = drift or measure_drift(
                model, plan, corpus, hidden, settings.backend.batch_size, prompts, meanwhile=unmeasured
            )
            summary |= {**summarize_tokens(tokens, corpus.independent), "bf16_kl": bf16_kl(context, trace)}
        if length is not None:
            summary["context_bits"] = 16 * ledger.bytes_at(length) / exact_bytes_at(plan, length)
        tables["tokens"] = token_table(tokens, context.tokenizer)
    list(unmeasured)  # measures the windows that no pass took along
    columns = ledger_columns(ledger, "scored query", "a longer window")
    columns["remarks"] += [*text_remarks(context), *layerwise.remarks()]
    return Outcome(columns | protocol_columns(context) | layerwise.summary() | summary, layerwise.tables() | tables)


def possible_measures(context: Context) -> tuple[Measure, ...]:
    """The job's measures, less the defaults that its trace cannot give."""
    settings = context.settings
    if settings.trace is None:
        return settings.measures
    require(
        context.given_trace.has_queries or not settings.policy.evict,
        "An eviction rule is given the queries, and this trace has none. Use model= and data= in its place.",
    )
    possible = ("pages", "attention") if context.given_trace.has_queries else ("pages",)
    missing = [measure for measure in settings.measures if measure not in possible]
    require(
        not (missing and settings.was_given("measures")) and len(missing) < len(settings.measures),
        f"This trace cannot give {' or '.join(missing)}: attention needs its queries, and logits need the model. "
        f"Use measures=[{','.join(possible)}], or model= and data= in place of trace=.",
    )
    return tuple(measure for measure in settings.measures if measure in possible)
