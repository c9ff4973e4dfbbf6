"""Writing the plots and report.html."""

from collections.abc import Sequence
from pathlib import Path

from kvlab.errors import require
from kvlab.files.disk import atomic, user_path
from kvlab.results.load import load
from kvlab.results.report.html import report_html
from kvlab.results.report.plots import draw_all, is_plot
from kvlab.results.store import check_folder, locked


def publish(out: Path | str) -> list[Path]:
    """Write `out/plots/*.png` and, last in the list that is returned, `out/report.html` from the tables in `out`."""
    return write_report([out], out)


def write_report(folders: Sequence[Path | str], out: Path | str) -> list[Path]:
    """As `publish`, from the tables of any result `folders`. `out` is one of them, or holds no results of its own."""
    out = user_path(out)
    check_folder(out)
    with locked(out):
        results = load(*folders)
        has_tables = (out / "summary.parquet").exists()
        require(
            not has_tables or any(out.samefile(folder) for folder in results.folders),
            f"{out} holds other results, whose report this would replace. Choose another out=, or report on it too.",
        )
        drawn = draw_all(results.rankings, "png")
        paths = [one.save(out / "plots") for one in drawn]
        # A published folder may keep plots whose tables it has shed, and those could not be drawn again.
        if (out / "jobs").is_dir() or not has_tables:
            for path in (out / "plots").glob("*.png"):
                if is_plot(path) and path not in paths:
                    path.unlink()
        with atomic(out / "report.html") as draft:
            draft.write_text(report_html(results.rankings, results.failures, drawn), encoding="utf-8")
    return [*paths, out / "report.html"]
