"""What kvlab asks of a tokenizer, and tokenizing no more of a text than is needed."""

import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

from tokenizers import AddedToken, normalizers

from kvlab.errors import require

# A cut changes the last few tokens of a text, so this many tokens before a cut are never used.
MARGIN = 64
_STRETCH = 1 << 17  # characters that are tokenized at once
_SEAM = 4 * MARGIN
_BREAK = "~80417395266^"  # ASCII, which passes through JSON and repr unchanged


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that is used here."""

    @property
    def bos_token_id(self) -> int | None: ...
    @property
    def bos_token(self) -> str | None: ...
    @property
    def eos_token(self) -> str | None: ...
    @property
    def chat_template(self) -> Any: ...
    @property
    def added_tokens_decoder(self) -> dict[int, Any]: ...
    def __call__(self, text: str, **options: Any) -> Any: ...
    def decode(self, token_ids: list[int], **options: Any) -> str: ...
    def get_chat_template(self, *, tools: Any = None) -> str: ...
    def apply_chat_template(self, conversation: list[dict[str, Any]], **options: Any) -> Any: ...


def require_unicode(text: str, where: str) -> str:
    """`text`, unless a JSON escape left half of a surrogate pair in it, on which tokenizers fail."""
    whole = text.encode(errors="ignore").decode() == text
    require(whole, f"{where}: the text holds half of a character (a lone \\ud800..\\udfff escape). Remove it.")
    return text


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of plain text: a special token's spelling in it stays text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def added_bos(tokenizer: Tokenizer) -> int | None:
    """The token that the tokenizer puts before a text. Many, GPT-2's among them, name a BOS but never add it."""
    bos = tokenizer.bos_token_id
    return bos if tokenizer("a")["input_ids"][:1] == [bos] != encode(tokenizer, "a")[:1] else None


def first_tokens(tokenizer: Tokenizer, pieces: Iterable[str], count: int) -> list[int]:
    """The first `count` tokens of the joined `pieces`, or all if there are fewer.

    Ever longer beginnings are tokenized until two in a row agree, so the ids are those of the whole text. A tokenizer
    takes hundreds of bytes a character, so past `_STRETCH` characters the text already tokenized is released.
    """
    done: list[int] = []
    shared: dict[int, int] = {}  # one object for each id, in place of 32 bytes a token
    held: list[str] = []
    size, skip, goal = 0, 0, min(2 * (count + MARGIN), _STRETCH)  # `done` has the first `skip` tokens of `held`
    before: list[int] = []
    for piece in (text[at : at + _STRETCH] for text in pieces for at in range(0, len(text), _STRETCH)):
        held.append(piece)
        size += len(piece)
        while size >= goal:
            held, wanted = ["".join(held)], count - len(done)
            ids = encode(tokenizer, held[0][:goal])[skip:]
            if len(before) >= wanted + MARGIN and before[:wanted] == ids[:wanted]:
                return done + ids[:wanted]
            if goal >= _STRETCH and 4 * _SEAM < len(ids) < wanted:
                # Start again a little earlier, and go on from there if that leads to the same tokens.
                cut = max(0, goal - len(decode(tokenizer, ids[-3 * _SEAM :])))
                again = encode(tokenizer, held[0][cut:goal])
                if again[-2 * _SEAM :] == ids[-2 * _SEAM :]:
                    done += (shared.setdefault(token, token) for token in ids[:-_SEAM])
                    held, size, skip, before, goal = [held[0][cut:]], size - cut, len(again) - _SEAM, [], _STRETCH
                    continue
            before, goal = ids, goal + goal // 2
    return done + encode(tokenizer, "".join(held))[skip:][: count - len(done)]


def surely_longer(tokenize: Callable[[str], list[int]], text: str, tokens: int) -> bool:
    """Whether a long `text` is well over `tokens` tokens long, found without the memory to tokenize it whole."""
    if len(text) <= max(tokens, _STRETCH):
        return False
    counts = (len(tokenize(text[at : at + _STRETCH])) - MARGIN for at in range(0, len(text), _STRETCH))
    return any(count > tokens for count in accumulate(counts))


class ChatEncoder:
    """Tokenizes a rendered chat, in which only the special tokens that the template wrote are special.

    `escape` breaks up their spellings in what a user wrote. The tokenizer looks for special tokens before it normalizes
    a text, so a normalizer that removes the breaks leaves plain text, with its offsets.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = [token for token in tokenizer.added_tokens_decoder.values() if token.special]
        spellings = [_BREAK, *(token.content for token in self._special if len(token.content) > 1)]
        self._spelled = re.compile("|".join(map(re.escape, spellings)))

    def escape(self, value: Any) -> Any:
        """A text, or JSON that holds texts, ready for the template."""
        if isinstance(value, str):
            return self._spelled.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    @cached_property
    def _mending(self) -> Any:
        copy: Any = deepcopy(self._tokenizer)
        require(copy.is_fast, "A message spells a special token, which takes a tokenizer with a tokenizer.json.")
        backend = copy.backend_tokenizer
        steps = [normalizers.Replace(_BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        backend.add_special_tokens(
            [AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False) for t in self._special]
        )
        return copy

    def _encode(self, chat: str, **options: Any) -> Any:
        tokenizer = self._mending if _BREAK in chat else self._tokenizer
        return tokenizer(chat, add_special_tokens=False, split_special_tokens=False, verbose=False, **options)

    def ids(self, chat: str) -> list[int]:
        return self._encode(chat)["input_ids"]

    def with_offsets(self, chat: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self._encode(chat, return_offsets_mapping=True)
        require("offset_mapping" in encoding, "data=chat needs a tokenizer with offsets: one with a tokenizer.json.")
        return encoding["input_ids"], encoding["offset_mapping"]
