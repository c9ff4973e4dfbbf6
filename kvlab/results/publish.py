"""Writing the plots, report.html and the suite's cards."""

from collections.abc import Sequence
from pathlib import Path

from kvlab.errors import require
from kvlab.files.disk import atomic, set_aside, user_path
from kvlab.results.cards import by_name
from kvlab.results.load import load
from kvlab.results.report.card import card_page
from kvlab.results.report.html import report_html
from kvlab.results.report.leaderboard import leaderboard_page
from kvlab.results.report.plots import draw_all, is_plot
from kvlab.results.store import locked
from kvlab.results.target import check_folder, check_writable

_MARK = "<!-- Written by kvlab. -->\n"


def publish(out: Path | str) -> list[Path]:
    """Write the plots, any card.md and leaderboard.md, and report.html from the tables in `out`, in that order."""
    return write_report([out], out)


def write_report(folders: Sequence[Path | str], out: Path | str) -> list[Path]:
    """Publish the tables of any result `folders` in `out`, which must be one of them or hold no results."""
    out = user_path(out)
    check_folder(out)
    with locked(out):
        results = load(*folders)
        has_tables = (out / "summary.parquet").exists()
        require(
            not has_tables or any(out.samefile(folder) for folder in results.folders),
            f"{out} holds other results, whose report this would replace. Choose another out=, or report on it too.",
        )
        check_writable(out, "plots")
        drawn = draw_all(results.rankings, "png")
        _keep_users_files(out / "report.html", [out / "plots" / plot.file_name for plot in drawn])
        paths = [plot.save(out / "plots") for plot in drawn]
        # A published folder may keep plots whose tables it has shed, and such plots could not be drawn again.
        if (out / "jobs").is_dir() or not has_tables:
            for path in (out / "plots").glob("*.png"):
                if path not in paths and is_plot(path):
                    path.unlink()
        cards = results.cards
        pages = {
            out / "card.md": "\n".join(card_page(card).markdown() for card in cards),
            out / "leaderboard.md": leaderboard_page(cards).markdown() if len(by_name(cards)) > 1 else "",
        }
        for path, markdown in pages.items():
            _renew_page(path, markdown)
        paths += [path for path, markdown in pages.items() if markdown]
        with atomic(out / "report.html", private=True) as draft:
            draft.write_text(report_html(results.rankings, results.failures, drawn), encoding="utf-8")
    return [*paths, out / "report.html"]


def _renew_page(path: Path, markdown: str) -> None:
    """Without `markdown`, remove the page of an earlier report, which would show jobs that are gone."""
    ours = path.is_file() and path.read_bytes().startswith(_MARK.encode())
    if markdown:
        if path.is_file() and not ours:
            set_aside(path)
        with atomic(path) as draft:
            draft.write_text(_MARK + markdown, encoding="utf-8", newline="")
    elif ours:
        path.unlink()


def _keep_users_files(report: Path, plots: Sequence[Path]) -> None:
    """Set aside any file at these paths that does not carry kvlab's mark."""
    for path in plots:
        if path.is_file() and not is_plot(path):
            set_aside(path)
    if report.is_file() and b"<title>kvlab report" not in report.read_bytes():
        set_aside(report)
