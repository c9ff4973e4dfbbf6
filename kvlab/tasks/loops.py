"""Whether a text has fallen into a loop."""

from collections.abc import Sequence

_REPEATS, _FEWEST_TOKENS = 3, 16


def loops(text: Sequence[int]) -> bool:
    """Whether these tokens end in one passage three times over or more, which fills at least 16 of them."""
    for period in range(1, len(text) // _REPEATS + 1):
        size = max(_REPEATS * period, _FEWEST_TOKENS)
        if size <= len(text) and text[-size:-period] == text[period - size :]:
            return True
    return False
