"""Prompts as tokens, ready to be answered: a context that is prefilled once, and the questions that each follow it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kvlab.files.disk import hash_json

Judge = Callable[[str, str | None], Mapping[str, float]]
"""Takes an output, and the unquantized model's unless it is that one. Gives `score`, from 0 to 1, and other columns."""


@dataclass(frozen=True)
class Ask:
    question: str  # as tasks.parquet shows them
    answer: str
    ids: tuple[int, ...]  # what comes between the context and the reply; never empty
    draft: tuple[int, ...]  # a guess at the reply. It changes no output, but saves a step for each token that is right
    new_tokens: int  # the room that the prompt leaves for the reply, which may take more unless it is `fixed`
    judge: Judge
    is_over: Callable[[str, int], bool] | None = None  # given the output so far and its tokens: the score is final
    fixed: bool = False  # the user set `new_tokens`
    must_end: bool = False  # a reply that loops or runs on where the unquantized model's ended scores 0


@dataclass(frozen=True)
class Case:
    """No question sees another, nor another's reply, unless its own `ids` hold them."""

    task: str
    length: int  # as asked for; for a user's file, that of the longest prompt
    context: tuple[int, ...]  # may be empty
    asks: tuple[Ask, ...]
    code: tuple[str, ...] = ()  # hashes of a user's code that judges it
    origin: str = ""  # cases that repeat one context have the same origin, and count as one context

    @property
    def longest(self) -> int:
        """The most tokens that a cache holds while each reply stays within its room."""
        return len(self.context) + max(len(ask.ids) + ask.new_tokens - 1 for ask in self.asks)

    @property
    def identity(self) -> object:
        """All that its replies and their scores depend on, as JSON."""
        asks = [(ask.ids, ask.answer, ask.new_tokens, ask.fixed) for ask in self.asks]
        return self.task, self.context, asks, self.code, self.origin


def origin_of(*texts: str) -> str:
    """One key for texts that differ only in spacing or letter case."""
    return hash_json(["".join(text.split()).casefold() for text in texts])
