"""The columns of a ranking as people read them, shared by the terminal, the report and LaTeX."""

import math
from collections.abc import Callable, Sequence

import pandas as pd

from kvlab.results.ranking import MEASURES, Ranking, Row


def number(value: float, digits: int = 3) -> str:
    """`digits` significant figures, with an exponent only for the very small and the very large."""
    if pd.isna(value):
        return ""
    if value == 0 or math.isinf(value):
        return f"{value:g}"
    scientific = f"{value:.{digits - 1}e}"
    mantissa, exponent = scientific.split("e")
    if -4 <= int(exponent) < 6:
        return f"{value:.{max(0, digits - 1 - int(exponent))}f}"
    return f"{mantissa}e{int(exponent)}"


def size(count: float) -> str:
    """Bytes in decimal units."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{number(count / scale)} {unit}"
    return f"{count:.0f} B"


def _drift(value: float) -> str:
    return f"{value:+.2%}" if value < 10 else f"x{number(value + 1)}"


def shorten(text: str, width: int) -> str:
    """Cut from the middle, since the labels of a sweep differ at their ends."""
    if len(text) <= width:
        return text
    head = (width - 2) // 3
    return f"{text[:head]}..{text[head + 2 - width :]}"


def count(amount: int, noun: str) -> str:
    return f"{amount} {noun}{'' if amount == 1 else 's'}"


# By heading, the summary's columns and how to show them.
_COLUMNS: dict[str, tuple[list[str], Callable[..., str]]] = {
    "bits": (["bits_per_value"], "{:.2f}".format),
    "stored": (["stored_bits_per_value"], "{:.2f}".format),
    "tables": (["table_bytes"], lambda held: size(held) if held else ""),
    "task (ref)": (["task_score", "task_score_ref"], "{:.1%} ({:.1%})".format),
    "drop": (["task_drop"], lambda drop: f"{100 * drop:z.1f}"),
    "drop interval": (["task_drop_low", "task_drop_high"], lambda low, high: f"{100 * low:z.1f}..{100 * high:z.1f}"),
    "verdict": (["verdict"], str),
    "KL": (["kl"], number),
    "95% interval": (["kl_low", "kl_high"], lambda low, high: f"{number(low)}..{number(high)}"),
    "ppl drift": (["ppl_drift"], _drift),
    "top-1": (["top1_agreement"], "{:.1%}".format),
    "found (ref)": (["exact_match", "exact_match_ref"], "{:.0%} ({:.0%})".format),
    "log p (ref)": (["answer_logprob", "answer_logprob_ref"], "{:.2f} ({:.2f})".format),
    "same for": (["first_difference"], "{:.1f}".format),
    "agree": (["agreement"], "{:.0%}".format),
    "repeats (ref)": (["repetition", "repetition_ref"], "{:.0%} ({:.0%})".format),
    "attn err": (["attention_error"], number),
    "page err": (["quant_error"], number),
    "runs on": (["runs_on"], str),
}


def _cell(row: Row, keys: list[str], show: Callable[..., str]) -> str:
    return "" if any(pd.isna(row[key]) for key in keys) else show(*(row[key] for key in keys))


def columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """The cells under each heading, leaving out the columns that no row fills."""
    # The task score of runner=retrieval is its exact match.
    rows = [row if pd.isna(row["task_score"]) else {**row, "exact_match": None} for row in rows]
    cells = {heading: [_cell(row, *how) for row in rows] for heading, how in _COLUMNS.items()}
    return {heading: column for heading, column in cells.items() if any(column)}


def place(row: Row) -> str:
    """A job's rank, or a dash if it has none."""
    return "-" if row["unread"] else str(row["rank"])


def marks(row: Row) -> str:
    return "*" * row["pareto"] + "d" * row["declared"] + "u" * bool(row["unread"]) + "=" * row["tie"]


def legend(ranking: Ranking) -> dict[str, str]:
    """What the marks in use in `ranking` mean."""
    meanings = {
        "*": f"on the Pareto front of {MEASURES.get(ranking.measure or '')} against bits",
        "d": "bits declared by its codec, not counted: kept off the front",
        "u": "not ranked, as no query read one of its codecs",
        "=": f"no proven difference in {'task score' if ranking.by_tasks else 'KL'} from the row above",
    }
    used = "".join(map(marks, ranking.rows))
    return {mark: meaning for mark, meaning in meanings.items() if mark in used}


def order(ranking: Ranking) -> list[str]:
    """Sentences on how to read the table of `ranking`."""
    facts = [f"Best first, by {MEASURES[ranking.measure]}{', then KL' * ranking.by_tasks}."] if ranking.measure else []
    if ranking.jobs["task_drop"].notna().any():
        facts.append("The drop from the unquantized model's task score (ref) is in points.")
    if ranking.by_tasks and not ranking.perplexity:
        facts.append("KL is along the answers, and does not compare with a KL on text.")
    return facts


def who(names: Sequence[str], total: int) -> str:
    """The jobs that a note is about, in a few words."""
    if len(names) == total > 1:
        return "all jobs"
    names = list(dict.fromkeys(names))
    return "; ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
