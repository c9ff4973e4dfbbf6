"""runner=generate: greedy text through the live cache, beside the unquantized model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from torch import Tensor

from kvlab.data.tokenizer import added_bos, decode, require_unicode
from kvlab.errors import explained, require
from kvlab.files.disk import hash_json
from kvlab.jobs.context import Context
from kvlab.jobs.outcome import Outcome
from kvlab.metrics.drift import token_table
from kvlab.options import Count
from kvlab.runners.asking import (
    MAX_NEW_TOKENS,
    AskingRunner,
    check_live_cache,
    input_hashes,
    make_responder,
    size_columns,
    summarize_drift,
)
from kvlab.tasks.answering import joined_drift
from kvlab.tasks.requests import Generate, Preamble, Score, joined_tokens

_GRAM = 4
_SCORES = ["same_text", "first_difference", "agreement", "repetition", "repetition_ref"]


@dataclass(frozen=True)
class Generation(AskingRunner):
    """By default a prompt is a window of text up to its first scored token, or a conversation up to its last reply."""

    name = "generate"
    writes = ("generations.parquet",)

    new_tokens: Count = 64
    prompts: tuple[str, ...] | None = None  # in place of the data
    texts: Count | None = None  # how many of the data's windows become prompts; by default all
    chat_template: bool | None = None  # by default wherever the model has one
    instruction: str = "Summarize this text."  # follows a window of text inside a chat template

    def __post_init__(self) -> None:
        require(self.prompts is None or (self.prompts and all(self.prompts)), "prompts must list texts, none empty.")
        require(
            self.new_tokens <= MAX_NEW_TOKENS, f"new_tokens is {self.new_tokens:,}; the limit is {MAX_NEW_TOKENS:,}."
        )
        require_unicode(self.instruction, "instruction")

    @property
    def reads_data(self) -> bool:
        return self.prompts is None

    def idle_keys(self, context: Context) -> dict[str, str]:
        idle, templated = super().idle_keys(context), self.framing(context, self.chat_template).template
        if not templated or self.prompts is not None or context.settings.data.name == "chat":
            idle["generate.instruction"] = "here: it only follows a window of text inside a chat template"
        return idle if self.prompts is None else idle | {"generate.texts": "beside generate.prompts"}

    def prepare(self, context: Context) -> Mapping[str, Any]:
        require(
            not (self.prompts is None and context.settings.data.name == "chat" and self.chat_template is False),
            "data=chat always takes the chat template. Use data=file instead.",
        )
        check_live_cache(context, requests := self._requests(context))
        prompts = [request.preamble.ids for request in requests]
        context.check_length(max(map(len, prompts)) + self.new_tokens, "The longest prompt with generate.new_tokens")
        return input_hashes(context, hash_json(prompts))

    def run(self, context: Context) -> Sequence[Outcome]:
        requests, tokenizer, rows, scoring = self._requests(context), context.tokenizer, [], []
        responder = make_responder(context, context.ready_plan())
        for number, (request, pair) in enumerate(zip(requests, responder.respond(requests), strict=True)):
            prompt, text, reference = request.preamble.ids, pair.reply.tokens, pair.reference.tokens
            assert text and reference, "The texts are compared token by token, so the responder must give tokens."
            row = {"window": number, "prompt_tokens": len(prompt), "tokens_ref": len(reference), "tokens": len(text)}
            shown = {"prompt": prompt, "text_ref": reference, "text": text}
            texts = {name: decode(tokenizer, list(ids)) for name, ids in shown.items()}
            rows.append(row | compare_texts(reference, text) | {"cache_bytes": pair.reply.cache_bytes} | texts)
            # Once two texts part, nothing after that compares. Drift along the reference's text does, to its end.
            positions = range(len(prompt) - 1, len(prompt) + len(reference) - 1)
            scoring.append(Score(request.preamble, "", pair.reference.text, reference, positions))
        table, tokens = pd.DataFrame(rows), joined_drift(list(responder.respond(scoring)), range(len(scoring)))
        what = f"{self.new_tokens} new tokens after {len(table)} prompt(s) of up to {table['prompt_tokens'].max()}"
        scored = hash_json([joined_tokens([score]) for score in scoring])
        summary = size_columns(context, responder.ledger) | summarize_drift(context, tokens, scored, self.name, what)
        summary |= {score: table[score].mean() for score in _SCORES}
        summary |= {"reply_tokens": table["tokens"].mean(), "reply_tokens_ref": table["tokens_ref"].mean()}
        return [Outcome(summary, {"tokens": token_table(tokens, tokenizer), "generations": table})]

    def _requests(self, context: Context) -> list[Generate]:
        """The whole prompt is the preamble, so that `prefill` and eviction act on all of it."""
        framing, tokenizer = self.framing(context, self.chat_template), context.tokenizer
        request = partial(Generate, new_tokens=self.new_tokens, fixed=True, ends_in_loop=False)
        if self.prompts is None:
            windows = context.corpus.windows[: self.texts]
            starts = [window.ids[: _last_run(window.scored) + 1].tolist() for window in windows]
            if context.settings.data.name == "chat" or framing.template is None:
                return [request(Preamble(decode(tokenizer, ids), ids)) for ids in starts]
            bos = int(added_bos(tokenizer) is not None)
            texts = [f"{decode(tokenizer, ids[bos:])}\n\n{self.instruction}" for ids in starts]
        else:
            texts = [require_unicode(text, "generate.prompts") for text in self.prompts]
        if (template := framing.template) is None:
            return [request(Preamble(text, framing.plain(text))) for text in texts]
        turns = ([{"role": "user", "content": template.encoder.escape(text)}] for text in texts)
        with explained("A prompt of runner=generate: "):
            prompts = [template.encoder.ids(template.render(turn, add_generation_prompt=True)) for turn in turns]
        return [request(Preamble(text, ids), chat=True) for text, ids in zip(texts, prompts, strict=True)]


def _last_run(scored: Tensor) -> int:
    """The position at which the last run of consecutive positions in `scored` begins."""
    return int(scored[scored.diff(prepend=scored[:1]) != 1][-1])


def compare_texts(reference: Sequence[int], text: Sequence[int]) -> dict[str, float]:
    """Compare two lists of token ids. `first_difference` counts the tokens with which both begin."""
    same = [a == b for a, b in zip(reference, text, strict=False)]
    return {
        "same_text": list(reference) == list(text),
        "first_difference": [*same, False].index(False),
        "agreement": sum(same) / max(len(reference), len(text)),
        "repetition": _repetition(text),
        "repetition_ref": _repetition(reference),
    }


def _repetition(text: Sequence[int]) -> float:
    """The share of the text's 4-grams that it has held before."""
    grams = [tuple(text[start : start + _GRAM]) for start in range(len(text) - _GRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
