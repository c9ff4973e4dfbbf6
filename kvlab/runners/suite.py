"""runner=suite: one policy's line on a model's card. It runs other runners, and gives a row for each part."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from kvlab.data.sources import Data
from kvlab.errors import InputError, explained, require
from kvlab.files.yaml import read_yaml
from kvlab.jobs.context import Context
from kvlab.jobs.cost import Work
from kvlab.jobs.job import Runner
from kvlab.jobs.outcome import Outcome, calibration_columns, protocol_columns
from kvlab.metrics.evaluation import evaluate_plan
from kvlab.metrics.intervals import FEWEST_WINDOWS
from kvlab.models.configs import context_length
from kvlab.options import Count, Positive
from kvlab.policies.basic import NoPolicy
from kvlab.policies.plan import make_plan
from kvlab.policies.registry import build_policy
from kvlab.remarks import Remark
from kvlab.results.gate import Gate
from kvlab.runners.evaluate import Evaluate
from kvlab.runners.generate import Generation
from kvlab.runners.search import Search
from kvlab.runners.tasks import Tasks
from kvlab.tasks.needles import KeyValue

log = logging.getLogger(__name__)

_TOKENS_A_LOOKUP, _MOST_LOOKUPS = 64, 32  # the lookups then fill a sixth of a prompt at most
_INSTRUCTION = "Write a long tutorial on this text, in ten sections, each with an explanation and an example."
_SIZED_BY = {"short": "suite.short", "long": "suite.long", "generation": "data.window and suite.new_tokens"}
_FRAMING = 128  # tokens that are left for the instruction and the chat template
# For the cost: what a calibration window takes in a fit and in a search, and a context that a rule scores in a pass of
# its own, all in forward passes.
_FIT_PASSES, _SEARCH_PASSES, _SCORING_PASSES = 4, 10, 3.5


@dataclass(frozen=True, kw_only=True)
class Suite(Runner):
    name = "suite"
    uses = ("model", "data", "mode", "policy", "calibration", "cache")
    writes = ("tasks.parquet", "generations.parquet", "policy.yaml", "policy.safetensors", "card.md", "leaderboard.md")
    memory_remedy = "a lower suite.long"

    short: Count  # tokens in a short prompt of lookups
    short_contexts: Count  # the most that are drawn; the drawing stops once the verdict is settled
    long: Count  # tokens in a long prompt, or the model's context if that is shorter
    long_contexts: Count
    new_tokens: Count
    limit: Annotated[Positive, Field(lt=1)]  # the drop in lookups found that the verdict allows
    search_bits: Annotated[Positive, Field(le=16)] | None = None  # measure what a search for this budget finds

    def __post_init__(self) -> None:
        require(self.short < self.long, f"short is {self.short}, and must be less than long, which is {self.long}.")

    def idle_keys(self, context: Context) -> dict[str, str]:
        if self.search_bits or self._unfit(context):
            return {}
        return super().idle_keys(context)

    def check_gate(self, gate: Gate) -> None:
        gate.refuse(gate.limits, "a job that measures one thing, such as runner=evaluate or runner=tasks")

    def prepare(self, context: Context) -> Mapping[str, Any]:
        require(
            context.settings.data.name not in ("chat", "code"),
            "The suite scores `data` as its prose, and brings its own code. Use data=file or data=builtin.",
        )
        require(
            not self.search_bits or context.settings.policy == NoPolicy(name=context.settings.policy.name),
            "suite.search_bits measures the policy that a search finds. Add policy=none, or remove it.",
        )
        context = _for_logits(context)
        hashes = self._hashes(context.changed(policy=NoPolicy()))  # a fault here is the model's or the text's
        if self.search_bits:
            hashes["search"] = self._search.prepare(context)
        elif cause := self._unfit(context):
            log.warning("%s is left off the card. %s", context.settings.policy.name, cause)
        else:
            hashes = self._hashes(context)
        return hashes | {"model": context.model_hash}

    def work(self, context: Context) -> tuple[Work, Work]:
        data, long = context.settings.data, self._long_length(context)
        prompt, fewest = data.window // 2, min(FEWEST_WINDOWS, self.short_contexts)
        passes = [(data.window, 2 * data.windows), (self.short, fewest), (long, self.long_contexts)]
        passes += [(prompt, 1), (prompt + self.new_tokens, 1)]
        plain = Work(passes, [(self.short, self.short_contexts - fewest)], self._generation(context).new_tokens)
        if self._unfit(context):
            return Work(), plain
        own = plain * _SCORING_PASSES if (rule := context.policy.evict) and rule.needs_pass else plain
        if self.search_bits or context.fits_tables:
            windows = context.with_mix().calibration_corpus.windows
            repeats = _SEARCH_PASSES if self.search_bits else _FIT_PASSES
            own += Work([(len(window.ids), repeats) for window in windows])
        return own, plain

    def run(self, context: Context) -> Sequence[Outcome]:
        context = _for_logits(context)
        if cause := self._unfit(context, loaded=True):
            return [Outcome({"remarks": [Remark("unfit_policy", cause)]})]
        fitting = context.with_mix() if self.search_bits else context
        calibrated = calibration_columns(fitting) if self.search_bits or context.fits_tables else {}
        context, files = self._searched(context) if self.search_bits else (context, {})
        rows = [
            replace(outcome, summary={**outcome.summary, **calibrated, "part": part})
            for part, outcome in self._measure(context)
        ]
        return [replace(rows[0], exports=files), *rows[1:]]

    def _measure(self, context: Context) -> Iterator[tuple[str, Outcome]]:
        plan, options = context.ready_plan(), context.settings.evaluation_options
        # The code is scored with the tables that were fitted beside the prose, as a server's would be.
        for part, text in ("prose", context), ("code", _on_code(context)):
            log.info("      %s", part)
            result = evaluate_plan(text.reference, text.corpus, plan, options)
            yield part, Outcome(result.summary | protocol_columns(text), result.tables)
        context = context.changed(force=False)  # the tables are fresh, so the other parts load them
        for part, runner in self._asking(context).items():
            log.info("      %s", part)
            [outcome] = runner.run(context)
            yield part, outcome

    def _asking(self, context: Context) -> dict[str, Runner]:
        """The runners of the parts that ask the model something."""

        def lookups(length: int, **count: Any) -> Tasks:
            questions = min(max(length // _TOKENS_A_LOOKUP, 1), _MOST_LOOKUPS)
            return Tasks(names=(KeyValue(),), lengths=(length,), questions=questions, limit=self.limit, **count)

        drawn = self.short_contexts > FEWEST_WINDOWS
        count = {"samples": "auto", "max_contexts": self.short_contexts} if drawn else {"samples": self.short_contexts}
        return {
            "short": lookups(self.short, **count),
            "long": lookups(self._long_length(context), samples=self.long_contexts),
            "generation": self._generation(context),
        }

    def _long_length(self, context: Context) -> int:
        context.check_length(self.short + 1, "suite.short")
        return min(self.long, context_length(context.config) or self.long)

    def _generation(self, context: Context) -> Generation:
        """One reply to the unscored half of the first window, as long as the model's context allows."""
        limit, data = context_length(context.config), context.settings.data
        room = self.new_tokens if limit is None else limit - (data.score_from or data.window // 2) - _FRAMING
        return Generation(new_tokens=max(min(self.new_tokens, room), 1), instruction=_INSTRUCTION, texts=1)

    def _hashes(self, context: Context) -> dict[str, Any]:
        hashes = {"prose": Evaluate().prepare(context), "code": _on_code(context).input_hashes()}
        for part, runner in self._asking(context).items():
            with explained(f"The part '{part}' runs runner={runner.name}, sized by {_SIZED_BY[part]}: "):
                hashes[part] = runner.prepare(context)
        return hashes

    def _unfit(self, context: Context, loaded: bool = False) -> str:
        """Why the policy cannot hold this model's cache, or "". The other policies still get their lines."""
        layout = context.layout if loaded else context.planned_layout
        try:
            make_plan(context.policy, layout)
        except InputError as error:
            return str(error)
        return ""

    @property
    def _search(self) -> Search:
        return Search(bits=self.search_bits, check_tasks=False)

    def _searched(self, context: Context) -> tuple[Context, dict[str, Any]]:
        """The context with the policy that the search finds, and that policy's files. They outlast a kill."""
        folder = context.unfinished
        assert folder is not None
        if not (folder / "policy.yaml").exists():
            folder.mkdir(parents=True, exist_ok=True)
            self._search.run(Context(context.settings, context.shared, folder))
            context.reference.forget()
        policy = build_policy(read_yaml(folder / "policy.yaml"))
        policy = replace(policy, tables=policy.tables and folder / policy.tables)
        return context.changed(policy=policy), {path.name: path for path in folder.glob("policy.*")}


def _for_logits(context: Context) -> Context:
    return context.changed(measures=("logits",), yardstick=False)


def _on_code(context: Context) -> Context:
    data = context.settings.data
    return context.changed(data=Data("code", data.window, data.windows, data.score_from))
