"""What report.html says about each protocol. Its layout is templates/report.html."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kvlab import __version__
from kvlab.metrics.table import CONTEXTS
from kvlab.results.cards import cards, off_cards
from kvlab.results.folders import Row
from kvlab.results.ranking import Ranking, notes
from kvlab.results.report import cells, simulated, tasks
from kvlab.results.report.markup import render
from kvlab.results.report.plots import Drawn
from kvlab.results.tables import SCHEMAS

KL_LIMITS = (0.001, 0.003, 0.01, 0.03, 0.1)
_FRONTS, _TASK_FRONTS = ("kl_vs_bits", "error_vs_bits"), ("task_score_vs_bits", "kl_vs_task_drop")
_WORST_JOBS, _WORST_TOKENS, _CONTEXT = 4, 5, 16
_MOST_ROWS, _MOST_LETTERS = 100, 600


@dataclass(frozen=True)
class Choice:
    """The smallest policy under each of some KL limits, or None, and what keeps that from being certain."""

    limits: list[str]
    row: Row | None
    caveat: str


@dataclass(frozen=True)
class Listing:
    """A table of text, with as many `rows` of its `total` as are shown."""

    name: str
    headings: list[str]
    rows: list[list[str]]
    total: int


def report_html(rankings: Sequence[Ranking], failures: Sequence[Row], drawn: Sequence[Drawn]) -> str:
    return render(
        "report.html",
        cards=cards(rankings, failures),
        off_cards=off_cards(rankings),
        sections=[_section(ranking, [plot for plot in drawn if plot.ranking is ranking]) for ranking in rankings],
        by_length=[plot for plot in drawn if plot.ranking is None],
        beside=simulated.beside_simulated(rankings),
        simulated=simulated,
        failures=failures,
        version=__version__,
        embed=lambda plot: "data:image/png;base64," + base64.b64encode(plot.content).decode(),
    )


def _section(ranking: Ranking, plots: list[Drawn]) -> dict[str, object]:
    fronts = _TASK_FRONTS if ranking.by_tasks else _FRONTS
    return {
        "ranking": ranking,
        "front": [drawn for drawn in plots if drawn.plot.name in fronts],
        "plots": [drawn for drawn in plots if drawn.plot.name not in fronts],
        "choices": choices(ranking),
        "notes": notes(ranking.rows),
        "worst": worst_tokens(ranking),
        "found": tasks.found_by_length(ranking),
        "rates": tasks.rates(ranking),
        "changed_calls": tasks.changed_calls(ranking),
        "broken": tasks.broken(ranking),
        "reworded": tasks.reworded(ranking),
        "texts": tasks.texts(ranking),
        "memory": memory(ranking),
        "listings": _other_tables(ranking),
    }


def choices(ranking: Ranking) -> list[Choice]:
    if ranking.measure != "kl":
        return []
    limits = [(limit, f"{limit:g}") for limit in KL_LIMITS]
    if ranking.yardstick:
        limits.append((ranking.yardstick, f"{cells.number(ranking.yardstick)} (bf16)"))
    found: list[Choice] = []
    for limit, text in sorted(limits):
        row = ranking.smallest_under(limit)
        if found and found[-1].row is row:
            found[-1].limits.append(text)
        else:
            found.append(Choice([text], row, _caveat(ranking, row) if row else ""))
    return found


def _caveat(ranking: Ranking, row: Row) -> str:
    others = sorted((other for other in ranking.rows if other is not row), key=lambda other: other[ranking.bits])
    ties = [other["name"] for other in others if ranking.tied(row, other)]
    return f"No proven difference in KL from {cells.who(ties, len(ranking.rows))}." if ties else ""


def worst_tokens(ranking: Ranking) -> list[tuple[Row, list[Any]]]:
    """For a few jobs along the front, the tokens with the highest KL."""
    lossy = {job for job, tokens in ranking.tokens.items() if tokens["kl"].max() > 0}
    rows = ranking.featured(lossy, _WORST_JOBS)
    tables = ranking.folders.by_job("tokens", [row["job"] for row in rows])
    return [(row, _worst(tables[row["job"]])) for row in rows]


def _worst(tokens: pd.DataFrame) -> list[Any]:
    """The tokens with the highest KL, each with its `text`, scored `context`, `chance_ref` and `chance`."""
    tokens = tokens.sort_values(["window", "position"], ignore_index=True)
    texts = tokens["token_text"].fillna(tokens["token_id"].map("[{}]".format)).str.replace("\n", "↵")
    worst = tokens.assign(text=texts).nlargest(_WORST_TOKENS, "kl")
    before = [texts[tokens["window"] == tokens["window"][at]].loc[at - _CONTEXT : at - 1] for at in worst.index]
    worst = worst.assign(chance_ref=np.exp(-worst["nll_ref"]), chance=np.exp(-worst["nll"]))
    return list(worst.assign(context=list(map("".join, before))).itertuples())


def memory(ranking: Ranking) -> Listing | None:
    """Gigabytes that one sequence holds at each length, for a 16-bit cache and for each job."""
    rows = [row for row in ranking.rows if any(pd.notna(row[f"bytes_{length}"]) for length in CONTEXTS)]
    if not rows:
        return None

    longest = list(CONTEXTS)[-1]

    def line(name: str, row: Row, prefix: str) -> list[str]:
        held, exact = row[f"{prefix}_{longest}"], row[f"exact_bytes_{longest}"]
        ratio = f"{exact / held:.2f}x" if held > 0 and exact > 0 else ""
        return [name, *(cells.number(row[f"{prefix}_{length}"] / 1e9) for length in CONTEXTS), ratio]

    lines = [line(cells.numbered(row) + " (declared)" * row["declared"], row, "bytes") for row in rows]
    exact = line("16-bit cache", rows[0], "exact_bytes")
    headings = ["policy", *(f"GB at {length}" for length in CONTEXTS), f"compression at {longest}"]
    return Listing("memory", headings, [exact, *lines] if any(exact[1:]) else lines, len(lines))


def _other_tables(ranking: Ranking) -> list[Listing]:
    names = {row["job"]: row["name"] for row in ranking.rows}
    listings = []
    for name in ranking.folders.table_names:
        if name in (*SCHEMAS, "tasks", "plan", "not_offered"):
            continue
        table = ranking.folders.read(name, jobs=list(names))
        shown = [column for column in table.column_names if table[column].null_count < len(table)]
        rows = [
            [names[row["job"]], *(_cell(row[column]) for column in shown[1:])]
            for row in table.slice(0, _MOST_ROWS).to_pylist()
        ]
        if rows:
            listings.append(Listing(name, shown, rows, len(table)))
    return listings


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else cells.number(value, 4)
    return "" if value is None else tasks.start(str(value), _MOST_LETTERS)
