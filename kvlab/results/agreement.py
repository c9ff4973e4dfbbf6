"""Whether policies come in the same order on two cards, or in two parts of one card."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from math import comb
from typing import Literal

import pandas as pd

from kvlab.metrics.answers import shared_answers
from kvlab.metrics.table import METRICS
from kvlab.metrics.verdict import evidence_flaw
from kvlab.results.cards import Card
from kvlab.results.folders import Row
from kvlab.results.paired import difference, same_tokens, score_difference
from kvlab.results.ranking import Ranking

Pair = tuple[str, str]  # the names of a better policy and of a worse one
_FEWEST_RANKED = 3


@dataclass(frozen=True)
class Order:
    """Each policy's loss in one part of a card, and the pairs whose order a 95% interval proves."""

    losses: Mapping[str, float]
    proven: frozenset[Pair]


@dataclass(frozen=True)
class Agreement:
    """Counts of pairs of policies: two orders both prove `same` alike and `reversed` opposite. The rest are `open`."""

    correlation: float | None  # Spearman's, of the losses as measured
    same: int
    reversed: int
    open: int


def order(card: Card, part: str, measure: Literal["kl", "task_drop"] = "kl") -> Order:
    """The policies by their `measure` in one part. A policy whose figure shows nothing is left out."""
    rows = {line.name: line[part] for line in card.lines}
    rows = {name: row for name, row in rows.items() if not (row["unread"] if measure == "kl" else evidence_flaw(row))}
    proven = set()
    for a, b in combinations(rows, 2):
        if sign := _sign(card.rankings[part], rows[a], rows[b], measure):
            proven.add((a, b) if sign < 0 else (b, a))
    return Order({name: row[measure] for name, row in rows.items()}, frozenset(proven))


def agreement(first: Order, second: Order) -> Agreement:
    # Rounding hides the order in which equal scores were summed.
    ranks = pd.DataFrame({"first": first.losses, "second": second.losses}, dtype=float).dropna().round(12).rank()
    varied = len(ranks) >= _FEWEST_RANKED and (ranks.nunique() > 1).all()
    correlation = float(ranks["first"].corr(ranks["second"])) if varied else None
    same, opposite = len(first.proven & second.proven), sum((b, a) in second.proven for a, b in first.proven)
    return Agreement(correlation, same, opposite, comb(len(ranks), 2) - same - opposite)


def _sign(ranking: Ranking, a: Row, b: Row, measure: str) -> int:
    """-1 if `a` is proven to lose less than `b`, 1 if more, and 0 if neither their intervals nor pairing tell."""
    low, high = METRICS[measure].interval
    if a[high] < b[low] or b[high] < a[low]:
        return -1 if a[high] < b[low] else 1
    tables = ranking.tokens if measure == "kl" else ranking.answers
    first, second = tables.get(a["job"]), tables.get(b["job"])
    if first is None or second is None:
        return 0
    if measure == "kl":
        # A job stops drawing prompts once its verdict is settled, so the two are paired on those that both have.
        first, second = first[first["window"].isin(second["window"])], second[second["window"].isin(first["window"])]
        if not same_tokens(first, second):
            return 0
        gap = difference(first, second, "kl", "window" in (a["resample"], b["resample"]))
    else:
        gap = score_difference(*shared_answers(second, first))  # a higher score is a lower loss
    return int(gap.low > 0) - int(gap.high < 0)
