"""Free-running replies to a task's questions, from the unquantized model and under a plan."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kvlab.cache.accounting import Ledger
from kvlab.data.tokenizer import decode
from kvlab.measure.context import Context, source_hash, versions
from kvlab.measure.drift import drift_rows
from kvlab.measure.progress import progress
from kvlab.models.configs import context_length
from kvlab.models.decoding import stop_tokens
from kvlab.models.paged import LiveCache
from kvlab.models.positions import RopeSwitch, forget_longer_sequences
from kvlab.models.replying import Reply, check_drafts, check_going_on, feed, finish, fork
from kvlab.numerics.sequences import shared_length
from kvlab.policies.plan import Plan
from kvlab.policies.registry import exact_plan
from kvlab.tasks.cases import Ask, Case
from kvlab.tasks.endings import loops
from kvlab.traces.trace import Content, Trace, TraceWriter

Row = dict[str, Any]

_REPLY_CAP = 4096  # tokens of the unquantized model's reply, unless the user sets a limit
_PATIENCE = 256  # a policy's reply has run on once it takes twice the tokens of the unquantized one and so many more
_STUCK = 64  # a loop ends a reply once it fills so many more tokens than the expected reply has


@dataclass(frozen=True)
class Replier:
    """Answers `cases`, with up to `batch_size` questions of a context at once."""

    context: Context
    cases: Sequence[Case]
    batch_size: int

    def under(self, ledger: Ledger) -> Iterator[tuple[list[Row], pd.DataFrame]]:
        """For each case, its rows of the tasks table, and the drift along the unquantized model's replies."""
        model, first = self.context.model, 0
        with self._reference() as trace:
            for case in progress(self.cases, "answering", "context"):
                numbers, first = range(first, first + len(case.asks)), first + len(case.asks)
                references, rows, drift = [trace.ids(number).tolist() for number in numbers], [], []
                replies = self._replies(ledger.plan, case, references, ledger)
                for ask, number, reference, (reply, along) in zip(case.asks, numbers, references, replies, strict=True):
                    rows.append(self._row(ask, reference, reply.text))
                    start = len(case.context) + len(ask.ids) - 1
                    theirs, targets = trace.hidden(number).to(along.device), torch.tensor(reference)
                    drift += drift_rows(start + torch.arange(len(targets)), targets, theirs, [along], model.logits)
                yield rows, pd.concat(drift)

    def _reference(self) -> AbstractContextManager[Trace]:
        """A cached trace with a window for each reply: its tokens, and the hidden states that predict them."""
        context, tokens = self.context, sum(ask.new_tokens for case in self.cases for ask in case.asks)
        width = context.config.get_text_config(decoder=True).hidden_size * context.settings.backend.torch_dtype.itemsize

        def capture(folder: Path, content: Content) -> None:
            writer, exact = TraceWriter(folder, context.layout, content), exact_plan(context.layout)
            check_going_on(context.model)
            for case in progress(self.cases, "answering unquantized", "context"):
                drafts = [ask.draft[: ask.new_tokens] for ask in case.asks]
                for reply, _ in self._replies(exact, case, drafts, None):
                    ids = torch.tensor(reply.text)
                    writer.end_window(ids, torch.arange(len(ids)), torch.stack(reply.hidden))
            writer.finish({"versions": versions()})

        key = context.run_key(
            [case.identity for case in self.cases], sorted(self._stops), self.batch_size, source_hash("cache")
        )
        return context.settings.cache.lease(key, "hidden", lambda _: tokens * width, capture)

    def _replies(
        self, plan: Plan, case: Case, drafts: Sequence[Sequence[int]], ledger: Ledger | None
    ) -> Iterator[tuple[Reply, Tensor]]:
        """Each question's reply, and the hidden states along its draft. No token that they share is fed twice.

        With a `ledger`, the replies are a policy's, and the drafts are the unquantized model's replies.
        """
        model, prefill = self.context.model, self.context.settings.prefill
        forget_longer_sequences(model.hf, model.device)
        cache, fed = LiveCache(model.hf, plan, prefill if case.context else "stored", keep_decoded=True), 0
        if case.context:
            feed(model, cache, [case.context])
        size = 1 if cache.is_recurrent else self.batch_size  # padding after the context would enter a recurrent state
        # What all questions from one on share is the least that any two neighbours among them do.
        neighbours = [shared_length(a.ids[:-1], b.ids[:-1]) for a, b in pairwise([*case.asks, case.asks[-1]])]
        for first in range(0, len(case.asks), size):
            if (shared := min(neighbours[first:])) > fed:
                feed(model, cache, [case.asks[first].ids[fed:shared]])
                fed = shared
            pairs = zip(case.asks[first : first + size], drafts[first:], strict=False)
            replies = []
            for ask, draft in pairs:
                limit = self._limit(case, ask, None if ledger is None else draft)
                replies.append(Reply(ask.ids[fed:], draft, partial(self._is_whole, ask, limit)))
            batch = fork(cache, len(replies))
            along = check_drafts(model, batch, replies)
            if ledger is not None:
                batch.batch.count(ledger, np.array([len(states) for states in along]))
            del batch
            finish(model, cache, replies)
            yield from zip(replies, along, strict=True)

    @cached_property
    def _stops(self) -> set[int]:
        return stop_tokens(self.context.model, self.context.tokenizer)

    def _output(self, text: Sequence[int]) -> str:
        return decode(self.context.tokenizer, list(text[:-1] if text[-1] in self._stops else text))

    def _limit(self, case: Case, ask: Ask, reference: Sequence[int] | None) -> int:
        """The most tokens of a policy's reply beside its `reference`, or else of the unquantized model's reply."""
        if ask.fixed:
            return ask.new_tokens
        if reference is None:
            wanted = _REPLY_CAP
        elif self._ended(ask, reference) or loops(reference):
            wanted = _run_on_length(ask, reference)
        else:  # the unquantized model's reply was cut off
            wanted = len(reference)
        config, prompt = self.context.config, len(case.context) + len(ask.ids)
        longest, switch = context_length(config) or prompt + wanted, RopeSwitch.of(config)
        if switch and case.longest <= switch.length:  # a longer sequence would need another cache
            longest = min(longest, switch.length)
        return max(min(wanted, longest - prompt), ask.new_tokens)

    def _ended(self, ask: Ask, text: Sequence[int]) -> bool:
        """Whether the reply has come to an end of its own, after which no token could change its score."""
        return text[-1] in self._stops or (ask.is_over is not None and ask.is_over(self._output(text), len(text)))

    def _is_whole(self, ask: Ask, limit: int, text: list[int]) -> bool:
        return len(text) >= limit or self._ended(ask, text) or loops(text, len(ask.draft) + _STUCK)

    def _row(self, ask: Ask, reference: list[int], text: list[int]) -> Row:
        output, output_ref = self._output(text), self._output(reference)
        own, theirs = ask.judge(output, output_ref), ask.judge(output_ref, None)
        row = {"question": ask.question, "answer": ask.answer, "output": output, "output_ref": output_ref, **own}
        row |= {f"{name}_ref": value for name, value in theirs.items() if not name.endswith("_log")}
        row |= {"same_text": text == reference, "loops": loops(text), "loops_ref": loops(reference)}
        ended, ended_ref = self._ended(ask, text), self._ended(ask, reference)
        # A reply that loops or runs on is the model's own failure. Any other that has no end was cut off by the limit.
        runs_on = not ended and (row["loops"] or len(text) >= _run_on_length(ask, reference))
        if ask.must_end and runs_on and ended_ref:
            row["score"] = 0.0
        return row | {"cut_off": not (ended_ref or row["loops_ref"]) or not (ended or runs_on)}


def _run_on_length(ask: Ask, reference: Sequence[int]) -> int:
    return 2 * max(len(reference), len(ask.draft)) + _PATIENCE
