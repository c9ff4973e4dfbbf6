"""The plot of runner=shortlist."""

import math

from matplotlib.figure import Figure

from kvlab.results.ranking import Ranking
from kvlab.results.report.plots.style import GREY, legend_below, legend_room, sheet, tags

_RANKINGS = ("truth", "sketch", "envelope", "recency")
_COLUMNS = 3


def attention_on_shortlist(ranking: Ranking) -> Figure | None:
    table = ranking.table("shortlist")
    jobs = [job for job in ranking.jobs["job"] if (table["job"] == job).any()]
    if not jobs:
        return None
    columns = min(len(jobs), _COLUMNS)
    title = "Attention held by a query head's top stored pages"
    figure, panels = sheet(ranking, title, math.ceil(len(jobs) / columns), columns, bottom=legend_room(1))
    names = tags(ranking, 36)
    for job, panel in zip(jobs, panels, strict=False):
        means = table[table["job"] == job].groupby("top")[[*_RANKINGS, "stored_mass"]].mean()
        handles = [panel.plot(means.index, means[name], ".-")[0] for name in _RANKINGS]
        handles.append(panel.axhline(means["stored_mass"].mean(), color=GREY, linestyle="--"))
        panel.set(title=names[job], xlabel="pages on the list", xscale="log", ylim=(0, None))
        panel.set_xticks(means.index, [str(top) for top in means.index])
        panel.minorticks_off()
    panels[0].set_ylabel("share of all attention")
    for panel in panels[len(jobs) :]:
        panel.remove()
    legend_below(figure, handles, [*(f"ranked by {name}" for name in _RANKINGS), "all stored pages"], columns=5)
    return figure
