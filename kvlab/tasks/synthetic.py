"""A task's prompt at a given length in tokens."""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from itertools import count
from numbers import Real
from pathlib import Path

from kvlab.data.readers import Text
from kvlab.data.tokenizer import Tokenizer, encode, require_unicode
from kvlab.errors import InputError, require
from kvlab.files.disk import hash_json
from kvlab.plugins import class_hashes
from kvlab.tasks import needles
from kvlab.tasks.cases import Ask, Case, origin_of
from kvlab.tasks.endings import line_has_ended
from kvlab.tasks.framing import SLACK, SPARE, Framing
from kvlab.tasks.matching import holds_for_good
from kvlab.tasks.ruler import RulerTask, spread
from kvlab.tasks.task import Prompt, Question, Task

_LETTERS = 16  # no text has more characters to a token
_SHORT_BY = 1 / 256  # a prompt this close to its length is long enough
_FIRST_GUESS, _GUESSES = 128, 8
_LONGER = "Raise tasks.lengths, within the model's context."
_FEWER = "Raise tasks.lengths, or lower tasks.questions."


class OnePass(Task):
    """A task whose answers are fed in with the prompt."""

    def tokens(self, tokenizer: Tokenizer, length: int, questions: int, seed: str) -> needles.Prompt:
        raise NotImplementedError


class Passkey(OnePass):
    name, several = "passkey", False

    def tokens(self, tokenizer: Tokenizer, length: int, questions: int, seed: str) -> needles.Prompt:
        return needles.passkey(tokenizer, length, random.Random(f"{seed} depth").random(), seed, _LONGER)


class KeyValue(OnePass):
    name = "key_value"

    def tokens(self, tokenizer: Tokenizer, length: int, questions: int, seed: str) -> needles.Prompt:
        depths = spread(questions, random.Random(f"{seed} depth"))
        return needles.key_value(tokenizer, length, depths, 1, seed, _FEWER)


@dataclass(frozen=True)
class KeyInProse(OnePass):
    """Unlike in `key_value`, most of the context is never asked for, so an eviction rule has something to find."""

    name = "key_in_prose"

    prose: str = field(default="", repr=False)

    def tokens(self, tokenizer: Tokenizer, length: int, questions: int, seed: str) -> needles.Prompt:
        depths = spread(questions, random.Random(f"{seed} depth"))
        return needles.in_prose(tokenizer, length, depths, self.prose, seed, _FEWER)


def reads_prose(task: Task) -> bool:
    return any(each.name == "prose" for each in fields(task))


def with_prose(task: Task, text: Text, length: int) -> Task:
    """`task` with more than `length` tokens from the start of `text`, or all of it."""
    prose = ""
    for piece in text.pieces():
        if len(prose := prose + piece) >= _LETTERS * length:
            break
    prose = prose[: _LETTERS * length]
    require(prose.strip(), f"The data starts with no text in which {task.label} could hide a needle. Check data.path.")
    return replace(task, prose=prose)  # type: ignore[call-arg]


def write_case(task: Task, framing: Framing, length: int, questions: int, seed: str) -> Case | needles.Prompt:
    """The longest prompt of `task` in which the context, any one question and its reply stay within `length`."""
    if isinstance(task, OnePass):
        return task.tokens(framing.tokenizer, length, questions, seed)

    def longest(question: Question) -> int:
        return len(encode(framing.tokenizer, f"{question.text}\n{question.cue}")) + _reply(framing, question)[1]

    @cache
    def tokens(size: int) -> int:
        prompt = _write(task, size, questions, seed)
        question = max(prompt.questions, key=longest)
        return len(framing.prompt(prompt.context, question)) + _reply(framing, question)[1]

    # A question's first token may merge with the context's last, so the longest alone need not be the longest here.
    for size in range(_fit(tokens, length, task.label) if tokens(1) <= length else 0, 0, -1):
        case = _case(task, _write(task, size, questions, seed), framing, length)
        if len(case.context) + max(len(ask.ids) + ask.new_tokens for ask in case.asks) <= length:
            return case
    needed = max(tokens(1), length + 1)
    raise InputError(f"A {task.label} prompt and its reply need {needed} tokens or more, not {length}. {_LONGER}")


