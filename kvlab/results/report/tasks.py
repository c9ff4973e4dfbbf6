"""The tables of runner=retrieval and runner=generate as people read them, for the terminal and the report."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import takewhile

import pandas as pd

from kvlab.results.ranking import Ranking, Row

UNQUANTIZED = "unquantized"
_MOST_JOBS, _MOST_PROMPTS, _PROMPT_LETTERS = 8, 6, 200


@dataclass(frozen=True)
class Pair:
    """Two texts for one prompt: what they share, and how each goes on."""

    prompt: str
    shared: str
    rest_ref: str
    rest: str


def found_by_length(ranking: Ranking) -> list[list[str]]:
    """Two rows of headings, task and length; then the answers found by the unquantized model and by each job."""
    jobs = ranking.by_job("retrieval")
    if not jobs:
        return []

    def counts(answers: pd.DataFrame, column: str) -> list[str]:
        return [f"{rows[column].sum()}/{len(rows)}" for _, rows in answers.groupby(["task", "length"])]

    first = next(iter(jobs.values()))
    places = first.groupby(["task", "length"], as_index=False).size()
    return [
        ["task", *places["task"]],
        ["tokens", *map(str, places["length"])],
        [UNQUANTIZED, *counts(first, "exact_match_ref")],
        *(
            [f"{row['rank']}. {row['name']}", *counts(jobs[row["job"]], "exact_match")]
            for row in ranking.rows
            if row["job"] in jobs
        ),
    ]


def texts(ranking: Ranking, only: Container[str] | None = None) -> list[tuple[Row, list[Pair]]]:
    """For a few jobs along the front, the texts that leave the unquantized model's soonest."""
    jobs = {job: rows for job, rows in ranking.by_job("generations").items() if only is None or job in only}
    found = []
    for row in ranking.featured(jobs, _MOST_JOBS):
        soonest = jobs[row["job"]].sort_values(["same_text", "first_difference", "window"]).head(_MOST_PROMPTS)
        found.append((row, list(map(_pair, soonest["prompt"], soonest["text_ref"], soonest["text"]))))
    return found


def _pair(prompt: str, reference: str, text: str) -> Pair:
    shared = sum(takewhile(bool, map(str.__eq__, reference, text)))
    ending = prompt if len(prompt) <= _PROMPT_LETTERS else "…" + prompt[-_PROMPT_LETTERS:]
    return Pair(ending, text[:shared], reference[shared:], text[shared:])
