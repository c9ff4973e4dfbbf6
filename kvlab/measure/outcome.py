"""What a measurement gives, and the summary's columns that say what was measured and at what size."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from kvlab.cache.accounting import Ledger, exact_bytes_at
from kvlab.codecs.specs import codec_text
from kvlab.files.disk import hash_json
from kvlab.layout import KINDS
from kvlab.measure.context import Context, corpus_hash
from kvlab.policies.plan import Plan
from kvlab.traces.trace import Trace

log = logging.getLogger(__name__)
_CONTEXTS = {"8k": 2**13, "32k": 2**15, "128k": 2**17}


@dataclass(frozen=True)
class Outcome:
    """One row of the summary, with its tables."""

    summary: Mapping[str, Any]
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    exports: Mapping[str, Path] = field(default_factory=dict)  # files to keep with the job, and to copy to `out`
    text: str = ""  # printed at the end of the run
    shortfall: str = ""  # how the job missed its budget. Its files are kept, and the command exits with 3.


def schedule_text(plan: Plan) -> str:
    evicts = f" evict={plan.evict.text}" if plan.evict else ""
    if not any(plan.stages()):
        return f"nothing stored{evicts}"
    policy = plan.policy
    k, v = (",".join(map(str, policy.ages(kind))) for kind in KINDS)
    pages = f"page_size={policy.page_size}" if policy.seal == "page" else "seal=token"
    delay = f" delay={policy.delay}" * bool(policy.delay)
    return f"sink={policy.sink} recent={k if k == v else f'K:{k} V:{v}'} {pages}{delay}{evicts}"


def policy_columns(plan: Plan) -> dict[str, Any]:
    engine = plan.policy.engine(plan.layout)
    return {
        "policy": plan.policy.name,
        "schedule": schedule_text(plan),
        "table_bytes": plan.table_bytes,
        "declared": plan.has("declared"),
        "runs_on": engine.name if engine else "",
        "engine_flags": engine.flags if engine else "",
        "engine_checked": engine.checked if engine else "",
        "remarks": list(plan.remarks),
    }


def ledger_columns(ledger: Ledger, reader: str, longer: str) -> dict[str, Any]:
    """The policy and its sizes. `reader` names what reads the cache, and `longer` the text to try if none did."""
    plan, columns = ledger.plan, policy_columns(ledger.plan)
    unread = "; ".join(f"{kind} as {codec_text(each.codec)} from age {each.recent}" for kind, each in ledger.unread)
    if unread:
        columns["remarks"].append(
            f"No {reader} read a stored token of {unread}, so this shows nothing of that codec. "
            f"Use {longer}, or lower policy.recent or policy.page_size."
        )
    large = [index for index, value in ledger.largest.items() if value > torch.finfo(torch.float16).max]
    if large:
        log.warning("Values past 65504, where float16 saturates, were stored in layer %s.", ", ".join(map(str, large)))
    return columns | {
        "unread": unread,
        "bits_per_value": ledger.bits_per_value,
        "stored_bits_per_value": ledger.stored_bits_per_value,
        **{f"bytes_{name}": ledger.bytes_at(length) for name, length in _CONTEXTS.items()},
        **{f"exact_bytes_{name}": exact_bytes_at(plan, length) for name, length in _CONTEXTS.items()},
    }


def protocol_columns(context: Context) -> dict[str, Any]:
    """Only jobs with the same `protocol` are ranked together."""
    settings = context.settings
    if settings.trace:
        trace = context.given_trace
        return {
            "model": str(trace.manifest.source.get("model")) if isinstance(trace, Trace) else settings.trace.name,
            "protocol": context.trace_hash[:12],
            "protocol_text": f"trace {settings.trace.name}, {trace.windows} window(s)",
        }
    corpus = context.corpus
    text = settings.data.path.name if settings.data.path else settings.data.name
    scored = sum(len(window.scored) for window in corpus.windows)
    shape = "conversation(s)" if corpus.independent else f"x {settings.data.window} tokens"
    prefill = ", exact prefill" if settings.prefill == "exact" else ""
    return {
        "model": settings.model.label,
        "protocol": hash_json([context.model_hash, corpus_hash(corpus), settings.backend.dtype, settings.prefill])[:12],
        "protocol_text": f"{settings.model.label} in {settings.backend.dtype} on {text}, "
        f"{len(corpus.windows)} {shape}, {scored} scored{prefill}",
    }
