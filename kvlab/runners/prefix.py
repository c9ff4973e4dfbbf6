"""runner=prefix: fit a codec for stored prefixes to a budget, and measure it beside other ways to store them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from kvlab.errors import InputError, require
from kvlab.files.disk import hash_json
from kvlab.jobs.job import Runner
from kvlab.measure.context import Context, corpus_hash
from kvlab.measure.drift import token_table
from kvlab.measure.logits import summarize_tokens
from kvlab.measure.outcome import Outcome, protocol_columns
from kvlab.measure.prefix_rivals import Components, as_file, lossless
from kvlab.measure.prefixes import Method, Prefixes, Trial
from kvlab.measure.recall import MOST_SAMPLES, Recall
from kvlab.models.replying import check_going_on
from kvlab.options import Positive, Whole
from kvlab.policies.plan import make_plan
from kvlab.policies.policy import Policy
from kvlab.policies.registry import policy_spec
from kvlab.prefix.fit import Sample
from kvlab.results.answers import summarize_answers
from kvlab.search.budget import Target
from kvlab.search.prefix import fit_to_budget
from kvlab.search.steps import find_step
from kvlab.search.study import check_split, split_windows

_SHORTEST_WINDOW = 32
_NEARER = "Calibrate on more text, or on text more like it."
_TIMES = ["pack_seconds", "unpack_seconds", "prefill_seconds"]


@dataclass(frozen=True)
class PrefixRunner(Runner):
    name = "prefix"
    uses = ("model", "data", "calibration")
    ignores = ("backend.batch_size", "data.score_from")
    irreplaceable = "prefix.safetensors"

    bits: Annotated[Positive, Field(le=16)] | None = None
    kl: Positive | None = None
    task_drop: Annotated[Positive, Field(lt=1)] | None = None
    task_samples: Annotated[Whole, Field(le=MOST_SAMPLES)] = 8
    rivals: bool = True
    presets: tuple[Policy, ...] = ()  # engines' types; the command line makes them from their overrides

    def __post_init__(self) -> None:
        budgets = [self.bits, self.kl, self.task_drop]
        require(budgets.count(None) == 2, "give one budget: prefix.bits=0.3, prefix.kl=0.01 or prefix.task_drop=0.02.")
        require(self.task_samples or not self.task_drop, "task_drop needs lookups. Raise task_samples.")

    def prepare(self, context: Context) -> Mapping[str, Any]:
        context = self._calibrating(context)
        hashes, corpus = context.input_hashes(), context.calibration_corpus
        check_split(corpus, "A prefix codec")
        require(
            min(len(window.ids) for window in (*corpus.windows, *context.corpus.windows)) >= _SHORTEST_WINDOW,
            f"A prefix codec needs windows and conversations of {_SHORTEST_WINDOW} tokens or more.",
        )
        if not self.rivals:
            context.settings.refuse("prefix.presets", "with prefix.rivals=false")
        if self.task_samples:
            replace(self._recall(context).to_settle(self.task_drop), samples=1).prompts(context, "scored")
        presets = hash_json([policy_spec(policy) for policy in self.presets])
        return hashes | {"calibration_text": corpus_hash(corpus), "presets": presets}

    def run(self, context: Context) -> Sequence[Outcome]:
        context, target = self._calibrating(context), Target(self.bits, self.kl, self.task_drop)
        (name, limit), recall = target.budget, self._recall(context)
        context.model.check_head()
        check_going_on(context.model)
        if self.task_drop:
            recall.check_model(context)
        corpus, settings = context.calibration_corpus, context.settings
        prefixes = Prefixes(context)
        fitting, checking = ([Trial.of_text(window) for window in part] for part in split_windows(corpus))
        samples = prefixes.samples(fitting, settings.calibration.seed, bool(settings.calibration.mix))
        tables = fit_to_budget(context, samples, checking, recall, name, limit)
        tables.save(path := context.scratch / self.irreplaceable)
        codec = prefixes.method(tables)
        own = self._measure(context, prefixes, codec, tables.nbytes, recall.to_settle(self.task_drop))
        bits, remarks, rivals = own.summary["bits_per_value"], list(own.summary["remarks"]), []
        miss = target.miss(own.summary, bits, fixed_rate=False)
        missed = f"The codec misses prefix.{name}={limit:g}: on the scored text {miss}. {_NEARER}"
        for label, method, size in self._rivals(context, prefixes, samples, checking, bits, remarks):
            rival = self._measure(context, prefixes, method, size, recall)
            rivals.append(replace(rival, summary={**rival.summary, "label": f"{label} (beside {name}={limit:g})"}))
        row = {**own.summary, "budget_met": not miss, "remarks": remarks}
        row["predicted_bits"] = prefixes.bits(codec, checking)
        text = (
            f"Packed prefixes take {bits:.3g} bits a value, {16 / bits:.0f} times fewer than 16. One packs in "
            f"{row['pack_seconds']:.2g} s, unpacks in {row['unpack_seconds']:.2g} s and prefills in "
            f"{row['prefill_seconds']:.2g} s.\nThe codec takes {tables.nbytes / 1e6:.3g} MB, once. "
            "Use it with kvlab.PrefixCodec.load on prefix.safetensors, in the result folder."
        )
        return [Outcome(row, own.tables, {path.name: path}, text, missed if miss else target.lost_recall(row)), *rivals]

    def _calibrating(self, context: Context) -> Context:
        return context.with_mix(window=context.settings.data.window)

    def _recall(self, context: Context) -> Recall:
        return Recall.usual(context, self.task_samples)

    def _rivals(
        self,
        context: Context,
        prefixes: Prefixes,
        samples: list[Sample],
        checking: list[Trial],
        bits: float,
        remarks: list[str],
    ) -> Iterator[tuple[str, Method, int]]:
        """Each one's name, and the bytes of its tables. One that does not suit the model adds to `remarks`."""
        if not self.rivals:
            return
        yield "lossless", lossless(), 0
        for policy in self.presets:
            try:
                yield policy.name, as_file(make_plan(context.settings.model.complete(policy), context.layout)), 0
            except InputError as error:
                remarks.append(f"'{policy.name}' is left out: {error}")
        try:
            components = Components.fit(context.layout.cached, samples, bits)
        except InputError as error:
            remarks.append(f"One transform across all layers is left out: {error}")
        else:
            step = find_step(lambda step: prefixes.bits(components.method(step), checking[:2]), bits, 1, -1, 0.05, 8)
            yield "one transform across all layers", components.method(step), components.nbytes

    def _measure(
        self, context: Context, prefixes: Prefixes, method: Method, table_bytes: int, recall: Recall
    ) -> Outcome:
        corpus, protocol = context.corpus, protocol_columns(context)
        sizes, drift = prefixes.measure(method, [Trial.of_text(window) for window in corpus.windows])
        # A stored prefix errs as a whole, so intervals resample whole windows.
        summary = protocol | summarize_tokens(drift, True) | {"remarks": list(corpus.remarks)}
        summary |= {"bits_per_value": _bits(sizes), "table_bytes": table_bytes}
        summary |= {name: sizes[name].median() for name in _TIMES if name in sizes}
        summary["protocol"] = hash_json([self.name, protocol["protocol"]])[:12]
        summary["protocol_text"] = (
            f"{protocol['protocol_text'].rpartition(', ')[0]}, {len(drift)} scored after stored prefixes"
        )
        tables = {"tokens": token_table(drift, context.tokenizer), "prefixes": sizes}
        if self.task_samples:
            sizes, tables["tasks"] = prefixes.lookups(method, recall.prompts(context, "scored"))
            scores = summarize_answers(tables["tasks"])
            summary |= scores | {"task_bits": _bits(sizes), "remarks": summary["remarks"] + scores["remarks"]}
            summary["task_limit"] = self.task_drop
        return Outcome(summary, tables)


def _bits(sizes: pd.DataFrame) -> float:
    return float(8 * sizes["bytes"].sum() / sizes["values"].sum())
