"""The `data` settings, and the scored and calibration windows that they give."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import torch

from kvlab.data.chat import ChatReader, Keep
from kvlab.data.messages import read_messages
from kvlab.data.overlap import ScoredText
from kvlab.data.public import builtin_code, builtin_text, is_wikitext2, wikitext2
from kvlab.data.readers import JSONL_SUFFIXES, Text
from kvlab.data.template import Template
from kvlab.data.tokenizer import MARGIN, Tokenizer, added_bos, decode, first_tokens
from kvlab.data.typography import typography_remarks
from kvlab.data.windows import Corpus, Window, hash_text, text_window
from kvlab.errors import InputError, require
from kvlab.files.text import json_lines
from kvlab.remarks import Remark

log = logging.getLogger(__name__)

# Looking back from the end of the data for unscored text stops after this many times the amount asked for.
_SEARCH = 16
MAX_TOKENS = 1 << 24  # in all windows together
_DECODED = 1 << 20  # tokens that are decoded at once
_OWN_TEXT = "Give calibration.path a text of its own"


@dataclass(frozen=True)
class Data:
    """Which text is scored: the first `windows` windows of `window` tokens."""

    name: Literal["builtin", "code", "file", "wikitext2", "chat"]
    window: int = 1024
    windows: int = 8
    score_from: int | None = None  # the first scored query; by default the middle, and for chat the start
    path: Path | None = None
    field: str | None = None
    keep: Keep = "start"  # which part of a conversation that is longer than the window

    def __post_init__(self) -> None:
        require(self.window >= 3, f"window must be at least 3 tokens, not {self.window}.")
        require(self.windows >= 1, f"windows must be at least 1, not {self.windows}.")
        require(
            self.score_from is None or 0 <= self.score_from <= self.window - 2,
            f"score_from must be between 0 and window - 2 = {self.window - 2}, not {self.score_from}.",
        )
        require(
            self.name in ("file", "chat") or (self.path is None and self.field is None),
            f"path and field have no effect with data={self.name}. Use data=file to read your own text.",
        )
        require(self.name == "chat" or self.keep == "start", f"keep has no effect with data={self.name}. Remove it.")

    def check(self) -> None:
        """Refuse, without a tokenizer or the network, a file that is missing, empty or starts out unreadable."""
        if self.name == "chat":
            first = next(json_lines(self.file), None)
            if first is None:
                raise InputError(f"{self.path} holds no conversation. Check data.path.")
            read_messages(first[1], self.field or "messages", first[0])
        elif self.name == "file":
            require(any(self.text().pieces()), f"{self.path} holds no text. Check data.path.")
            require(
                self.field is None or self.file.suffix.lower() in (*JSONL_SUFFIXES, ".parquet"),
                f"data.field has no effect on the plain text of {self.path}. Remove it, or name the file .jsonl.",
            )

    @property
    def file(self) -> Path:
        if self.path is None:
            raise InputError(f"data={self.name} needs a file. Add data.path=FILE.")
        return self.path

    @property
    def source(self) -> str:
        """What messages call this text."""
        return str(self.path or f"data={self.name}")

    def text(self) -> Text:
        if self.name == "file":
            return Text(self.file, self.field)
        if self.name == "wikitext2":
            return Text(wikitext2("test"))
        return Text(builtin_code() if self.name == "code" else builtin_text())


def load_corpus(data: Data, tokenizer: Tokenizer) -> Corpus:
    """The windows to score."""
    data.check()
    if data.name == "chat":
        corpus = _first_conversations(data, tokenizer, "data")
    else:
        corpus = _first_windows(data.text(), data, tokenizer, data.source, "data")
    if data.path is None or is_wikitext2(data.path):  # no editor has touched a published text
        return corpus
    typography = _warn(typography_remarks(decode(tokenizer, window.ids.tolist()) for window in corpus.windows))
    # Results are passed on, so they name a file without its folder.
    remarks = (Remark(remark.code, remark.text.replace(data.source, data.path.name)) for remark in corpus.remarks)
    return replace(corpus, remarks=(*remarks, *typography))


def load_calibration(
    data: Data, tokenizer: Tokenizer, scored: Corpus, path: Path | None, window: int, windows: int, spread: int = 1
) -> Corpus:
    """Windows to fit tables on, which share no passage with `scored`.

    They are the start of `path`. Without one they are WikiText-2's validation split, or else the end of the data,
    which stays the same when more or fewer windows are scored. Windows of text are taken evenly from `spread` times as
    much of it, as far as there is any.
    """
    require(window >= 3 and windows >= 1, "Calibration needs at least 1 window of at least 3 tokens.")
    seen = ScoredText(scored, tokenizer, window)
    data = replace(data, window=window, windows=windows, score_from=None)
    if path is None and data.name != "wikitext2":
        chat = data.name == "chat"
        return _last_conversations(data, tokenizer, seen) if chat else _last_windows(data, tokenizer, seen, spread)

    source = str(path or "WikiText-2's validation split")
    if path is not None and _holds_conversations(path, data):
        corpus = _first_conversations(replace(data, path=path), tokenizer, "calibration")
    else:
        text = Text(path or wikitext2("validation"), data.field if data.name == "file" else None)
        corpus = _first_windows(text, data, tokenizer, source, "calibration", spread)
    for candidate in corpus.windows:
        if run := seen.shared(candidate.ids):
            raise InputError(
                f"{source} repeats text that is scored, such as {decode(tokenizer, run)[:80]!r}. "
                f"Tables fitted on it would flatter the policy. {_OWN_TEXT}."
            )
    return corpus


def _warn(remarks: Sequence[Remark]) -> tuple[Remark, ...]:
    for remark in remarks:
        log.warning("%s", remark)
    return tuple(remarks)


def _check_size(tokens: int, source: str, group: str) -> None:
    require(
        tokens <= MAX_TOKENS,
        f"The windows of {source} would hold over {MAX_TOKENS:,} tokens, the limit for a job. Lower {group}.windows.",
    )


def _first_windows(text: Text, data: Data, tokenizer: Tokenizer, source: str, group: str, spread: int = 1) -> Corpus:
    window, windows = data.window, data.windows
    ids = first_tokens(tokenizer, text.pieces(), min(window * _candidates(data, spread), MAX_TOKENS + 1))
    _check_size(len(ids), source, group)
    require(
        len(ids) >= window,
        f"{source} has {len(ids)} tokens, too short for one window of {window}. Lower {group}.window or add text.",
    )
    if len(ids) < window * windows:
        log.warning("%s fills only %d of the %d windows asked for.", source, len(ids) // window, windows)
    cuts = [ids[start : start + window] for start in range(0, len(ids) - window + 1, window)]
    return _text_corpus(_evenly(cuts, windows), tokenizer, data.score_from)


def _candidates(data: Data, spread: int) -> int:
    """How many windows to choose from. Spreading them never makes a job too large."""
    return max(min(data.windows * spread, MAX_TOKENS // _SEARCH // data.window), data.windows)


def _evenly(cuts: list[list[int]], count: int) -> list[list[int]]:
    return cuts if len(cuts) <= count else [cuts[at * len(cuts) // count] for at in range(count)]


def _last_windows(data: Data, tokenizer: Tokenizer, seen: ScoredText, spread: int) -> Corpus:
    """Windows cut backwards from the end of the text, passing over those that are scored or repeat what is."""
    window, windows = data.window, _candidates(data, spread)
    text, size = data.text(), 4 * (min(window * windows, MAX_TOKENS) + seen.run + MARGIN)
    while True:
        ending, whole = text.ending(size)
        ids = first_tokens(tokenizer, [ending], MAX_TOKENS + 1)
        _check_size(len(ids), data.source, "calibration")
        first = 0 if whole else MARGIN + seen.run
        # The run before a window is checked too, or its first few tokens could be the last scored ones.
        unseen = (
            ids[start : start + window]
            for start in range(len(ids) - window, first - 1, -window)
            if not seen.shared(torch.tensor(ids[max(0, start - seen.run) : start + window]))
        )
        cuts = list(islice(unseen, windows))
        if len(cuts) == windows or whole or len(ids) > _SEARCH * window * windows + first:
            _report_unscored(len(cuts), data, f"windows of {window} tokens")
            return _text_corpus(_evenly(cuts, data.windows)[::-1], tokenizer, None)
        size *= 2


def _report_unscored(found: int, data: Data, what: str) -> None:
    require(found, f"{data.source} has no unscored {what} left to calibrate on. {_OWN_TEXT}, or lower data.windows.")
    if found < data.windows:
        log.warning("%s has only %d unscored %s to calibrate on, not %d.", data.source, found, what, data.windows)


def _text_corpus(cuts: list[list[int]], tokenizer: Tokenizer, score_from: int | None) -> Corpus:
    bos = added_bos(tokenizer)
    tokens = chain.from_iterable(cuts)
    texts = (decode(tokenizer, ids) for ids in iter(lambda: list(islice(tokens, _DECODED)), []))
    return Corpus(tuple(text_window(ids, bos, score_from) for ids in cuts), hash_text(texts))


def _holds_conversations(path: Path, data: Data) -> bool:
    if data.name != "chat" or path.suffix.lower() not in (*JSONL_SUFFIXES, data.file.suffix.lower()):
        return False
    return any((data.field or "messages") in record for _, record in islice(json_lines(path), 1))


def _chat_reader(data: Data, tokenizer: Tokenizer) -> ChatReader:
    return ChatReader(Template(tokenizer), data.field or "messages", data.window, data.score_from or 0, data.keep)


def _first_conversations(data: Data, tokenizer: Tokenizer, group: str) -> Corpus:
    reader = _chat_reader(data, tokenizer)
    try:
        found = (reader.window(record, where) for where, record in json_lines(data.file))
        corpus = _chat_corpus(found, data, tokenizer, group)
    finally:  # the notes may be why nothing is left to score
        places = {note: at[0] + f" and {len(at) - 1} more" * (len(at) > 1) for note, at in reader.notes.items()}
        notes = _warn([Remark(note.code, f"{place}: {note.text}") for note, place in places.items()])
    return replace(corpus, remarks=(*notes, *corpus.remarks))


def _chat_corpus(found: Iterable[Window], data: Data, tokenizer: Tokenizer, group: str) -> Corpus:
    path, windows = data.path, data.windows
    kept, skipped, tokens = [], 0, 0
    for conversation in found:
        if len(conversation.scored):
            kept.append(conversation)
            _check_size(tokens := tokens + len(conversation.ids), data.source, group)
        else:
            skipped += 1
        if len(kept) == windows:
            break
    require(
        kept,
        f"No conversation in {path} has a token to score within {group}.window. "
        f"Raise {group}.window, set data.keep=end, or check that replies have the role 'assistant'.",
    )
    fix = " data.keep=end keeps a long one's last reply." * (data.keep == "start")
    remark = f"Skipped {skipped} conversations of {path} with no assistant token within {group}.window.{fix}"
    remarks = _warn([Remark("conversations_skipped", remark)] if skipped else [])
    if len(kept) < windows:
        log.warning("%s fills only %d of the %d windows asked for.", path, len(kept), windows)
    text_hash = hash_text(decode(tokenizer, window.ids.tolist()) for window in kept)
    return Corpus(tuple(kept), text_hash, independent=True, remarks=remarks)


def _last_conversations(data: Data, tokenizer: Tokenizer, seen: ScoredText) -> Corpus:
    reader, size = _chat_reader(data, tokenizer), 8 * data.window * data.windows
    while True:
        start = max(0, data.file.stat().st_size - size)
        records = list(json_lines(data.file, start))
        found = (reader.window(record, where) for where, record in reversed(records))
        unscored = (window for window in found if len(window.scored) and not seen.shared(window.ids))
        kept = list(islice(unscored, data.windows))
        if len(kept) == data.windows or start == 0 or len(records) > _SEARCH * data.windows:
            _report_unscored(len(kept), data, "conversations")
            return _chat_corpus(reversed(kept), replace(data, windows=len(kept)), tokenizer, "calibration")
        size *= 2
