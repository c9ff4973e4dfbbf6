"""What a measurement gives, and the summary's columns that say on which model and text it was made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from kvlab.calibration.training import training_epochs
from kvlab.files.disk import hash_json
from kvlab.jobs.context import Context
from kvlab.policies.plan import make_plan
from kvlab.reference.hashes import corpus_hash


@dataclass(frozen=True)
class Outcome:
    """One row of the summary, with its tables."""

    summary: Mapping[str, Any]
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    exports: Mapping[str, Path] = field(default_factory=dict)  # files to keep with the job, and to copy to `out`
    text: str = ""  # printed at the end of the run
    shortfall: str = ""  # how the job missed its budget. Its files are kept, and the command exits with 3.


def calibration_columns(context: Context) -> dict[str, Any]:
    """What the tables of the job's policy were fitted on, a fact to a line. Policies differ in this by default."""
    plan = make_plan(context.policy, context.planned_layout)
    fitting = context.for_tables(plan)
    corpus, path = fitting.calibration_corpus, fitting.settings.calibration.path
    tokens = sum(len(window.ids) for window in corpus.windows[corpus.mixed :])
    facts = [path.name if path else "unscored data", f"{tokens} tokens", *["with the mix"] * bool(corpus.mixed)]
    return {"calibrated_on": "\n".join(facts + ["trained"] * bool(training_epochs(plan)))}


def protocol_columns(context: Context, scored: str = "") -> dict[str, Any]:
    """Only jobs with the same `protocol` are ranked together. `scored` replaces the count of scored tokens."""
    settings = context.settings
    if settings.trace:
        trace = context.given_trace
        return {
            "model": trace.label,
            "protocol": trace.hash[:12],
            "protocol_text": f"trace {settings.trace.name}, {trace.windows} window(s)",
        }
    corpus = context.corpus
    text = settings.data.path.name if settings.data.path else settings.data.name
    count = sum(len(window.scored) for window in corpus.windows)
    shape = "conversation(s)" if corpus.independent else f"x {settings.data.window} tokens"
    scored = scored or f"{count} scored{', exact prefill' if settings.prefill == 'exact' else ''}"
    return {
        "model": settings.model.label,
        "dtype": settings.backend.dtype,
        "data": text,
        "protocol": hash_json([context.model_hash, corpus_hash(corpus), settings.backend.dtype, settings.prefill])[:12],
        "protocol_text": f"{settings.model.label} in {settings.backend.dtype} on {text}, "
        f"{len(corpus.windows)} {shape}, {scored}",
    }
