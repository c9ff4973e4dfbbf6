"""The calibration mix: prose, code and records, so that tables suit more than one kind of text.

Nothing here has the form of a task's prompts, on which a policy is scored.
"""

import importlib
import inspect
import json
import random
import string
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from kvlab.data.overlap import ScoredText
from kvlab.data.public import builtin_text
from kvlab.data.tokenizer import Tokenizer, added_bos, first_tokens
from kvlab.data.windows import Corpus, Window, text_window

_MODULES = ("calendar", "tarfile", "statistics", "configparser", "difflib", "smtplib", "argparse", "zipfile", "pickle")
_SPARE = 4  # this many times the needed text is tokenized, as some of it may be scored
_ROWS = 12


def with_mix(corpus: Corpus, scored: Corpus, tokenizer: Tokenizer, window: int) -> Corpus:
    """`corpus`, preceded by a quarter as many windows of each kind. Windows that repeat `scored` are passed over."""
    seen, bos, per_kind = ScoredText(scored, tokenizer, window), added_bos(tokenizer), -(-len(corpus.windows) // 4)
    added: list[Window] = []
    for text in (_prose(), _code(), _records()):
        ids = first_tokens(tokenizer, text, _SPARE * per_kind * window)
        starts = sorted(range(0, len(ids) - window + 1, window), key=lambda start: start // window % _SPARE)
        cuts = (text_window(ids[start : start + window], bos, None) for start in starts)
        first = len(added)
        added += islice((cut for cut in cuts if not seen.shared(cut.ids)), per_kind)
    return replace(corpus, windows=(*added, *corpus.windows), mixed=len(added), records=range(first, len(added)))


def _prose() -> Iterator[str]:
    """The builtin text from its middle: its start is scored by default, and its end is calibrated on."""
    text = builtin_text()
    yield text[len(text) // 2 :]


def _code() -> Iterator[str]:
    return (inspect.getsource(importlib.import_module(name)) for name in _MODULES)


def _records() -> Iterator[str]:
    """Made-up orders without end, in turn as JSON lines, a table and a log."""
    rng = random.Random(0)

    def word(letters: str, fewest: int, most: int) -> str:
        return "".join(rng.choices(letters, k=rng.randint(fewest, most)))

    for block in count():
        for row in range(_ROWS):
            order = {
                "id": word("0123456789abcdef", 6, 10),
                "user": word(string.ascii_lowercase, 4, 9),
                "total": rng.randrange(10 ** rng.randint(1, 8)),
            }
            if block % 3 == 0:
                yield json.dumps(order) + "\n"
            elif block % 3 == 1:
                yield f"{','.join(order)}\n" * (row == 0) + ",".join(map(str, order.values())) + "\n"
            else:
                yield "{:02}:{:02} GET /{user}/orders/{id} {total} bytes\n".format(block % 24, 5 * row, **order)
