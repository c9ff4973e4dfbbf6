"""Windows of tokens, and which of their queries are scored."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvlab.errors import require
from kvlab.remarks import Remark


@dataclass(frozen=True)
class Window:
    """One sequence. The query at each position `p` of `scored` predicts `ids[p + 1]`."""

    ids: Tensor  # [tokens] int64
    scored: Tensor  # [scored] int64, ascending


@dataclass(frozen=True)
class Corpus:
    """The windows of one run. Conversations differ in length; windows of running text do not."""

    windows: tuple[Window, ...]
    text_hash: str  # sha256 of the text that the windows hold
    independent: bool = False  # windows are separate samples, so intervals resample whole windows
    remarks: tuple[Remark, ...] = ()
    mixed: int = 0  # the number of windows at the start that come from the calibration mix
    records: range = range(0)  # the numbers of the mix's windows of records


def text_window(ids: list[int], bos: int | None, score_from: int | None) -> Window:
    """A window as llama-perplexity makes it: BOS replaces the first token, and by default the second half is scored."""
    start = len(ids) // 2 if score_from is None else score_from
    return Window(torch.tensor(ids if bos is None else [bos, *ids[1:]]), torch.arange(start, len(ids) - 1))


def hash_text(pieces: Iterable[str]) -> str:
    return hashlib.sha256("".join(pieces).encode()).hexdigest()


def check_split(corpus: Corpus, subject: str) -> None:
    require(
        len(corpus.windows) - corpus.mixed >= 2,
        f"{subject} needs two calibration windows or more, to fit on some and check on others. "
        "Raise calibration.windows, or give calibration.path a longer text.",
    )


def split_windows(corpus: Corpus) -> tuple[Sequence[Window], Sequence[Window]]:
    """The fitting windows, and the checking windows: the last quarter of the user's text, never of the mix."""
    checking = max(1, (len(corpus.windows) - corpus.mixed) // 4)
    return corpus.windows[:-checking], corpus.windows[-checking:]
