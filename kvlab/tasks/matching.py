"""Finding an expected answer in a reply, as whole words and numbers."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal

_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")
# Thai, Lao, Japanese and Chinese put no spaces between words, nor does Korean before a particle. They go by character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3"
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # accents and Indic vowel signs, which \w leaves out
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])"
_WORD = rf"[{_UNSPACED}]|{_LETTER}+(?:(?:_|'(?=t\b)|(?<=\d)[.:/](?=\d)){_LETTER}+)*"
# A hyphen after a word or a number is no sign. Digits with a leading zero are an id, which is a word.
_NUMBER = (
    rf"(?P<sign>(?<!{_LETTER})(?<![-)%])-)?(?P<currency>[$€£¥])?"
    r"(?P<digits>(?>(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|[1-9]\d*|0)(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3})?))"
    rf"(?!{_LETTER}|_{_LETTER}|[.:/]\d)"
)
_PIECE = re.compile(rf"{_NUMBER}|{_WORD}|\S")
_ITEM = re.compile(r"(?:^|(?<=[.:!?] ))[ \t#*(]*(?P<step>step )?(?P<number>\d{1,3})[.):]\**[ \t]+(?=\S)", re.I | re.M)
_SEQUELS = "\0", "\0\n2. \0"  # any text, and one that makes a list of a "1." that has gone before


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_STRAIGHT)


def _pieces(text: str) -> list[str | Decimal]:
    """The words, numbers and signs of `text`. Numbers are equal by value, so 1,250 is 1250.0."""
    pieces: list[str | Decimal] = []
    for found in _PIECE.finditer(text):
        if found["digits"]:
            pieces += [*(found["currency"] or ""), Decimal((found["sign"] or "") + found["digits"].replace(",", ""))]
        else:
            pieces.append(found[0])
    return pieces


def _without_numbering(text: str) -> str:
    """`text` without the numbers of its steps, and of the items of any list that counts 1, 2 and so on."""
    items: list[re.Match[str]] = []
    run: list[re.Match[str]] = []
    for found in _ITEM.finditer(text):
        number = int(found["number"])
        if number in (1, len(run) + 1):
            run = [*run[: number - 1], found]
            items += run if number == 2 else [found] * (number > 2)
        items += [found] * bool(found["step"])
    starts = {item.start() for item in items}
    return _ITEM.sub(lambda found: " " if found.start() in starts else found[0], text)


def holds(text: str, answer: str) -> bool:
    """Whether `answer` stands in `text`. One letter keeps its case, or the choice A would be found in any sentence."""
    text, answer = _normalized(text), _normalized(answer).strip()
    if not (len(answer) == 1 and answer.isalpha()):
        text, answer = text.casefold(), answer.casefold()
    wanted = _pieces(answer)
    pieces = _pieces(_without_numbering(text) if len(wanted) == 1 else text)
    return any(pieces[at : at + len(wanted)] == wanted for at, piece in enumerate(pieces) if piece == wanted[0])


def holds_for_good(start: str, answer: str) -> bool:
    """Whether every reply that begins with `start` holds `answer`. Its last word may yet grow, as 500 into 500.25."""
    unfinished = start.rsplit(maxsplit=1)[-1] if start[-1:].strip() else ""
    return all(holds(start.removesuffix(unfinished) + sequel, answer) for sequel in _SEQUELS)


def words(text: str) -> list[str]:
    return re.findall(_WORD, _normalized(text).casefold())


def word_overlap(text: str, expected: str) -> float:
    """F1 over the words of both."""
    ours, theirs = Counter(words(text)), Counter(words(expected))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if theirs else float(text == expected)
