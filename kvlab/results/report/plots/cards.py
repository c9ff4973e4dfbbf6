"""The leaderboard: lookups lost against bits, with a panel for each of the suite's cards."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from kvlab.metrics.verdict import evidence_flaw, judge
from kvlab.results.cards import LOOKUPS, Card, by_name, cards
from kvlab.results.ranking import Ranking
from kvlab.results.report.cells import count, shorten
from kvlab.results.report.plots.labels import place
from kvlab.results.report.plots.style import COLOURS, FONT, GREY, log_axis, log_range, plain, sheet

_VERDICTS: dict[str, dict[str, Any]] = {
    "keeps": {"marker": "o", "color": COLOURS[2]},
    "unsettled": {"marker": "o", "color": "#57606a", "markerfacecolor": "white"},
    "loses": {"marker": "X", "color": COLOURS[1], "markeredgewidth": 0},
}
_MEANINGS = {"keeps": "keeps: loss proven within the limit", "unsettled": "unsettled: no pass", "loses": "loses"}
_SIZES = {"short": 9.5, "long": 6}
_TICKS = (-20, -10, -5, 0, 5, 10, 20, 50, 100)
_UNQUANTIZED = 16  # bits
_LINEAR = 8  # the axis of points lost is about linear up to here, and logarithmic beyond


def leaderboard(rankings: Sequence[Ranking]) -> Figure | None:
    named = by_name(cards(rankings))
    named = dict(sorted(named.items(), key=lambda item: -item[1].length("long")))
    rows = [row for card in named.values() for part in LOOKUPS for row in card.rows(part) if not evidence_flaw(row)]
    if not rows:
        return None
    subtitle = "Down and to the left is better. An unquantized cache takes 16 bits. Fitted tables are counted apart."
    figure, panels = sheet(
        [subtitle], "Lookups lost against cache size", len(named), 2, height=3.1, left=0.7, top=1.15, bottom=0.95,
        gaps=(0.55, 1.0),
    )  # fmt: skip
    limits = log_range([*(row["bits_per_value"] for row in rows), _UNQUANTIZED], margin=1.2)
    lowest = min(1.5 * 100 * min(row["task_drop"] for row in rows), -1) - 12
    for panel, (name, card) in zip(panels, named.items(), strict=True):
        log_axis(panel, "x", limits, most=11)
        panel.set_yscale("asinh", linear_width=_LINEAR)
        panel.set_yticks(_TICKS, list(map(str, _TICKS)))
        panel.yaxis.set_minor_locator(NullLocator())
        panel.set(ylim=(lowest, 150), xlabel="bits per cached value")
        panel.yaxis.grid(True)
        _draw_card(panel, name, card)
    for panel in panels[::2]:
        panel.set_ylabel("points of lookups lost (asinh scale)")
    keys = [
        Line2D([], [], ls="", ms=_SIZES["short"], label=_MEANINGS[name], **look) for name, look in _VERDICTS.items()
    ]
    keys.append(Line2D([], [], color=COLOURS[2], ls="--", lw=1, label="limit"))
    keys.append(Line2D([], [], lw=0.8, ms=_SIZES["long"], label="small mark: long prompts", **_VERDICTS["unsettled"]))
    figure.legend(handles=keys, loc="lower center", ncols=len(keys), columnspacing=1.6, handletextpad=0.5)
    return figure


def _draw_card(panel: Axes, name: str, card: Card) -> None:
    """A point that cannot show a loss is left out, since it would look like a policy that has none."""
    panel.set_title(plain(shorten(name, 48)), loc="left", weight="bold", size=FONT + 1.5, pad=17)
    panel.text(0, 1.025, "; ".join(_asked(card, part) for part in LOOKUPS), transform=panel.transAxes, color=GREY)
    panel.axhline(100 * card.limit, color=COLOURS[2], linestyle="--", linewidth=1)
    labels, paths = [], []
    for line in card.lines:
        if not (parts := [part for part in LOOKUPS if not evidence_flaw(line[part])]):
            continue
        path = np.array([(line[part]["bits_per_value"], 100 * line[part]["task_drop"]) for part in parts])
        panel.plot(*path.T, color=GREY, linewidth=0.8, zorder=2)
        for part, point in zip(parts, path, strict=True):
            look = _VERDICTS[judge(line[part]).name]
            panel.plot(*point, markersize=_SIZES[part], zorder=4 if part == "short" else 3, **look)
        text = shorten(line.name, 28) + " (declared)" * line["short"]["declared"]
        labels.append(panel.text(path[0, 0], path[0, 1], plain(text), size=FONT - 0.5))
        paths.append(path)
    if labels:
        limit = np.array([(x, 100 * card.limit) for x in panel.get_xlim()])
        place(panel, labels, [limit, *(_in_steps(panel, path) for path in paths)], marks=np.vstack(paths))


def _in_steps(panel: Axes, path: np.ndarray) -> np.ndarray:
    """A straight `path` as short pieces, since labels keep clear of the whole box around each piece."""
    start, end = panel.transData.transform(path[[0, -1]])
    return panel.transData.inverted().transform(np.linspace(start, end, 12))


def _asked(card: Card, part: str) -> str:
    if all(map(evidence_flaw, card.rows(part))):
        return f"prompts of {card.length(part)} tokens show nothing"
    fewest, most = card.prompts(part)
    return f"{'up to ' * (fewest < most)}{count(most, 'prompt')} of {card.length(part)} tokens"
