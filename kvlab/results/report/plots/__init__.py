"""Every plot, by the table that it draws. One that is listed in `PLOTS` is saved, reported and offered by `.plot`."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from kvlab.errors import InputError, require, suggest
from kvlab.files.disk import atomic
from kvlab.results.ranking import Ranking
from kvlab.results.report.plots import (
    cards,
    layers,
    lengths,
    pages,
    scores,
    sensitivity,
    shortlist,
    summary,
    tasks,
    tokens,
)
from kvlab.results.report.plots.style import encode, styled


@dataclass(frozen=True)
class Plot:
    """`draw` gets the `Ranking` of one protocol, and returns None if it has nothing to show. Its name is the file's."""

    draw: Callable[[Any], Figure | None]
    caption: str

    @property
    def name(self) -> str:
        return self.draw.__name__


_MARK = "kvlab plot"  # the key under which a PNG holds the name that it was saved by
_BY_LAYER = Plot(
    layers.error_by_layer,
    "Mean error of stored pages, and of each layer's attention output when that layer alone is quantized.",
)
_BY_HEAD = Plot(
    layers.error_by_head,
    "The same by head, for up to four policies spread along the front. Each map's mean is written above it.",
)
_LEADERBOARD = Plot(
    cards.leaderboard,
    "A large mark is a policy on the short prompts, and the small one joined to it is the same on the long prompts. A "
    "verdict rests on the loss's interval, which is not drawn. A loss that can show nothing, as where the unquantized "
    "model fails too, is left out.",
)
_BY_LENGTH = Plot(
    lengths.loss_by_length,
    "Each policy's drop from the unquantized model, for up to eight policies and six sets of tasks. A loss above the "
    "limit is ruled out where an interval lies under it. Under six contexts give no interval. At a hollow point the "
    "unquantized model fails too, replies were cut off, or a codec, eviction rule or selector never acted.",
)
# These plots join several protocols, so they get all the rankings at once. Each has what to say when it is empty.
JOINT = {
    _LEADERBOARD.name: (_LEADERBOARD, "These jobs hold no card whose lookups can show a loss. Try +experiment=suite."),
    _BY_LENGTH.name: (_BY_LENGTH, "These jobs answered no task at several lengths. Try 'tasks.lengths=[1024,4096]'."),
}
PLOTS: dict[str, list[Plot]] = {
    "summary": [
        Plot(
            scores.task_score_vs_bits,
            "Fewer bits are better, and so is a higher score or a lower drop. Numbers are ranks in the table of all "
            "policies.",
        ),
        Plot(
            scores.kl_vs_task_drop,
            "A policy that lies above others of as much KL loses more answers than its KL suggests. The front is that "
            "of task score against bits.",
        ),
        Plot(summary.kl_vs_bits, "Down and to the left is better. Numbers are ranks in the table of all policies."),
        Plot(
            summary.error_vs_bits,
            "No job here has a KL, so the front is drawn from an error that only roughly predicts it. Confirm a choice "
            "with a model and logits among the measures.",
        ),
        Plot(
            summary.predictors,
            "A point is a policy. An error that orders many pairs wrongly is no basis for choosing between policies.",
        ),
    ],
    "attention": [_BY_LAYER, _BY_HEAD],
    "pages": [
        _BY_LAYER,
        _BY_HEAD,
        Plot(pages.page_errors, "A page's error is its mean absolute error over its RMS. Zeros sit on the left edge."),
        Plot(pages.modes, "What each page was stored as and, where that was not the mode asked for, why."),
    ],
    "tokens": [
        Plot(tokens.drift_by_position, "KL along the window, for up to eight policies spread along the front."),
    ],
    "head_sensitivity": [
        Plot(sensitivity.sensitivity_by_head, "The brighter a head, the more KL it costs. All maps share a scale."),
    ],
    "sensitivity": [
        Plot(sensitivity.sensitivity_check, "A point is a layer and kind. On the line, the estimate is right."),
    ],
    "shortlist": [
        Plot(shortlist.attention_on_shortlist, "Means over layers and heads. No ranking can beat the truth."),
    ],
    "retrieval": [
        Plot(
            tasks.retrieval_by_depth,
            "A cell gives the answers found of those asked, and their mean log-probability. Its colour is the "
            "probability that this stands for.",
        ),
    ],
    "generations": [
        Plot(tasks.divergence, "Greedy decoding against the unquantized model's, for up to eight policies."),
    ],
}


@dataclass(frozen=True)
class Drawn:
    """A plot of one ranking, or of all, as the bytes of its file."""

    ranking: Ranking | None
    plot: Plot
    file_name: str
    content: bytes

    def save(self, folder: Path) -> Path:
        with atomic(folder / self.file_name) as draft:
            draft.write_bytes(self.content)
        return folder / self.file_name


def _plots(tables: Container[str] = PLOTS) -> dict[str, Plot]:
    return {plot.name: plot for table, plots in PLOTS.items() if table in tables for plot in plots}


def _figures(ranking: Ranking, name: str | None = None) -> Iterator[tuple[Plot, Figure]]:
    for plot in _plots(ranking.folders.table_names).values():
        if name in (None, plot.name):
            with styled():
                figure = plot.draw(ranking)
            if figure is not None:
                yield plot, figure


def draw_one(ranking: Ranking, name: str | None) -> Figure:
    """The plot called `name`, or the first that has something to show."""
    known = [*_plots(), *JOINT]
    require(name is None or name in known, f"There is no plot called '{name}'. {suggest(name, known)}")
    for _, figure in _figures(ranking, name):
        return figure
    others = ", ".join(plot.name for plot, _ in _figures(ranking)) or "none"
    raise InputError(f"These jobs' tables hold nothing for {name or 'any plot'}. The plots that they allow: {others}.")


def draw_joint(rankings: Sequence[Ranking], name: str) -> Figure:
    plot, absent = JOINT[name]
    with styled():
        if figure := plot.draw(rankings):
            return figure
    raise InputError(absent)


def draw_all(rankings: Sequence[Ranking], format: str) -> list[Drawn]:
    """Every plot that the tables allow. The first protocol to have a plot gets its bare name; others add their tag."""
    drawn: list[Drawn] = []
    for plot, _ in JOINT.values():
        with styled():
            figure = plot.draw(rankings)
        if figure:
            name = f"{plot.name}.{format}"
            drawn.append(Drawn(None, plot, name, encode(figure, format, {_MARK: name})))
    for ranking in rankings:
        for plot, figure in _figures(ranking):
            repeat = any(earlier.plot == plot for earlier in drawn)
            name = f"{plot.name}{f'-{ranking.tag}' * repeat}.{format}"
            drawn.append(Drawn(ranking, plot, name, encode(figure, format, {_MARK: name})))
    return drawn


def is_plot(path: Path) -> bool:
    """Whether `draw_all` made this PNG, under this name."""
    return path.is_file() and f"{_MARK}\0{path.name}".encode(errors="replace") in path.read_bytes()