def _fit(tokens: Callable[[int], int], length: int, name: str) -> int:
    """A size that fills `length`. Tokens grow about in step with the size, so a few interpolations find it."""
    low, high = 1, None
    for guesses in count():
        if high == low + 1 or tokens(low) >= length * (1 - _SHORT_BY):
            break
        a, b = (low, high) if high else (1, low)
        slope = (tokens(b) - tokens(a)) / max(b - a, 1)
        guess = low + int((length * (1 - _SHORT_BY / 2) - tokens(low)) / slope) if slope > 0 else low * _FIRST_GUESS
        if high is None:
            require(low < _LETTERS * length, f"The context of {name} does not grow with `size` to {length} tokens.")
            guess = min(max(guess, low + 2 ** max(guesses - _GUESSES, 0)), low * _FIRST_GUESS, _LETTERS * length)
        else:
            guess = min(max(guess, low + 1), high - 1) if guesses < _GUESSES else (low + high) // 2
        low, high = (guess, high) if tokens(guess) <= length else (low, guess)
    return low


@contextmanager
def _blamed(task: Task, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a user's task may raise anything
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{type(task).__name__}.{method} failed: {cause}") from error


def _write(task: Task, size: int, questions: int, seed: str) -> Prompt:
    with _blamed(task, f"write(size={size})"):
        prompt = task.write(size, questions, random.Random(seed))
        require(isinstance(prompt, Prompt), f"it must return a kvlab.Prompt, not {type(prompt).__name__}.")
        asked = len(prompt.questions)
        require(asked <= questions, f"it wrote {asked} questions, and tasks.questions allows {questions}.")
        texts = (text for each in prompt.questions for text in (each.text, each.cue, *each.answers))
        require_unicode("".join([prompt.context, *texts]), "its prompt")
    return prompt


@dataclass(frozen=True)
class _Scoring:
    """How the reply to one question of a task is scored, and when it is over."""

    task: Task
    question: Question
    read: Callable[[str], str]  # takes away the reasoning
    by_line: bool  # the reply continues a text, so that no stop token need follow the answer
    scored_tokens: int | None

    def __call__(self, output: str, reference: str | None) -> dict[str, float]:
        with _blamed(self.task, "score"):
            score = self.task.score(self.question, self.read(output))
            is_share = isinstance(score, Real) and 0 <= score <= 1
            require(is_share, f"it must return a number from 0 to 1, not {score!r}.")
        return {"score": float(score)}

    def is_over(self, output: str, tokens: int) -> bool:
        text, answers, rule = self.read(output), self.question.answers, type(self.task).score
        if (self.scored_tokens and tokens >= self.scored_tokens) or (self.by_line and line_has_ended(text, answers)):
            return True
        if rule is RulerTask.score:
            return self.task.score(self.question, text) == 1
        # A score of the user's own may fall as the reply goes on, so its replies run to their end.
        return rule is Task.score and all(holds_for_good(text, answer) for answer in answers)


def _reply(framing: Framing, question: Question) -> tuple[tuple[int, ...], int]:
    """The draft, and the tokens that the prompt leaves for the reply."""
    draft = framing.draft(question, ", ".join(question.answers))
    spare = SPARE if framing.template and not question.cue else 0
    return draft, framing.new_tokens or len(draft) + SLACK * len(question.answers) + spare


def _case(task: Task, prompt: Prompt, framing: Framing, length: int) -> Case:
    context, rests = framing.split(prompt.context, prompt.questions)
    asks, fixed = [], framing.new_tokens is not None
    for question, ids in zip(prompt.questions, rests, strict=True):
        draft, room = _reply(framing, question)
        read = partial(framing.reader.past_reasoning, opened=framing.opens_reasoning(ids))
        scored_tokens = max(task.scored_tokens, room) if isinstance(task, RulerTask) else None
        judge = _Scoring(task, question, read, framing.template is None or bool(question.cue), scored_tokens)
        answer = ", ".join(question.answers)
        judge(answer, None)  # a faulty score shows before a model loads
        asks.append(Ask(question.text or question.cue, answer, ids, draft[:room], room, judge, judge.is_over, fixed))
    own = (cls for cls in type(task).__mro__ if issubclass(cls, Task) and not cls.__module__.startswith("kvlab."))
    code = sorted({digest for cls in own for digest in class_hashes(cls)})
    # An option may change a user's score and leave the prompt alone.
    if type(task).score not in (Task.score, RulerTask.score):
        options = [getattr(task, field.name) for field in fields(task)]
        code.append(hash_json(json.dumps(options, skipkeys=True, default=_stable)))
    origin = origin_of(prompt.context.strip() or "".join(each.text + each.cue for each in prompt.questions))
    return Case(task.label, length, context, tuple(asks), tuple(code), origin)


def _stable(option: object) -> str | None:
    """The text of a function or a set differs from one process to the next."""
    return str(option) if isinstance(option, Path) else None
