"""runner=prefix: fit a codec for stored prefixes to a budget, and measure it beside other ways to store them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from kvlab.data.windows import check_split, split_windows
from kvlab.errors import InputError, require
from kvlab.files.disk import hash_json
from kvlab.hf.decoding import check_chunked_prefill
from kvlab.jobs.context import Context
from kvlab.jobs.job import Runner
from kvlab.jobs.outcome import Outcome, protocol_columns
from kvlab.layout import Layer
from kvlab.metrics.drift import token_table
from kvlab.metrics.logits import summarize_tokens
from kvlab.metrics.verdict import judge, limit_of, points
from kvlab.options import Positive, Whole
from kvlab.policies.plan import make_plan
from kvlab.policies.policy import Policy
from kvlab.policies.registry import exact_plan, policy_spec
from kvlab.prefix.budget import find_step, fit_to_budget
from kvlab.prefix.fit import CalibrationPrefix, fewest_tokens
from kvlab.prefix.layers import held
from kvlab.prefix.meter import PrefixMeter, SplitWindow, Storage
from kvlab.prefix.responder import PrefixResponder
from kvlab.prefix.rivals import Components, as_file, lossless
from kvlab.reference.hashes import corpus_hash
from kvlab.remarks import Remark
from kvlab.results.report import cells
from kvlab.search.budget import Target
from kvlab.tasks.local import LocalResponder
from kvlab.tasks.recall import MOST_SAMPLES, Recall

_SHORTEST_WINDOW = 32
_SPREAD = 8  # neighbouring windows share a topic, and so a size, which other text would not have
_TIMES = ["pack_seconds", "unpack_seconds", "prefill_seconds"]


@dataclass(frozen=True)
class PrefixRunner(Runner):
    name = "prefix"
    uses = ("model", "data", "calibration", "cache")
    writes = ("prefixes.parquet", "tasks.parquet", "prefix.safetensors")
    irreplaceable = "prefix.safetensors"

    bits: Annotated[Positive, Field(le=16)] | None = None
    kl: Positive | None = None
    task_drop: Annotated[Positive, Field(lt=1)] | None = None
    task_samples: Annotated[Whole, Field(le=MOST_SAMPLES)] = 8
    rivals: bool = True
    presets: tuple[Policy, ...] = ()  # engines' cache types, which the config builds from their overrides

    def __post_init__(self) -> None:
        budgets = [self.bits, self.kl, self.task_drop]
        require(budgets.count(None) == 2, "give one budget: prefix.bits=0.3, prefix.kl=0.01 or prefix.task_drop=0.02.")
        require(self.task_samples or not self.task_drop, "task_drop needs lookups. Raise task_samples.")

    def idle_keys(self, context: Context) -> dict[str, str]:
        idle = dict.fromkeys(("backend.batch_size", "data.score_from"), f"with runner={self.name}")
        if not self.rivals:
            idle["prefix.presets"] = "with prefix.rivals=false"
        if not self.task_drop:  # only the check of the unquantized model's lookups uses the trace cache
            idle["cache"] = "without prefix.task_drop"
        return super().idle_keys(context) | idle

    def prepare(self, context: Context) -> Mapping[str, Any]:
        context = _for_fit(context)
        hashes, corpus = context.input_hashes(), context.spread_calibration(_SPREAD)
        check_split(corpus, "A prefix codec")
        require(
            min(len(window.ids) for window in (*corpus.windows, *context.corpus.windows)) >= _SHORTEST_WINDOW,
            f"A prefix codec needs windows and conversations of {_SHORTEST_WINDOW} tokens or more.",
        )
        prefixes = [SplitWindow.of_text(window).tokens for window in split_windows(corpus)[0]]
        for layer, needed in _fewest_tokens(context):
            tokens = sum(held(layer, prefix) for prefix in prefixes)
            slides = tokens < sum(prefixes)
            require(
                tokens >= needed,
                f"The calibration text gives {tokens:,} tokens to fit{' sliding layers' * slides} on, and this model's "
                f"tables need {needed:,}. Raise calibration.windows{' or data.window' * (not slides)}, or give "
                "calibration.path a longer text.",
            )
        if self.task_samples:
            replace(self._recall(context).to_settle(self.task_drop), samples=1).cases("scored")
        presets = hash_json([policy_spec(policy) for policy in self.presets])
        return hashes | {"calibration_text": corpus_hash(corpus), "presets": presets}

    def run(self, context: Context) -> Sequence[Outcome]:
        context = _for_fit(context)
        reference, calibration, recall = context.reference, context.settings.calibration, self._recall(context)
        target = Target(self.bits, self.kl, self.task_drop)
        budget, limit = target.budget
        reference.model.check_head()
        check_chunked_prefill(reference.model)
        if self.task_drop:
            recall.check_model(LocalResponder(reference, exact_plan(reference.layout), context.settings.prefill))

        meter = PrefixMeter(reference)
        parts = split_windows(corpus := context.spread_calibration(_SPREAD))
        fitting, checking = (list(map(SplitWindow.of_text, part)) for part in parts)
        samples = meter.calibration(fitting, calibration.seed, bool(calibration.mix), corpus.records)
        tables = fit_to_budget(meter, samples, checking, recall, budget, limit)
        tables.save(path := context.scratch / self.irreplaceable)
        codec = meter.storage(tables)
        row, measured = self._measure(context, meter, codec, recall.to_settle(self.task_drop))
        miss = target.miss(row, row["bits_per_value"], fixed_rate=False)
        row |= {"budget_met": not miss, "predicted_bits": meter.bits(codec, checking)}

        rivals = []
        if self.rivals:
            storages, left_out = self._rivals(context, meter, samples, checking, row["bits_per_value"])
            row["remarks"] += left_out
            for method, storage in storages:
                summary, rival_tables = self._measure(context, meter, storage, recall)
                identity = {"label": f"{method} (beside {budget}={limit:g})", "method": method, "role": "rival"}
                rivals.append(Outcome(summary | identity, rival_tables))
        costs = cells.table([row], ["bits_per_value", "table_bytes", *_TIMES])
        text = (
            f"{costs}\nUse the codec with kvlab.PrefixCodec.load on {path.name}, in the result folder.\n{_verdict(row)}"
        )
        missed = (
            f"The codec misses prefix.{budget}={limit:g}: on the scored text {miss}. "
            "Calibrate on more text, or on text more like it."
        )
        return [Outcome(row, measured, {path.name: path}, text, missed if miss else target.lost_recall(row)), *rivals]

    def _recall(self, context: Context) -> Recall:
        window, seed = context.settings.data.window, context.settings.calibration.seed
        return Recall.usual(context.tokenizer, context.config, window, self.task_samples, seed)

    def _rivals(
        self,
        context: Context,
        meter: PrefixMeter,
        samples: list[CalibrationPrefix],
        checking: list[SplitWindow],
        bits: float,
    ) -> tuple[list[tuple[str, Storage]], list[Remark]]:
        """The named rivals of a codec of `bits` a value, and a remark on each rival that does not suit the model."""
        storages, left_out = [("lossless", lossless())], []
        for policy in self.presets:
            try:
                plan = make_plan(context.settings.model.complete(policy), context.layout)
                storages.append((policy.name, as_file(plan)))
            except InputError as error:
                left_out.append(Remark("rival_left_out", f"'{policy.name}' is left out: {error}"))
        try:
            components = Components.fit(context.layout.cached, samples, bits)
        except InputError as error:
            left_out.append(Remark("rival_left_out", f"One transform across all layers is left out: {error}"))
        else:
            step = find_step(lambda step: meter.bits(components.storage(step), checking[:2]), bits, 1, -1, 0.05, 8)
            storages.append(("one transform across all layers", components.storage(step)))
        return storages, left_out

    def _measure(
        self, context: Context, meter: PrefixMeter, storage: Storage, recall: Recall
    ) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
        """The summary row and the tables of `storage` on the scored text."""
        corpus = context.corpus
        sizes, drift = meter.measure(storage, [SplitWindow.of_text(window) for window in corpus.windows])
        protocol = protocol_columns(context, scored=f"{len(drift)} scored after stored prefixes")
        # A stored prefix errs as a whole, so intervals resample whole windows.
        summary = protocol | summarize_tokens(drift, True) | {"remarks": list(corpus.remarks)}
        summary |= {
            "bits_per_value": 8 * sizes["bytes"].sum() / sizes["values"].sum(),
            "bits_read_per_value": 16.0,  # a step reads the unpacked cache
            "table_bytes": storage.table_bytes,
        }
        summary |= {name: sizes[name].median() for name in _TIMES if name in sizes}
        summary["protocol"] = hash_json([self.name, protocol["protocol"]])[:12]
        tables = {"tokens": token_table(drift, context.tokenizer), "prefixes": sizes}
        if self.task_samples:
            answers = recall.score(responder := PrefixResponder(meter, storage, keep=recall.limit is None))
            tables["tasks"], scores = answers.table, answers.summary
            summary |= scores | {"remarks": summary["remarks"] + scores["remarks"]}
            summary |= {"task_bits": responder.bits_per_value, "task_limit": self.task_drop}
        return summary, tables


def _for_fit(context: Context) -> Context:
    """The context with the mix, and with as many calibration windows as the tables need unless the user chose."""
    context = context.with_mix(window=context.settings.data.window)
    options = context.settings.calibration
    if context.settings.was_given("calibration.windows"):
        return context
    # Of four windows, three are fitted on, and the mix adds three. A prefix is three quarters of its window or more.
    in_four, prefix = 6 if options.mix else 3, max(3 * (options.window or 0) // 4, _SHORTEST_WINDOW // 2)
    prefixes = max(needed / held(layer, prefix) for layer, needed in _fewest_tokens(context))
    windows = max(options.windows, 4 * math.ceil(prefixes / in_four))
    return context.changed(calibration=replace(options, windows=windows))


def _fewest_tokens(context: Context) -> list[tuple[Layer, int]]:
    """Each layer with the tokens that its tables need. A sliding layer gets only the last tokens of a prefix."""
    hidden = context.config.get_text_config(decoder=True).hidden_size
    return [(layer, fewest_tokens(layer, hidden)) for layer in context.planned_layout.cached]


def _verdict(row: Mapping[str, Any]) -> str:
    verdict = judge(row)
    return (
        f"The verdict on lookups, at a limit of {points(limit_of(row))}, is '{verdict.name}': {verdict.reason}.\n"
        "Judge it on your own questions with runner=tasks tasks.path=FILE tasks.samples=auto policy=prefix "
        "policy.path=CODEC."
    )
