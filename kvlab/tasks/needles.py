"""Seeded retrieval prompts: a pass key hidden in filler, and lookups in a long list of keys and values or in prose."""

import random
import re
import string
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Literal

import torch

from kvlab.data.tokenizer import Tokenizer, added_bos, encode
from kvlab.data.windows import Window
from kvlab.errors import require
from kvlab.tasks.words import compounds, numbers

Task = Literal["passkey", "key_value"]

MAX_LENGTH = 1 << 22
_LONGER = "Raise retrieval.lengths."
_FEWER = "Raise retrieval.lengths, or ask for fewer retrieval.depths or retrieval.lookups."
_SHORTEST_SENTENCE, _LONGEST_SENTENCE = 24, 160  # characters
_FILLER = (
    "The river runs to the sea.\n",
    "The hills are quiet.\n",
    "A cart goes down the road.\n",
    "The day is long and warm.\n",
    "Evening comes again.\n",
)


@dataclass(frozen=True)
class Question:
    depth: float  # as asked for: 0 is the start of the document and 1 its end
    cue: str
    answer: str
    needle: int  # the position of the answer's first token in the document
    queries: tuple[int, ...]  # the positions that predict the answer's tokens
    after: int | None  # the position that predicts what follows the answer, unless its last token holds that too


@dataclass(frozen=True)
class Prompt:
    """A document and then questions about it, each followed by its right answer. The answers are scored."""

    task: str
    length: int  # as asked for; the prompt falls short of it by less than a line
    window: Window
    document: int  # the number of tokens before the first question
    questions: tuple[Question, ...]

    @property
    def identity(self) -> object:
        return self.window.ids.tolist(), self.window.scored.tolist()


@dataclass(frozen=True)
class _Ask:
    depth: float
    line: int  # the line of the document that holds the answer
    cue: str
    answer: str


@dataclass(frozen=True)
class _Script:
    lines: list[str]
    asks: list[_Ask]

    @property
    def text(self) -> str:
        return "".join([*self.lines, *(f"{ask.cue}{ask.answer}\n" for ask in self.asks)])


def passkey(tokenizer: Tokenizer, length: int, depth: float, seed: str, fix: str = _LONGER) -> Prompt:
    """One five-digit key at `depth` in repeated filler. `fix` ends the message if the length is too short."""
    key = str(random.Random(seed).randrange(10_000, 100_000))

    def script(count: int) -> _Script:
        lines = [_FILLER[number % len(_FILLER)] for number in range(count)]
        at = round(depth * count)
        lines.insert(at, f"The pass key is {key}. Keep it in mind.\n")
        opening = "A pass key is hidden in the text below. You will be asked for it.\n"
        return _Script([opening, *lines], [_Ask(depth, at + 1, "What is the pass key? The pass key is ", key)])

    return _fit("passkey", script, 1, tokenizer, length, fix)


def key_value(
    tokenizer: Tokenizer, length: int, depths: Sequence[float], lookups: int, seed: str, fix: str = _FEWER
) -> Prompt:
    """A list of random keys and four-digit values, then `lookups` of the keys nearest each depth, in a random order."""
    require(
        len(depths) * lookups <= length // 2,
        f"A key_value prompt of {length} tokens cannot hold {len(depths) * lookups} lookups. {fix}",
    )
    rng = random.Random(seed)
    keys = list(dict.fromkeys("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(length)))
    values = [str(rng.randrange(1000, 10_000)) for _ in keys]

    def script(count: int) -> _Script:
        free, asks = list(range(count)), []
        for depth in depths:
            free.sort(key=lambda entry: (abs(entry - depth * (count - 1)), entry))
            asks += [_Ask(depth, entry + 1, f"{keys[entry]} = ", values[entry]) for entry in free[:lookups]]
            del free[:lookups]
        random.Random(seed).shuffle(asks)
        entries = [f"{key} = {value}\n" for key, value in zip(keys[:count], values, strict=False)]
        return _Script(["All entries:\n", *entries, "\nSome of the same entries again:\n"], asks)

    return _fit("key_value", script, len(depths) * lookups, tokenizer, length, fix)


def in_prose(tokenizer: Tokenizer, length: int, depths: Sequence[float], prose: str, seed: str, fix: str) -> Prompt:
    """A line with a key and five digits at each of the rising `depths` in a stretch of `prose`; then each again."""
    rng = random.Random(seed)
    pairs = list(zip(depths, compounds(rng), numbers(rng, 5), strict=False))
    sentences, order = _sentences(prose), rng.sample(range(len(pairs)), len(pairs))
    start = rng.randrange(len(sentences))

    def script(count: int) -> _Script:
        lines, asks = list(islice(cycle(sentences), start, start + count)), []
        for number, (depth, key, value) in enumerate(pairs):
            asks.append(_Ask(depth, round(depth * count) + number, f"Code {key} = ", value))
            lines.insert(asks[-1].line, f"\n{asks[-1].cue}{value}\n")
        return _Script([*lines, "\n\nThe same codes again:\n"], [asks[number] for number in order])

    return _fit("key_in_prose", script, 1, tokenizer, length, fix)


def _sentences(prose: str) -> list[str]:
    """Each with its last space. A short one joins the next, and a long one is cut."""
    pieces = [""]
    for word in re.findall(r"\S{1,20}\s*", prose):
        size = len(pieces[-1])
        ends = size > _LONGEST_SENTENCE or (size > _SHORTEST_SENTENCE and pieces[-1].rstrip().endswith("."))
        pieces[-1:] = [pieces[-1], word] if ends else [pieces[-1] + word]
    return pieces


def _fit(
    task: str, script: Callable[[int], _Script], fewest: int, tokenizer: Tokenizer, length: int, fix: str
) -> Prompt:
    """The prompt with the most lines, from `fewest` up, that stays within `length` tokens."""
    bos = [] if (token := added_bos(tokenizer)) is None else [token]

    def size(count: int) -> int:
        return len(bos) + len(encode(tokenizer, script(count).text))

    # No tokenizer fits a line into fewer than three tokens.
    counts = range(fewest, max(length // 3, fewest) + 1)
    require(
        size(fewest) <= length,
        f"A {task} prompt needs at least {size(fewest)} tokens, not {length}. {fix}",
    )
    chosen = script(counts[bisect_right(counts, length, key=size) - 1])
    # The text is tokenized whole, since pieces would not join into the tokens that the model was trained on.
    encoding = tokenizer(chosen.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    require("offset_mapping" in encoding, f"{task} needs a tokenizer with offsets: one with a tokenizer.json.")
    ends = [end for _, end in encoding["offset_mapping"]]

    def token_at(letter: int) -> int:
        return len(bos) + bisect_right(ends, letter)

    document = at = sum(map(len, chosen.lines))
    questions = []
    for ask in chosen.asks:
        needle = sum(map(len, chosen.lines[: ask.line])) + chosen.lines[ask.line].index(ask.answer)
        first = at + len(ask.cue)
        at = first + len(ask.answer) + 1
        queries = range(token_at(first) - 1, token_at(at - 2))
        after = queries.stop if token_at(at - 1) > queries.stop else None
        questions.append(Question(ask.depth, ask.cue, ask.answer, token_at(needle), tuple(queries), after))
    scored = torch.tensor([at for question in questions for at in (*question.queries, question.after) if at])
    window = Window(torch.tensor([*bos, *encoding["input_ids"]]), scored)
    return Prompt(task, length, window, token_at(document), tuple(questions))
