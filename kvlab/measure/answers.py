"""What the runners that make their own prompts, retrieval and generate, have in common."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from kvlab.data.windows import Corpus
from kvlab.files.disk import hash_json
from kvlab.measure.context import Context, corpus_hash
from kvlab.measure.drift import measure_drift
from kvlab.measure.logits import summarize_tokens
from kvlab.measure.outcome import ledger_columns
from kvlab.measure.reference import reference_trace
from kvlab.measure.remarks import idle_options
from kvlab.policies.plan import Plan

USES = ("model", "data", "mode", "policy", "prefill", "calibration", "cache")


def check_task(context: Context, name: str, prompts: Corpus, *, reads_data: bool) -> dict[str, Any]:
    """For `prepare`: refuse what would have no effect, and give the hashes that the result depends on."""
    settings, hashes = context.settings, context.check_policy()
    settings.refuse("backend.batch_size", f"with runner={name}, which takes one prompt at a time")
    if not reads_data and "calibration_text" not in hashes:
        settings.refuse("data", f"here: the prompts come from {name}.*, and the policy fits no tables")
    return {"prompts": corpus_hash(prompts), "model": context.model_hash, **hashes}


def force_answers(
    context: Context, plan: Plan, corpus: Corpus, prompt_lengths: Sequence[int], task: str, what: str
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The `drift_table` and summary of feeding each window, a prompt and its answers, in one pass.

    `task` names the protocol, and `what` describes it.
    """
    settings, exact = context.settings, context.settings.prefill == "exact"
    context.model.check_head()
    with reference_trace(context, corpus, "hidden") as trace:
        tokens, ledger = measure_drift(context.model, plan, corpus, trace.hidden, 1, prompt_lengths if exact else None)
    # The perplexity of text that is copied, or that the model wrote itself, would only be mistaken for evaluate's.
    summary = {key: value for key, value in summarize_tokens(tokens, True).items() if not key.startswith("ppl")}
    protocol = [task, context.model_hash, corpus_hash(corpus), settings.backend.dtype, settings.prefill]
    summary["protocol"] = hash_json(protocol)[:12]
    summary["protocol_text"] = f"{settings.model.label} in {settings.backend.dtype}, {what}{', exact prefill' * exact}"
    columns = ledger_columns(ledger, "answer", "longer prompts")
    columns["remarks"] += idle_options(settings, plan)
    return tokens, columns | summary
