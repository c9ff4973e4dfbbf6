"""runner=evaluate: what a policy costs in page error, attention drift and next-token drift, and what it holds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvlab.data.overlap import repeated_share
from kvlab.data.windows import Corpus
from kvlab.errors import require
from kvlab.files.tensors import open_safetensors
from kvlab.jobs.job import Runner
from kvlab.measure.calibration import ready_plan
from kvlab.measure.context import Context
from kvlab.measure.evaluation import evaluate, possible_measures
from kvlab.measure.outcome import Outcome
from kvlab.measure.reference import measures_bf16
from kvlab.measure.remarks import idle_options

_NEEDS = {
    "prefill": ("logits",),
    "yardstick": ("logits",),
    "backend.batch_size": ("logits",),
    "sample.queries": ("attention",),
    "sample.pages": ("pages",),
    "sample.seed": ("pages", "attention"),
}
_MOST_REPEATED = 0.05  # of the scored text. So small a share moves a KL less than rounding does


@dataclass(frozen=True)
class Evaluate(Runner):
    name = "evaluate"
    uses = (
        "model",
        "data",
        "mode",
        "policy",
        "trace",
        "measures",
        "prefill",
        "yardstick",
        "calibration",
        "sample",
        "cache",
    )

    def prepare(self, context: Context) -> Mapping[str, Any]:
        settings, hashes = context.settings, context.input_hashes()
        measures = possible_measures(context)
        for key, needs in _NEEDS.items():
            if not set(needs) & set(measures):
                settings.refuse(key, f"unless measures has {' or '.join(needs)}")
        if settings.yardstick and not measures_bf16(settings):
            settings.refuse("yardstick", "unless backend.dtype is float32 and there is no device_map")
        hashes |= context.check_policy(hashes.get("text"))
        if settings.policy.tables and not settings.trace:
            _refuse_calibration_text(settings.policy.tables, context.corpus)
        return hashes

    def run(self, context: Context) -> Sequence[Outcome]:
        plan = ready_plan(context)
        outcome = evaluate(context, plan, possible_measures(context))
        outcome.summary["remarks"].extend(idle_options(context.settings, plan))
        return [outcome]


def _refuse_calibration_text(tables: Path, scored: Corpus) -> None:
    with open_safetensors(tables) as file:
        share = repeated_share(scored, json.loads(file.metadata().get("passages", "[]")))
    require(
        share <= _MOST_REPEATED,
        f"The tables in {tables} were fitted on about {share:.0%} of the text to be scored, which would flatter the "
        "policy. Score other text, or lower data.windows: by default a search calibrates on the end of its text.",
    )
