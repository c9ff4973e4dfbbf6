"""runner=retrieval: whether the model still finds a fact, by the context's length and the fact's depth."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvlab.errors import require
from kvlab.jobs.job import Runner
from kvlab.measure.answers import USES
from kvlab.measure.calibration import ready_plan
from kvlab.measure.context import Context
from kvlab.measure.outcome import Outcome
from kvlab.measure.tasks import check_cases, measure_tasks
from kvlab.options import Count, Distinct
from kvlab.tasks import needles
from kvlab.tasks.needles import MAX_LENGTH, Prompt, Task

MAX_ANSWERS = 200_000
MAX_PROMPT_TOKENS = 1 << 28  # in all prompts together
_SCORES = ["exact_match", "exact_match_ref", "answer_logprob", "answer_logprob_ref"]
_COLUMNS = ["window", "task", "length", "depth", "distance", "answer", *_SCORES]


@dataclass(frozen=True)
class Retrieval(Runner):
    name = "retrieval"
    uses = USES

    tasks: Distinct[Task] = ("passkey", "key_value")
    lengths: Distinct[Count] = (512, 1024)  # tokens, questions and answers included
    depths: Distinct[float] = (0.1, 0.5, 0.9)
    samples: Count = 1  # prompts for each length, and for passkey for each depth too
    lookups: Count = 4  # the keys that one key_value prompt asks for at each depth
    seed: int = 0

    def __post_init__(self) -> None:
        require(all(0 <= depth <= 1 for depth in self.depths), f"depths run from 0 to 1, not {list(self.depths)}.")
        require(max(self.lengths) <= MAX_LENGTH, f"lengths has {max(self.lengths):,}; the limit is {MAX_LENGTH:,}.")
        passkey, key_value, depths = "passkey" in self.tasks, "key_value" in self.tasks, len(self.depths)
        answers = self.samples * len(self.lengths) * depths * (passkey + key_value * self.lookups)
        tokens = self.samples * sum(self.lengths) * (passkey * depths + key_value)
        for count, limit, what in ((answers, MAX_ANSWERS, "answers"), (tokens, MAX_PROMPT_TOKENS, "tokens")):
            require(
                count <= limit,
                f"the prompts would hold {count:,} {what}; the limit for a job is {limit:,}. "
                "Ask for fewer samples, lookups, depths or lengths.",
            )

    def prepare(self, context: Context) -> Mapping[str, Any]:
        context.check_length(max(self.lengths), "retrieval.lengths")
        if "key_value" not in self.tasks:
            context.settings.refuse("retrieval.lookups", "without key_value among retrieval.tasks")
        return check_cases(context, self.name, self._prompts(context), reads_data=False)

    def run(self, context: Context) -> Sequence[Outcome]:
        prompts = self._prompts(context)
        answers = sum(len(each.questions) for each in prompts)
        what = f"retrieval at up to {max(self.lengths)} tokens, {answers} answers in {len(prompts)} prompts"
        outcome = measure_tasks(context, ready_plan(context), prompts, self.name, what)
        table = outcome.tables["tasks"]
        table = table.assign(exact_match=table["score"] == 1, exact_match_ref=table["score_ref"] == 1)[_COLUMNS]
        means = {score: table[score].mean() for score in _SCORES}
        return [Outcome({**outcome.summary, **means}, {**outcome.tables, "retrieval": table})]

    def _prompts(self, context: Context) -> list[Prompt]:
        return context.shared.once(
            ("needles", context.settings.model, self), lambda: list(self._write(context.tokenizer))
        )

    def _write(self, tokenizer: Any) -> Iterator[Prompt]:
        # A prompt's seed is its own place in the grid, so that it stays the same when the grid grows.
        for task in self.tasks:
            for length in sorted(self.lengths):
                for sample in range(self.samples):
                    seed = f"{self.seed} {length} {sample}"
                    if task == "key_value":
                        yield needles.key_value(tokenizer, length, sorted(self.depths), self.lookups, seed)
                    else:
                        yield from (needles.passkey(tokenizer, length, d, f"{seed} {d}") for d in sorted(self.depths))
