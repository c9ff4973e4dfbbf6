"""Scores for the user's own work: an output against an expected answer, or against a logged turn."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kvlab.tasks.calls import json_at
from kvlab.tasks.outputs import Said

_FENCE = re.compile(r"\A```(?:json)?\s*|\s*```\Z", re.IGNORECASE)
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013", "''\"\"-")
# Scripts without spaces between words are compared by character.
_WORDS = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")


def canonical(value: Any) -> str:
    """One text for equal JSON values: keys in any order, 1 as 1.0, but true not as 1."""
    whole = json.loads(json.dumps(value), parse_float=lambda x: int(y) if (y := float(x)).is_integer() else y)
    return json.dumps(whole, sort_keys=True)


def json_value(text: str, *, fenced: bool, whole: bool = True) -> str | None:
    """The `canonical` form of the object or array that `text` is, or only begins with; None if there is none."""
    text = _FENCE.sub("", text) if fenced else text
    with suppress(ValueError, RecursionError):
        value, end = json_at(text)
        if isinstance(value, dict | list) and (end == len(text) or not whole):
            return canonical(value)
    return None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_STRAIGHT)


def _holds(text: str, answer: str) -> bool:
    """One letter keeps its case, or the choice A would be found in any sentence."""
    return answer in text if len(answer) == 1 and answer.isalpha() else _folded(answer) in _folded(text)


def word_overlap(text: str, expected: str) -> float:
    """F1 over the words of both."""
    ours, theirs = (Counter(_WORDS.findall(_folded(each))) for each in (text, expected))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if theirs else float(text == expected)


@dataclass(frozen=True)
class AnswerJudge:
    """An output is right if it holds any of the texts, or begins with JSON equal to any of the objects."""

    answers: Sequence[str | dict[str, Any]]
    read: Callable[[str], str]

    def __call__(self, output: str, reference: str | None) -> dict[str, float]:
        text = self.read(output)
        value = json_value(text, fenced=True, whole=False)
        right = (_holds(text, a) if isinstance(a, str) else canonical(a) == value for a in self.answers)
        in_json = all(isinstance(a, dict) or (a[0] == "{" and json_value(a, fenced=False)) for a in self.answers)
        return {"score": float(any(right))} | ({"json_valid": float(value is not None)} if in_json else {})


def same_calls(ours: Said, theirs: Said) -> tuple[float, float]:
    """Whether both call the same tools, in any order, and whether they also give them the same arguments."""
    if ours.calls is None or theirs.calls is None:
        return (float(ours == theirs),) * 2
    names, whole = (
        Counter(map(key, ours.calls)) == Counter(map(key, theirs.calls)) for key in (lambda call: call[0], canonical)
    )
    return float(names), float(whole)


@dataclass(frozen=True)
class TurnJudge:
    logged: Said
    read: Callable[[str], Said]
    has_tools: bool  # anywhere in the conversation
    loops: bool  # the logged reply does

    def __call__(self, output: str, reference: str | None) -> dict[str, float]:
        said, columns = self.read(output), {"loops_log": float(self.loops)}
        tool, arguments = same_calls(said, self.logged)
        fenced = self.logged.text.startswith("```")
        if self.logged.calls:
            columns |= {"score": arguments, "json_valid": float(bool(said.calls))}
        elif expected := json_value(self.logged.text, fenced=fenced):
            value = json_value(said.text, fenced=fenced)
            columns |= {"score": float(value == expected), "json_valid": float(value is not None)}
        else:
            columns["score"] = tool * word_overlap(said.text, self.logged.text)
        if self.has_tools:
            columns |= {"tool_match": tool, "arguments_match": arguments}
            if reference is not None:
                columns["tool_agreement"], columns["arguments_agreement"] = same_calls(said, self.read(reference))
        return columns
