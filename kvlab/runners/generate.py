"""runner=generate: greedy text through the live cache, beside the unquantized model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kvlab.cache.accounting import Ledger
from kvlab.data.template import Template
from kvlab.data.tokenizer import added_bos, decode, encode, require_unicode
from kvlab.data.windows import Corpus, Window, hash_text
from kvlab.errors import explained, require
from kvlab.jobs.job import Runner
from kvlab.measure.answers import USES, check_task, force_answers, summarize_drift
from kvlab.measure.calibration import ready_plan
from kvlab.measure.context import Context, corpus_hash
from kvlab.measure.drift import token_table
from kvlab.measure.outcome import Outcome
from kvlab.measure.progress import progress
from kvlab.measure.texts import compare_texts
from kvlab.models.decoding import greedy, stop_tokens
from kvlab.models.paged import LiveCache, check_holds_bytes
from kvlab.options import Count
from kvlab.policies.plan import Plan, make_plan
from kvlab.policies.registry import exact_plan

MAX_NEW_TOKENS = 1 << 18
_SCORES = ["same_text", "first_difference", "agreement", "repetition", "repetition_ref"]


@dataclass(frozen=True)
class Generate(Runner):
    """A window of text is a prompt up to its first scored token, and a conversation up to its last reply."""

    name = "generate"
    uses = USES

    new_tokens: Count = 64
    prompts: tuple[str, ...] | None = None  # in place of the data
    chat_template: bool | None = None  # by default wherever the model has one
    instruction: str = "Summarize this text."  # follows a window of text inside a chat template

    def __post_init__(self) -> None:
        require(self.prompts is None or (self.prompts and all(self.prompts)), "prompts must list texts, none empty.")
        require(
            self.new_tokens <= MAX_NEW_TOKENS, f"new_tokens is {self.new_tokens:,}; the limit is {MAX_NEW_TOKENS:,}."
        )
        require_unicode(self.instruction, "instruction")

    def prepare(self, context: Context) -> Mapping[str, Any]:
        settings, templated = context.settings, self._templated(context)
        require(
            context.tokenizer.chat_template or not templated,
            f"generate.chat_template: {settings.model.label} has none. Remove it, or use the instruction-tuned model.",
        )
        logs = self.prompts is None and settings.data.name == "chat"
        require(
            not (logs and self.chat_template is False),
            "data=chat always takes the chat template. Use data=file instead.",
        )
        if not templated or self.prompts is not None or logs:
            settings.refuse("generate.instruction", "here: it only follows a window of text inside a chat template")
        check_holds_bytes(make_plan(context.policy, context.planned_layout))
        prompts = self._prompts(context)
        context.check_length(max(map(len, prompts)) + self.new_tokens, "The longest prompt with generate.new_tokens")
        prompts_hash = corpus_hash(_corpus(prompts, [[]] * len(prompts)))
        return check_task(context, self.name, prompts_hash, reads_data=self.prompts is None)

    def run(self, context: Context) -> Sequence[Outcome]:
        prompts, plan, tokenizer = self._prompts(context), ready_plan(context), context.tokenizer
        key = context.run_key("generate", corpus_hash(_corpus(prompts, [[]] * len(prompts))), self.new_tokens)
        exact = exact_plan(context.layout)
        references = context.shared.once(key, lambda: [text for text, _ in self._write(context, exact, prompts)])
        rows = [
            {
                "window": number,
                "prompt_tokens": len(prompt),
                "tokens_ref": len(reference),
                "tokens": len(text),
                **compare_texts(reference, text),
                "cache_bytes": held,
                "prompt": decode(tokenizer, prompt.tolist()),
                "text_ref": decode(tokenizer, reference),
                "text": decode(tokenizer, text),
            }
            for number, (prompt, reference, (text, held)) in enumerate(
                zip(prompts, references, self._write(context, plan, prompts), strict=True)
            )
        ]
        # Once two texts part, nothing after it compares. Drift along the reference's text does, to the end.
        corpus, table = _corpus(prompts, references), pd.DataFrame(rows)
        lengths = [len(prompt) for prompt in prompts]
        what = f"{self.new_tokens} new tokens after {len(prompts)} prompt(s) of up to {max(lengths)}"
        ledger = Ledger(plan)
        tokens = force_answers(context, ledger, corpus, lengths)
        summary = summarize_drift(context, ledger, tokens, corpus_hash(corpus), self.name, what)
        summary |= {score: table[score].mean() for score in _SCORES}
        return [Outcome(summary, {"tokens": token_table(tokens, tokenizer), "generations": table})]

    def _write(self, context: Context, plan: Plan, prompts: Sequence[Tensor]) -> list[tuple[list[int], int]]:
        """Each prompt's new tokens, and the bytes that its cache then holds."""
        model, written = context.model, []
        stops = stop_tokens(model, context.tokenizer)
        for prompt in progress(prompts, "generating", "prompt"):
            cache = LiveCache(model.hf, plan, context.settings.prefill, keep_decoded=True)
            written.append((greedy(model, cache, prompt, self.new_tokens, stops), cache.nbytes_16bit))
        return written

    def _templated(self, context: Context) -> bool:
        return bool(context.tokenizer.chat_template) if self.chat_template is None else self.chat_template

    def _prompts(self, context: Context) -> list[Tensor]:
        tokenizer, templated = context.tokenizer, self._templated(context)
        bos = [] if (token := added_bos(tokenizer)) is None else [token]
        if self.prompts is not None:
            texts = [require_unicode(text, "generate.prompts") for text in self.prompts]
            if not templated:
                return [torch.tensor([*bos, *encode(tokenizer, text)]) for text in texts]
        else:
            starts = [window.ids[: _last_run(window.scored) + 1] for window in context.corpus.windows]
            if context.settings.data.name == "chat" or not templated:
                return starts
            texts = [f"{decode(tokenizer, ids[len(bos) :].tolist())}\n\n{self.instruction}" for ids in starts]
        template = Template(tokenizer)
        turns = ([{"role": "user", "content": template.encoder.escape(text)}] for text in texts)
        with explained("A prompt of runner=generate: "):
            chats = [template.render(turn, add_generation_prompt=True) for turn in turns]
        return [torch.tensor(template.encoder.ids(chat)) for chat in chats]


def _last_run(scored: Tensor) -> int:
    """The first of the last consecutive positions."""
    return int(scored[scored.diff(prepend=scored[:1]) != 1][-1])


def _corpus(prompts: Sequence[Tensor], texts: Sequence[list[int]]) -> Corpus:
    windows = tuple(
        Window(torch.tensor([*prompt.tolist(), *text]), torch.arange(len(text)) + len(prompt) - 1)
        for prompt, text in zip(prompts, texts, strict=True)
    )
    return Corpus(windows, hash_text(str(window.ids.tolist()) for window in windows), independent=True)
