"""`kvlab.load`: result folders as data frames, comparisons, tables for papers and plots."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from kvlab.errors import require
from kvlab.files.disk import atomic, user_path
from kvlab.metrics.answers import QUESTION
from kvlab.results import curves
from kvlab.results.cards import Card, cards, off_cards
from kvlab.results.folders import Folders, Row
from kvlab.results.paired import Comparison, compare
from kvlab.results.quantities import quantities
from kvlab.results.ranking import Ranking, failures, rankings
from kvlab.results.report.latex import latex_table, methods_table
from kvlab.results.report.terminal import summary_text
from kvlab.results.side_by_side import SideBySide, side_by_side

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Names = str | Sequence[str] | None
_FORMATS = ("pdf", "svg", "png")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")


def load(*folders: Path | str) -> "Results":
    """Open one or several result folders. Tables are read when first used."""
    return Results(Folders([user_path(folder) for folder in folders]))


class Results:
    """The jobs of one or several result folders. A job is named by its label, its hash or the start of its hash."""

    def __init__(self, source: Folders) -> None:
        self._source = source

    @property
    def folder(self) -> Path:
        """The result folder; the first, if several were loaded."""
        return self._source.paths[0]

    @property
    def folders(self) -> tuple[Path, ...]:
        return self._source.paths

    @property
    def table_names(self) -> list[str]:
        """The tables that the folders hold."""
        return list(self._source.table_names)

    def table(self, name: str, columns: Sequence[str] | None = None, job: str | None = None) -> pd.DataFrame:
        """Any table, or only its `job` column and `columns`, or only the rows of one `job`."""
        return self._source.read(name, columns, None if job is None else [self._source.find(job)]).to_pandas()

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each job."""
        return self.table("summary")

    @cached_property
    def pages(self) -> pd.DataFrame:
        """A row for each page, as it stands at its window's end."""
        return self.table("pages")

    @cached_property
    def attention(self) -> pd.DataFrame:
        """A row for each window, layer and query head."""
        return self.table("attention")

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """A row for each scored token."""
        return self.table("tokens")

    @cached_property
    def tasks(self) -> pd.DataFrame:
        """A row for each answer."""
        if "tasks" in self.table_names:
            return self.table("tasks")
        return pd.DataFrame(columns=["job", *QUESTION, "output", "output_ref", "score", "score_ref"])

    def record(self, job: str) -> dict[str, Any]:
        """A job's job.json: its resolved config, versions, device and hashes."""
        return self._source.record(self._source.find(job))

    def config(self, job: str) -> dict[str, Any]:
        """A job's resolved config."""
        return self.record(job)["config"]

    @cached_property
    def rankings(self) -> list[Ranking]:
        """The finished jobs, best first, for each protocol."""
        return rankings(self._source)

    @cached_property
    def failures(self) -> list[Row]:
        """The summary rows of the failed jobs."""
        return failures(self._source)

    @cached_property
    def cards(self) -> list[Card]:
        """The suite's jobs, as a card for each model and size."""
        return cards(self.rankings, self.failures)

    def compare(self, a: str, b: str) -> Comparison:
        """The paired differences a - b in KL, log perplexity, top-1 agreement and task score, with 95% intervals."""
        return compare(self._source, a, b)

    def pareto(self) -> pd.DataFrame:
        """The summary rows that no job of their protocol beats in both bits and error, fewest bits first."""
        fronts = [ranking.jobs[ranking.jobs["pareto"]].sort_values(ranking.bits)["job"] for ranking in self.rankings]
        return self._rows([job for front in fronts for job in front])

    def at_bits(
        self,
        bits: float | Sequence[float],
        columns: Names = None,
        *,
        x: str = "bits_per_value",
        methods: Names = None,
        protocol: Names = None,
    ) -> pd.DataFrame:
        """Each method's KL and task score at `bits` per value, with 95% intervals: a row for each protocol and method.

        `columns` adds other numeric columns of the summary, and `x` names the column that `bits` is a value of.
        Figures are interpolated between the method's jobs `below` and `above`, in the logarithm for KL. Outside the
        method's range they are NaN, and `note` says why.
        The intervals cover the choice of text and of any seeds, and not the bend of the curve.
        `conditions` gives a method's sinks, exact tokens, calibration and tables, where the methods differ in those.
        `measured_on` says whether a row's KL is on "text" or along "replies".
        `methods` picks and orders methods; `protocol` picks protocols by the start of a hash or by words.
        """
        asked = quantities(self._source.summary, x, _columns(columns))
        return curves.at_bits(curves.panels(self.rankings, self.failures, asked, protocol, methods)[0], asked, bits)

    def plot_curves(
        self,
        path: Path | str | None = None,
        y: Names = None,
        *,
        x: str = "bits_per_value",
        methods: Names = None,
        protocol: Names = None,
        width: float = 3.3,
    ) -> "Figure":
        """A curve for each method and a panel for each model, `width` inches wide, also saved to `path` if given.

        `x` and each `y` are numeric columns of the summary. By default `y` is kl and task_score, as far as measured.
        Where jobs stopped at different counts of contexts, the drop takes the score's place.
        The KL is that on text. Only where no job has one is it the KL along replies, and labelled so.
        """
        from kvlab.results.report.plots.curves import draw_curves
        from kvlab.results.report.plots.style import encode

        format = "png" if path is None else Path(path).suffix[1:].lower()
        require(format in _FORMATS, f"Plots are saved as pdf, svg or png. End {path} with one of those.")
        require(isinstance(width, int | float) and 2 <= width <= 30, f"width must be 2 to 30 inches, not {width!r}.")
        figure = draw_curves(*self._side_by_side(x, _columns(y), methods, protocol), width)
        if path is not None:
            with atomic(user_path(path)) as draft:
                draft.write_bytes(encode(figure, format))
        return figure

    def latex_table(
        self,
        bits: float | Sequence[float],
        columns: Names = None,
        path: Path | str | None = None,
        *,
        x: str = "bits_per_value",
        methods: Names = None,
        protocol: Names = None,
    ) -> str:
        """`at_bits` as a booktabs `tabular` of methods by models, also written to `path` if given.

        `columns` are those of the summary, or NAME_interval for one's interval; by default as in the figure.
        """
        shown = _columns(columns)
        layout, measures = self._side_by_side(x, [name.removesuffix("_interval") for name in shown], methods, protocol)
        return _save(methods_table(layout, curves.sizes_asked(bits), shown or measures), path)

    def _side_by_side(
        self, x: str, measures: list[str], methods: Names, protocol: Names
    ) -> tuple[SideBySide, list[str]]:
        """The models and methods, and the measures to show of each: `measures`, or else the usual ones."""
        asked = quantities(self._source.summary, x, measures)
        panels, names = curves.panels(self.rankings, self.failures, asked, protocol, methods)
        score = "task_drop" if any(panel.ranking.measure == "task_drop" for panel in panels) else "task_score"
        usual = [measure for measure in ("kl", score) if any(panel.has(measure) for panel in panels)]
        shown = measures or usual or ["kl"]
        return side_by_side(panels, names, asked, shown), shown

    def to_csv(self, path: Path | str | None = None, table: str = "summary") -> str:
        """A table as CSV, at full precision, also written to `path` if given. The summary comes best first."""
        if table == "summary":
            ranked = [job for ranking in self.rankings for job in ranking.jobs["job"]]
            frame = self._rows([*ranked, *(row["job"] for row in self.failures)])
        else:
            frame = self.table(table)
        return _save(_csv(frame), path, private=True)  # a table can hold prompts and replies

    def to_latex(self, path: Path | str | None = None) -> str:
        """A booktabs `tabular` for each protocol, also written to `path` if given."""
        return _save("\n".join(map(latex_table, self.rankings)), path)

    def plot(
        self, name: str | None = None, *, jobs: Sequence[str] | None = None, protocol: str | None = None
    ) -> "Figure":
        """One of the report's plots, by its file name; by default the first that the tables allow.

        `jobs` narrows it to those jobs. Where they have several protocols, `protocol` picks one by the start of its
        hash or by words from its description. `loss_by_length` and `leaderboard` join all the protocols that fit.
        """
        from kvlab.results.report.plots import JOINT, draw_joint, draw_one

        found = self.rankings
        if jobs is not None:
            names = [jobs] if isinstance(jobs, str) else jobs
            found = rankings(self._source, [self._source.find(job) for job in names])
        require(found, "There is no finished job to plot.")
        fit = [ranking for ranking in found if not protocol or ranking.matches(protocol)]
        if name in JOINT and fit:
            return draw_joint(fit, name)
        choices = "; ".join(f"'{ranking.protocol[:8]}' ({ranking.title})" for ranking in found)
        require(len(fit) == 1, f"A plot shows one protocol. Pass protocol= one of: {choices}.")
        return draw_one(fit[0], name)

    def save_plots(self, folder: Path | str, format: str = "pdf") -> list[Path]:
        """Write every plot that the tables allow into `folder`, as pdf, svg or png."""
        from kvlab.results.report.plots import draw_all

        require(format in _FORMATS, f"Plots are saved as pdf, svg or png, not '{format}'.")
        return [drawn.save(user_path(folder)) for drawn in draw_all(self.rankings, format)]

    def _rows(self, jobs: list[str]) -> pd.DataFrame:
        return self._source.summary.set_index("job").loc[jobs].reset_index()

    def __repr__(self) -> str:
        return summary_text(self.rankings, self.failures)

    def _repr_html_(self) -> str:
        from kvlab.results.report.markup import render

        return render("notebook.html", results=self, rankings=off_cards(self.rankings))


def _columns(asked: Names) -> list[str]:
    return [] if asked is None else list(map(str, curves.listed(asked, "The list of columns")))


def _csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    # Scripts pass these two columns on as arguments, and kvlab has quoted any user's text in them for a shell.
    names = frame.select_dtypes(exclude=["number", "bool"]).columns.difference(["engine_flags", "overrides"])
    texts = {str(name): frame[name].map(inert) for name in names}
    # The writer quotes only the line ends that it writes itself, and a bare carriage return would start a row.
    pieces = frame.assign(**texts).to_csv(index=False, lineterminator="\r\n").split('"')
    return '"'.join(piece if quoted % 2 else piece.replace("\r\n", "\n") for quoted, piece in enumerate(pieces))


def _save(text: str, path: Path | str | None, private: bool = False) -> str:
    if path is not None:
        is_table = Path(path).suffix.lower() == ".parquet"
        require(not is_table, f"{path} is named like a result table, which this text would replace. Choose another.")
        with atomic(user_path(path), private=private) as draft:
            draft.write_text(text, encoding="utf-8", newline="")
    return text
