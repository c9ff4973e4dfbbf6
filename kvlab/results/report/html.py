"""What report.html says about each protocol. Its layout is templates/report.html."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from kvlab import __version__
from kvlab.results.ranking import Ranking, Row, notes
from kvlab.results.report import cells, tasks
from kvlab.results.report.markup import render
from kvlab.results.report.plots import Drawn
from kvlab.results.tables import CONTEXTS, SCHEMAS

KL_LIMITS = (0.001, 0.003, 0.01, 0.03, 0.1)
_FRONTS = ("kl_vs_bits", "error_vs_bits")
_WORST_JOBS, _WORST_TOKENS, _CONTEXT = 4, 5, 16
_MOST_ROWS, _MOST_LETTERS = 100, 600


@dataclass(frozen=True)
class Choice:
    """The smallest policy under each of some KL limits, or None, and what keeps that from being certain."""

    limits: list[str]
    row: Row | None
    caveats: list[str]


@dataclass(frozen=True)
class Token:
    """A badly predicted token, and the scored text before it."""

    window: int
    position: int
    context: str
    text: str
    kl: float
    chance_ref: float
    chance: float


@dataclass(frozen=True)
class Listing:
    """A table of text, with as many `rows` of its `total` as are shown."""

    name: str
    headings: list[str]
    rows: list[list[str]]
    total: int


def report_html(rankings: Sequence[Ranking], failures: Sequence[Row], drawn: Sequence[Drawn]) -> str:
    sections = []
    for ranking in rankings:
        plots = [one for one in drawn if one.ranking is ranking]
        sections.append(
            {
                "ranking": ranking,
                "front": [one for one in plots if one.plot.name in _FRONTS],
                "plots": [one for one in plots if one.plot.name not in _FRONTS],
                "choices": choices(ranking),
                "notes": {
                    "Remarks": notes(ranking.rows, "remarks"),
                    "Engine checks": notes(ranking.rows, "engine_checked"),
                },
                "worst": worst_tokens(ranking),
                "found": tasks.found_by_length(ranking),
                "texts": tasks.texts(ranking),
                "memory": memory(ranking),
                "listings": _other_tables(ranking),
            }
        )
    return render(
        "report.html",
        sections=sections,
        failures=failures,
        version=__version__,
        embed=lambda one: "data:image/png;base64," + base64.b64encode(one.content).decode(),
    )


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
            found.append(Choice([text], row, _caveats(ranking, row, limit) if row else []))
    return found


def _caveats(ranking: Ranking, row: Row, limit: float) -> list[str]:
    caveats = [f"Its interval reaches past {limit:.3g}."] if row["kl_high"] > limit else []
    others = sorted((other for other in ranking.rows if other is not row), key=lambda other: other[ranking.bits])
    if ties := [other["name"] for other in others if ranking.tied(row, other)]:
        caveats.append(f"Ties in KL with {cells.who(ties, len(ranking.rows))}.")
    return caveats


def worst_tokens(ranking: Ranking) -> list[tuple[Row, list[Token]]]:
    """For a few jobs along the front, the tokens with the highest KL."""
    lossy = {job for job, tokens in ranking.tokens.items() if tokens["kl"].max() > 0}
    rows = ranking.featured(lossy, _WORST_JOBS)
    table = ranking.folders.read("tokens", jobs=[row["job"] for row in rows]).to_pandas()
    found = []
    for row in rows:
        tokens = table[table["job"] == row["job"]].sort_values(["window", "position"]).reset_index(drop=True)
        found.append((row, [_token(tokens, at) for at in tokens["kl"].nlargest(_WORST_TOKENS).index]))
    return found


def _token(tokens: pd.DataFrame, at: int) -> Token:
    *before, token = tokens.iloc[max(0, at - _CONTEXT) : at + 1].to_dict("records")
    *context, text = (
        row["token_text"].replace("\n", "↵") if isinstance(row["token_text"], str) else f"[{row['token_id']}]"
        for row in (*before, token)
        if row["window"] == token["window"]
    )
    chances = math.exp(-token["nll_ref"]), math.exp(-token["nll"])
    return Token(token["window"], token["position"], "".join(context), text, token["kl"], *chances)


def memory(ranking: Ranking) -> Listing | None:
    """Gigabytes that one sequence holds at each length, for a 16-bit cache and for each job."""
    rows = [row for row in ranking.rows if any(pd.notna(row[f"bytes_{length}"]) for length in CONTEXTS)]
    if not rows:
        return None

    def line(name: str, row: Row, prefix: str) -> list[str]:
        held, exact = row[f"{prefix}_{CONTEXTS[-1]}"], row[f"exact_bytes_{CONTEXTS[-1]}"]
        ratio = f"{exact / held:.2f}x" if held > 0 and exact > 0 else ""
        return [name, *(cells.number(row[f"{prefix}_{length}"] / 1e9) for length in CONTEXTS), ratio]

    lines = [line(f"{row['rank']}. {row['name']}{' (declared)' * row['declared']}", row, "bytes") for row in rows]
    exact = line("16-bit cache", rows[0], "exact_bytes")
    headings = ["policy", *(f"GB at {length}" for length in CONTEXTS), f"compression at {CONTEXTS[-1]}"]
    return Listing("memory", headings, [exact, *lines] if any(exact[1:]) else lines, len(lines))


def _other_tables(ranking: Ranking) -> list[Listing]:
    names = {row["job"]: row["name"] for row in ranking.rows}
    listings = []
    for name in ranking.folders.table_names:
        if name in SCHEMAS:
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
    text = "" if value is None else str(value)
    return text if len(text) <= _MOST_LETTERS else text[:_MOST_LETTERS] + "…"
