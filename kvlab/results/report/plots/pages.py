"""Plots of the page table: how errors are spread, and which modes the pages ended in."""

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from kvlab.results.ranking import Ranking
from kvlab.results.report.cells import shorten
from kvlab.results.report.plots.style import (
    COLOURS,
    label_room,
    log_axis,
    log_range,
    name_rows,
    plain,
    sheet,
    tags,
)
from kvlab.results.tables import EXACT_AGES

KINDS = {"K": "keys", "V": "values"}
_PLACE = ("layer_id", "kv_head_id", "kind", "token_count", "channels")
_OUTCOME = ("mode", "bits", "age_bucket", "fallback_reason", "quant_error")
_ROW = 0.19
_EXACT = "kept exact"
_MOST_SHARES = 18


def weighted_pages(ranking: Ranking) -> pd.DataFrame:
    """The page table, with the `values` that each page holds and whether it is `stored`."""
    pages = ranking.table("pages", _PLACE + _OUTCOME)
    return pages.assign(
        values=pages["token_count"].fillna(1) * pages["channels"].fillna(1),
        stored=~pages["age_bucket"].isin(EXACT_AGES),
    )


def page_errors(ranking: Ranking) -> Figure | None:
    pages = ranking.once(weighted_pages)
    pages = pages.loc[pages["stored"] & pages["quant_error"].notna(), ["kind", "job", "quant_error"]]
    if not (pages["quant_error"] > 0).any():
        return None
    spread = {
        key: np.quantile(errors.to_numpy(), [0.05, 0.25, 0.5, 0.75, 0.95, 1], method="nearest")
        for key, errors in pages.groupby(["kind", "job"], observed=True)["quant_error"]
    }
    names = {job: tag for job, tag in tags(ranking).items() if any((kind, job) in spread for kind in KINDS)}
    kinds = [kind for kind in KINDS if any((kind, job) in spread for job in names)]
    figure, panels = sheet(
        ranking,
        "Error of stored pages: median, quartiles, 5th to 95th percentile, and the worst",
        1,
        len(kinds),
        height=0.3 + _ROW * len(names),
        left=label_room(list(names.values())),
        gaps=(0.35, 0),
    )
    limits = log_range(list(spread.values()))
    rows = np.arange(len(names))
    for panel, kind, colour in zip(panels, kinds, COLOURS, strict=False):
        points = np.array([spread.get((kind, job), np.full(6, np.nan)) for job in names]).clip(*limits)
        p5, p25, median, p75, p95, worst = points.T
        log_axis(panel, "x", limits, most=6)
        panel.hlines(rows, p5, p95, color=colour, linewidth=1)
        panel.hlines(rows, p25, p75, color=colour, linewidth=7, alpha=0.55)
        panel.plot(median, rows, "|", color="black", markersize=8)
        panel.plot(worst, rows, ".", color=colour, markersize=4)
        panel.set(ylim=(len(names) - 0.3, -0.7), yticks=[], xlabel="page error", title=KINDS[kind])
    name_rows(panels[0], list(names.values()))
    return figure


def modes(ranking: Ranking) -> Figure | None:
    keys = ["job", "stored", "mode", "bits", "fallback_reason"]
    held = ranking.once(weighted_pages).groupby(keys, observed=True, dropna=False)["values"].sum().reset_index()
    if held.empty:
        return None
    # A codec whose rate varies by page would have a colour for every page.
    widths = held.groupby("mode", observed=True, dropna=False)["bits"].transform("nunique")
    held["mode"] = [
        _EXACT if not stored else f"{mode}, {bits:.3g}-bit" if mode != "exact" and bits > 0 and many <= 8 else str(mode)
        for stored, mode, bits, many in zip(held["stored"], held["mode"], held["bits"], widths, strict=True)
    ]
    held["share"] = held["values"] / held.groupby("job", observed=True)["values"].transform("sum")
    held["fallback_reason"] = held["fallback_reason"].astype(object).where(held["fallback_reason"] != "")
    names = {job: tag for job, tag in tags(ranking).items() if job in set(held["job"])}
    shares = {
        title: _shares(held, column).reindex(list(names), fill_value=0)
        for title, column in (("mode", "mode"), ("fallback reason", "fallback_reason"))
        if held[column].notna().any()
    }
    across = 3 if len(shares) == 1 else 2
    entries = max(-(-len(share.columns) // (across if title == "mode" else 1)) for title, share in shares.items())
    figure, panels = sheet(
        ranking,
        "Modes and fallbacks at the window's end",
        1,
        len(shares),
        height=0.3 + _ROW * len(names),
        left=label_room(list(names.values())),
        bottom=0.7 + 0.19 * entries,
        gaps=(0.5, 0),
    )
    for panel, (title, share) in zip(panels, shares.items(), strict=True):
        _stack(panel, share, across if title == "mode" else 1)
        panel.set_title(title)
    name_rows(panels[0], list(names.values()))
    return figure


def _shares(held: pd.DataFrame, column: str) -> pd.DataFrame:
    """`[jobs, categories]`, with the rarest categories merged if there are more than colours."""
    shares = held.groupby(["job", column], observed=True)["share"].sum().unstack(fill_value=0)
    rare = shares.sum().sort_values(ascending=False).index[_MOST_SHARES:]
    shares = shares.drop(columns=rare).assign(others=shares[rare].sum(axis=1)) if len(rare) else shares
    return shares[sorted(shares.columns, key=lambda name: (name == _EXACT, name))]


def _stack(panel: Axes, shares: pd.DataFrame, across: int) -> None:
    palette = COLOURS[:6] if len(shares.columns) <= 6 else matplotlib.colormaps["tab20"](np.r_[0:14, 16:20, 14])
    handles, start = [], np.zeros(len(shares))
    for name, colour in zip(shares.columns, palette, strict=False):
        colour = "#d8dbe0" if name == _EXACT else colour
        end = start + shares[name].to_numpy()
        bars = [
            [(left, row - 0.4), (right, row - 0.4), (right, row + 0.4), (left, row + 0.4)]
            for row, (left, right) in enumerate(zip(start, end, strict=True))
            if right > left
        ]
        panel.add_collection(PolyCollection(bars, facecolors=[colour], linewidths=0))
        handles.append(Patch(color=colour, label=" " + plain(shorten(str(name), 24 if across > 1 else 40))))
        start = end
    panel.set(xlim=(0, 1), ylim=(len(shares) - 0.3, -0.7), yticks=[], xlabel="share of values")
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    below = -0.45 / (0.3 + _ROW * len(shares))
    panel.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, below),
        ncols=across,
        handlelength=1,
        handletextpad=0.2,
        columnspacing=1,
    )
