"""runner=tasks: whether the model still answers right, on RULER's synthetic tasks or on the user's own."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvlab.data.template import Template
from kvlab.errors import require
from kvlab.files.disk import hash_file
from kvlab.jobs.job import Runner
from kvlab.measure.answers import USES
from kvlab.measure.calibration import ready_plan
from kvlab.measure.context import Context
from kvlab.measure.outcome import Outcome
from kvlab.measure.tasks import Cases, check_cases, count_contexts, measure_tasks
from kvlab.models.configs import context_length
from kvlab.options import Count, Distinct
from kvlab.results.verdict import LIMIT
from kvlab.runners.generate import MAX_NEW_TOKENS
from kvlab.runners.retrieval import MAX_ANSWERS, MAX_PROMPT_TOKENS
from kvlab.tasks import needles
from kvlab.tasks.cases import Case
from kvlab.tasks.files import Conversation, read_task_file
from kvlab.tasks.framing import Framing
from kvlab.tasks.own import OwnCases
from kvlab.tasks.ruler import MultiKey2, Single2
from kvlab.tasks.synthetic import KeyValue, OnePass, reads_prose, with_prose, write_case
from kvlab.tasks.task import Task

log = logging.getLogger(__name__)

_LENGTH, _SAMPLES = 1024, 8


@dataclass(frozen=True)
class Tasks(Runner):
    name = "tasks"
    uses = USES

    names: tuple[Task, ...] = (Single2(), MultiKey2(), KeyValue())
    lengths: Distinct[Count] | None = None  # tokens, with a question and its reply
    samples: Count | None = None  # contexts for each task and length, or of the file
    questions: Count = 8  # the most on one context
    seed: int = 0
    new_tokens: Count | None = None
    chat_template: bool | None = None  # by default wherever the model has one
    batch_size: Count = 8
    limit: float = LIMIT  # the drop in score that the verdict allows
    path: Path | None = None  # in place of `names`
    field: str | None = None  # the key of a conversation's messages

    def __post_init__(self) -> None:
        labels = [task.label for task in self.names]
        require(labels, "names is empty. List one or more tasks.")
        require(len(set(labels)) == len(labels), f"names has one name twice, in {labels}. List each once.")
        require(0 < self.limit < 1, f"limit is a share of the answers, between 0 and 1, not {self.limit}. 0.02 is 2%.")
        require(self.path or self.field is None, "field has no effect without tasks.path. Remove it.")
        lengths, samples = self.lengths or (_LENGTH,), 0 if self.path else self.samples or _SAMPLES
        answers = samples * len(lengths) * sum(self.questions if task.several else 1 for task in self.names)
        for count, limit, what in (
            (max(lengths), needles.MAX_LENGTH, "tokens in one prompt. Lower lengths"),
            (self.new_tokens or 0, MAX_NEW_TOKENS, "tokens in one reply. Lower new_tokens"),
            (answers, MAX_ANSWERS, "answers. Ask for fewer samples, questions or lengths"),
            (samples * sum(lengths) * len(labels), MAX_PROMPT_TOKENS, "tokens. Ask for fewer samples or lengths"),
        ):
            require(count <= limit, f"the limit for a job is {limit:,}, and this one asks for {count:,} {what}.")

    def prepare(self, context: Context) -> Mapping[str, Any]:
        settings, prose = context.settings, not self.path and any(map(reads_prose, self.names))
        if self.path:
            for key in ("names", "lengths", "questions", "seed"):
                settings.refuse(f"tasks.{key}", "with tasks.path, whose lines are the prompts")
        elif not any(task.several for task in self.names):
            settings.refuse("tasks.questions", "here, as each of tasks.names has one question to a context")
        if all(isinstance(task, OnePass) for task in self.names):
            for key in ("new_tokens", "chat_template", "batch_size"):
                settings.refuse(f"tasks.{key}", "on these tasks, which are plain text and scored in one pass")
        if prose:
            require(settings.data.name != "chat", "data=chat has no prose to hide a needle in. Use tasks.path=FILE.")
            settings.data.check()
        hashes = check_cases(context, self.name, self._cases(context)[0], reads_data=prose)
        if "calibration_text" not in hashes:
            for key in ("window", "windows", "score_from"):
                settings.refuse(f"data.{key}", "here: the prompts come from tasks.*")
        return {**hashes, "task_file": self.path and hash_file(self.path)}

    def run(self, context: Context) -> Sequence[Outcome]:
        cases, remarks = self._cases(context)
        answers = sum(len(case.asks if isinstance(case, Case) else case.questions) for case in cases)
        names, longest = ", ".join(dict.fromkeys(case.task for case in cases)), max(case.length for case in cases)
        what = f"{names} at up to {longest} tokens, {answers} answers on {count_contexts(cases)} contexts"
        outcome = measure_tasks(context, ready_plan(context), cases, self.name, what, self.batch_size)
        added = {"task_limit": self.limit, "remarks": [*outcome.summary["remarks"], *remarks]}
        return [replace(outcome, summary={**outcome.summary, **added})]

    def _cases(self, context: Context) -> tuple[Cases, list[str]]:
        """The prompts, and remarks on them."""
        key = "tasks", context.settings.model, context.settings.data, repr(self), tuple(map(type, self.names))
        return context.shared.once(
            key, lambda: self._read(context, self.path) if self.path else (list(self._write(context)), [])
        )

    def _framing(self, context: Context) -> Framing:
        tokenizer = context.tokenizer
        require(
            tokenizer.chat_template or not self.chat_template,
            f"tasks.chat_template: {context.settings.model.label} has none. Remove it, or use another model.",
        )
        templated = tokenizer.chat_template and self.chat_template is not False
        return Framing(tokenizer, Template(tokenizer) if templated else None, self.new_tokens)

    def _write(self, context: Context) -> Iterator[Case | needles.Prompt]:
        lengths = sorted(self.lengths or [min(_LENGTH, context_length(context.config) or _LENGTH)])
        context.check_length(lengths[-1], "tasks.lengths")
        framing = self._framing(context)
        for task in self.names:
            for length in lengths:
                ready = with_prose(task, context.settings.data.text(), length) if reads_prose(task) else task
                for sample in range(self.samples or _SAMPLES):
                    # A prompt's seed is its own place in the grid, so that it stays the same when the grid grows.
                    seed = f"{self.seed} {task.label} {length} {sample}"
                    yield write_case(ready, framing, length, self.questions, seed)

    def _read(self, context: Context, path: Path) -> tuple[Cases, list[str]]:
        entries = read_task_file(path, self.field or "messages")
        require(
            self.field is None or any(isinstance(entry, Conversation) for entry in entries),
            f"tasks.field has no effect, as no line of {path} has a conversation under '{self.field}'. Remove it.",
        )
        own, cases, answers, tokens = OwnCases(self._framing(context), context_length(context.config)), [], 0, 0
        origins = set(list(dict.fromkeys(entry.origin for entry in entries))[: self.samples])
        for case in (own.case(entry) for entry in entries if entry.origin in origins):
            answers, tokens = answers + len(case.asks), tokens + len(case.context) + sum(len(a.ids) for a in case.asks)
            require(
                answers <= MAX_ANSWERS and tokens <= MAX_PROMPT_TOKENS,
                f"{path} passes the limit for a job, {MAX_ANSWERS:,} answers or {MAX_PROMPT_TOKENS:,} tokens. "
                "Take its first contexts with tasks.samples=N.",
            )
            cases.append(case)
        remarks = own.remarks()
        if len(origins) < len(cases):
            remarks.append(
                f"{len(cases)} prompts or conversations of {path} count as {len(origins)} in the intervals, because "
                "they repeat most of one another's text."
            )
        if len(origins) < (self.samples or 0):
            remarks.append(f"{path} has only {len(origins)} of the {self.samples} contexts asked for.")
        for remark in remarks:
            log.warning("%s", remark)
        return cases, remarks
