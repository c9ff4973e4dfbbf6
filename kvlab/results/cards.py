"""A model's card: the suite's jobs on one model, in one size, with a line for each policy."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from kvlab.metrics.verdict import limit_of
from kvlab.results.folders import Row, records
from kvlab.results.labels import overrides_under, short_labels, without_overrides
from kvlab.results.ranking import Ranking

TEXTS, LOOKUPS = ("prose", "code"), ("short", "long")
PARTS = (*TEXTS, *LOOKUPS, "generation")
_SIZES = ("experiment=", "suite.short", "suite.long", "suite.new_tokens", "suite.limit")
_OF_THE_CARD = ("runner=", "model=", "model.", *_SIZES)  # so these are in no line's name
_INCOMPLETE = "Some of its rows are missing. Run the command again."


@dataclass(frozen=True)
class Line:
    """A policy's summary row for each of `PARTS`."""

    name: str
    parts: dict[str, Row]

    def __getitem__(self, part: str) -> Row:
        return self.parts[part]


@dataclass(frozen=True)
class Card:
    """`lines` were asked the same things, and come largest first. `absent` has each other job's row and its cause.

    `rankings` has the ranking in which each part's rows lie, and `settings` what the names leave out.
    """

    model: str
    lines: Sequence[Line] = ()
    rankings: dict[str, Ranking] = field(default_factory=dict)
    settings: Sequence[str] = ()
    absent: list[tuple[Row, str]] = field(default_factory=list)

    def rows(self, part: str) -> list[Row]:
        return [line[part] for line in self.lines]

    def length(self, part: str) -> int:
        """The tokens in a prompt of one of `LOOKUPS`."""
        return int(max(row["task_length"] for row in self.rows(part)))

    def prompts(self, part: str) -> tuple[int, int]:
        """The fewest and the most prompts that a policy was asked in one of `LOOKUPS`."""
        counts = [int(row["task_contexts"]) for row in self.rows(part)]
        return min(counts), max(counts)

    @property
    def limit(self) -> float:
        return limit_of(self.lines[0]["short"])

    @property
    def dtype(self) -> str:
        return str(self.lines[0]["prose"]["dtype"])

    @property
    def jobs(self) -> list[str]:
        return [row["job"] for row in (*self.rows("prose"), *(row for row, _ in self.absent))]


def on_card(row: Row) -> bool:
    return bool(row["runner"] == "suite")


def off_cards(rankings: Sequence[Ranking]) -> list[Ranking]:
    """The rankings that hold some job which no card shows."""
    return [ranking for ranking in rankings if not all(map(on_card, records(ranking.jobs)))]


def cards(rankings: Sequence[Ranking], failures: Sequence[Row] = ()) -> list[Card]:
    """A card for each model and size of the suite, by model, and the smallest size first."""
    home, jobs = {}, defaultdict[str, dict[str, Row]](dict)
    for ranking in rankings:
        for row in filter(on_card, records(ranking.jobs)):
            home[row["job"]] = ranking
            jobs[row["job"].partition("-")[0]][row["part"]] = row
    alike, absent = defaultdict(list), []
    for parts in jobs.values():
        if parts.keys() == set(PARTS):
            alike[(limit_of(parts["short"]), *(parts[part]["protocol"] for part in PARTS))].append(parts)
        else:  # a policy that does not fit the model has one row, with no part
            row = next(iter(parts.values()))
            absent.append((row, _INCOMPLETE if row["part"] else " ".join(row["remarks"].splitlines()[:1])))
    absent += [
        (row, f"It failed: {row['error'].strip() or 'no error was recorded'}") for row in filter(on_card, failures)
    ]
    found = [_card(group, home) for group in alike.values()]
    found.sort(key=lambda card: [(card.length(part), card.prompts(part)[1]) for part in reversed(LOOKUPS)])
    for row, cause in absent:
        if not any(card.model == row["model"] for card in found):
            found.append(Card(row["model"]))
        card = min((card for card in found if card.model == row["model"]), key=lambda card: len(_unlike(card, row)))
        card.absent.append((row | {"name": _absent_name(card, row)}, cause))
    return sorted(found, key=lambda card: card.model.lower())


def by_name(found: Sequence[Card]) -> dict[str, Card]:
    """The cards that have lines, by their models' names, whole only where needed. A name that repeats is numbered."""
    tails = {card.model: card.model.rstrip("/").rpartition("/")[2] for card in found if card.lines}
    named, uses, models = {}, Counter[str](), Counter(tails.values())
    for card in (card for card in found if card.lines):
        uses[name := tails[card.model] if models[tails[card.model]] == 1 else card.model] += 1
        named[name if uses[name] == 1 else f"{name} ({uses[name]})"] = card
    return named


def _card(jobs: list[dict[str, Row]], home: dict[str, Ranking]) -> Card:
    jobs = sorted(jobs, key=lambda parts: (-parts["long"]["bits_per_value"], parts["prose"]["label"]))
    rows = [without_overrides(parts["prose"], _OF_THE_CARD) for parts in jobs]
    names, settings = short_labels(pd.DataFrame([_told_apart(row, rows) for row in rows]))
    if (text := rows[0]["data"]) != "builtin":
        settings.append(f"The prose is {text}.")
    rankings = {part: home[row["job"]] for part, row in jobs[0].items()}
    return Card(jobs[0]["prose"]["model"], list(map(Line, names, jobs)), rankings, settings)


def _told_apart(row: Row, rows: Sequence[Row]) -> Row:
    """Where a policy has several lines, as after a rerun with more prompts, the labels say how the commands differ."""
    own, *alike = (set(overrides_under("", job["overrides"])) for job in (row, *rows) if job["label"] == row["label"])
    return row | {"label": " ".join([row["label"], *sorted(own - set.intersection(*alike))])}


def _unlike(card: Card, row: Row) -> set[str]:
    """The overrides in which a job differs from all of a card's lines. A job without a protocol is placed by these."""
    own, *others = (set(overrides_under("", job["overrides"])) for job in (row, *card.rows("prose")))
    return own ^ set.intersection(*others) if others else set()


def _absent_name(card: Card, row: Row) -> str:
    """A line's name, with any sizes that are not the card's, as when a job failed and then ran at a smaller size."""
    sizes = _unlike(card, row).intersection(overrides_under(_SIZES, row["overrides"]))
    return " ".join([without_overrides(row, _OF_THE_CARD)["label"], *sorted(sizes)])
