"""A ranking as a LaTeX table."""

import pandas as pd

from kvlab.results.ranking import Ranking
from kvlab.results.report import cells

_ESCAPES = str.maketrans(
    {
        **{letter: f"\\{letter}" for letter in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # Straight after a row's end or a rule, LaTeX would read these as part of that command.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)
_MARKS = {"*": r"\ast", "d": r"\dagger", "=": "="}


def latex_table(ranking: Ranking) -> str:
    """A `tabular` for the booktabs package, after comments that give its protocol and marks."""
    names = [_escape(row["name"]) + _superscript(cells.marks(row)) for row in ranking.rows]
    columns = {_escape(heading): list(map(_escape, own)) for heading, own in cells.columns(ranking.rows).items()}
    alignment = "l" + "".join("l" if heading == "runs on" else "r" for heading in columns)
    legend = (f"% {_superscript(mark)} {meaning}" for mark, meaning in cells.legend(ranking).items())
    facts = [f"% {fact}" for fact in cells.order(ranking)] if "drop" in columns else []
    table = pd.DataFrame({"policy": names, **columns}).to_latex(index=False, column_format=alignment, escape=False)
    return "\n".join([f"% {' '.join(ranking.title.split())}", *facts, *legend, table])


def _escape(text: str) -> str:
    return " ".join(text.split()).translate(_ESCAPES)


def _superscript(marks: str) -> str:
    return f"$^{{{' '.join(_MARKS[mark] for mark in marks)}}}$" if marks else ""
