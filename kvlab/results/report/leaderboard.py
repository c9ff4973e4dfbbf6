"""Several cards side by side, and how far their orders of the policies agree."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Literal

from kvlab.metrics.verdict import judge, points
from kvlab.results.agreement import Agreement, Order, agreement, order
from kvlab.results.cards import LOOKUPS, TEXTS, Card, Line, by_name
from kvlab.results.report.card import bits, measured
from kvlab.results.report.cells import cell
from kvlab.results.report.page import Block, Column, Page

_FREE_TEXT = (*TEXTS, "generation")
_MEASURES: dict[str, tuple[str, Literal["kl", "task_drop"]]] = {
    "KL on prose": ("prose", "kl"),
    "KL on code": ("code", "kl"),
    "KL on short lookups": ("short", "kl"),
    "KL on long lookups": ("long", "kl"),
    "short lookups lost": ("short", "task_drop"),
    "long lookups lost": ("long", "task_drop"),
}  # One reply has no interval, so it can prove no order.
_WITHIN = (
    ("KL on prose", "KL on code"),
    ("KL on short lookups", "KL on long lookups"),
    ("short lookups lost", "long lookups lost"),
    ("KL on prose", "short lookups lost"),
)
_AGREEMENT = (
    "A cell has Spearman's rank correlation of the policies' losses, and then three counts of pairs of policies: "
    "proven in the same order on both sides, proven in opposite orders, and open. A pair's order is proven where the "
    "two 95% intervals lie apart, or the paired one excludes zero. No correction is made for the number of pairs."
)
_OVERVIEW = "How far the order of the policies carries, as Spearman's rank correlation of their losses:"
Cards = Mapping[str, Card]
Orders = Mapping[tuple[str, str], Order]  # by a card's name and a key of _MEASURES
Agreements = Mapping[str, Mapping[str, Agreement]]  # by a table's column, and then by its row


def leaderboard_page(cards: Sequence[Card]) -> Page:
    """Policies are matched by name. Cards without a line are left out."""
    named = by_name(cards)
    orders = {(name, by): order(card, *what) for name, card in named.items() for by, what in _MEASURES.items()}
    within = {
        f"{a} against {b}": {name: agreement(orders[name, a], orders[name, b]) for name in named} for a, b in _WITHIN
    }
    pairs = [(a, b) for a, b in combinations(named, 2) if named[a].model != named[b].model]
    across = {
        by: {f"{a} and {b}": agreement(orders[a, by], orders[b, by]) for a, b in pairs} for by in _MEASURES if pairs
    }
    overview = [f"Between two models, by {by}: {_in_all(found.values())}" for by, found in across.items()]
    overview += [f"Within a model, {both}: {_in_all(found.values())}" for both, found in within.items()]
    verdicts = "the points of lookups lost, the verdict, and the bits per value at that length"
    reversals = list(_reversals(named, orders))
    settings = [f"{name}. {line}" for name, card in named.items() for line in card.settings]
    blocks = [
        Block(_OVERVIEW, overview),
        Block("What each card measured:", columns=_sizes(named)),
        *[Block("Policies are matched by name, and the names leave out these settings:", settings)] * bool(settings),
        Block(f"Short prompts: {verdicts}.", columns=_by_policy(named, lambda line: _lookups(line, "short"))),
        Block("Long prompts: the same.", columns=_by_policy(named, lambda line: _lookups(line, "long"))),
        Block("KL on prose / on code / on the reply, and the bits on prose:", columns=_by_policy(named, _on_text)),
        Block(
            "KL along the answers to short / long lookups:", columns=_by_policy(named, lambda line: _kls(line, LOOKUPS))
        ),
        Block(f"Agreement within a model. {_AGREEMENT}", columns=_agreements("model", within)),
        *[Block("Agreement between models, in the same form:", columns=_agreements("models", across))] * bool(across),
        Block("Proven reversals:", reversals) if reversals else Block("No reversal is proven."),
    ]
    return Page("The cards side by side", blocks)


def _in_all(found: Collection[Agreement]) -> str:
    known = sorted(one.correlation for one in found if one.correlation is not None)
    span = " to ".join(dict.fromkeys(f"{value:z.2f}" for value in (*known[:1], *known[-1:]))) or "none"
    same, opposite, unproven = (sum(getattr(one, name) for one in found) for name in ("same", "reversed", "open"))
    return f"{span}. Pairs of policies: {same} proven alike, {opposite} reversed, {unproven} open."


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Column]:
    return [Column(("", heading), [row[at] for row in rows], "l") for at, heading in enumerate(headings)]


def _sizes(cards: Cards) -> list[Column]:
    def prompts(card: Card, part: str) -> str:
        counts = " to ".join(map(str, dict.fromkeys(card.prompts(part))))
        fullest = max(card.rows(part), key=lambda row: row["task_contexts"])
        return f"{counts} of {card.length(part)} tokens, {cell(fullest, 'task_score_ref')}"

    def facts(card: Card) -> list[str]:
        scored = " / ".join(cell(card.lines[0][part], "scored_tokens") for part in _FREE_TEXT)
        return [card.dtype, *(prompts(card, part) for part in LOOKUPS), points(card.limit), scored]

    asked = (f"{part} prompts, and lookups found unquantized" for part in LOOKUPS)
    headings = ["model", "dtype", *asked, "limit", "tokens of prose / code / reply"]
    return _table(headings, [[name, *facts(card)] for name, card in cards.items()])


def _by_policy(cards: Cards, show: Callable[[Line], str]) -> list[Column]:
    texts = [{line.name: show(line) for line in card.lines} for card in cards.values()]
    policies = dict.fromkeys(name for column in texts for name in column)
    rows = [[name, *(column.get(name, "not measured") for column in texts)] for name in policies]
    return _table(["policy", *cards], rows)


def _lookups(line: Line, part: str) -> str:
    return f"{measured(line[part], 'task_drop')}, {judge(line[part]).name}, {bits(line[part])}"


def _on_text(line: Line) -> str:
    return f"{_kls(line, _FREE_TEXT)}, {bits(line['prose'])}"


def _kls(line: Line, parts: Sequence[str]) -> str:
    return " / ".join(measured(line[part], "kl") for part in parts)


def _agreements(heading: str, table: Agreements) -> list[Column]:
    names = next(iter(table.values()), ())
    return _table([heading, *table], [[name, *(_counts(column[name]) for column in table.values())] for name in names])


def _counts(found: Agreement) -> str:
    correlation = "none" if found.correlation is None else f"{found.correlation:z.2f}"
    return f"{correlation} ({found.same}, {found.reversed}, {found.open})"


def _reversals(cards: Cards, orders: Orders) -> Iterator[str]:
    for by in _MEASURES:
        for a, b, sides in _opposed({name: orders[name, by] for name in cards}):
            yield f"By {by}, {a} beats {b} on {sides[0]}; the reverse holds on {sides[1]}."
    for name in cards:
        for a, b, sides in _opposed({by: orders[name, by] for by in _MEASURES}):
            yield f"On {name}, {a} beats {b} by {sides[0]}; the reverse holds by {sides[1]}."


def _opposed(orders: Mapping[str, Order]) -> Iterator[tuple[str, str, list[str]]]:
    """Each two policies that `orders` prove both ways round, with the names of the orders on either side."""
    proven = {pair for found in orders.values() for pair in found.proven}
    for a, b in sorted((a, b) for a, b in proven if a < b and (b, a) in proven):
        sides = ([name for name, found in orders.items() if pair in found.proven] for pair in ((a, b), (b, a)))
        yield a, b, list(map(", ".join, sides))
