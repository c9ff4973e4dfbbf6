"""How a generated text compares with the unquantized model's. Texts are lists of token ids."""

from collections.abc import Sequence

_GRAM = 4


def compare_texts(reference: Sequence[int], text: Sequence[int]) -> dict[str, float]:
    """`first_difference` counts the tokens before the first that differs, which is all of them if none does."""
    same = [a == b for a, b in zip(reference, text, strict=False)]
    return {
        "same_text": list(reference) == list(text),
        "first_difference": [*same, False].index(False),
        "agreement": sum(same) / max(len(reference), len(text)),
        "repetition": repetition(text),
        "repetition_ref": repetition(reference),
    }


def repetition(text: Sequence[int]) -> float:
    """The share of the text's 4-grams that it has held before."""
    grams = [tuple(text[start : start + _GRAM]) for start in range(len(text) - _GRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
