"""Writing the plots and report.html."""

import base64
from collections.abc import Sequence
from pathlib import Path

from kvlab.errors import require
from kvlab.files.disk import atomic, set_aside, user_path
from kvlab.results.load import load
from kvlab.results.report.html import report_html
from kvlab.results.report.plots import draw_all, is_plot
from kvlab.results.store import locked
from kvlab.results.target import check_folder, check_writable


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
        check_writable(out, "plots")
        drawn = draw_all(results.rankings, "png")
        _keep_users_files(out / "report.html", [out / "plots" / one.file_name for one in drawn])
        paths = [one.save(out / "plots") for one in drawn]
        # A published folder may keep plots whose tables it has shed, and those could not be drawn again.
        if (out / "jobs").is_dir() or not has_tables:
            for path in (out / "plots").glob("*.png"):
                if path not in paths and is_plot(path):
                    path.unlink()
        with atomic(out / "report.html", private=True) as draft:
            draft.write_text(report_html(results.rankings, results.failures, drawn), encoding="utf-8")
    return [*paths, out / "report.html"]


def _keep_users_files(report: Path, plots: Sequence[Path]) -> None:
    """Set aside those of these files that kvlab did not write. A plot of release 0.1.0 is known by its report."""
    earlier = report.read_bytes() if report.is_file() else b""
    for path in filter(Path.is_file, plots):
        if not is_plot(path) and b'base64,%b"' % base64.b64encode(path.read_bytes()) not in earlier:
            set_aside(path)
    if earlier and b"<title>kvlab report" not in earlier:
        set_aside(report)
