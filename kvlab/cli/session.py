"""One command from start to end: check every job, run them, then write the tables, plots and report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvlab.config.compose import Composer
from kvlab.config.launchers import choose_launcher
from kvlab.config.overrides import last_wins, parse
from kvlab.config.sweep import expand
from kvlab.errors import require
from kvlab.jobs.execute import JobStatus
from kvlab.jobs.job import Job
from kvlab.jobs.launch import launch
from kvlab.plugins import renew_tokens
from kvlab.reference.shared import Shared
from kvlab.results.folders import Folders
from kvlab.results.load import Results, load
from kvlab.results.publish import publish, write_report
from kvlab.results.report.terminal import summary_text
from kvlab.results.store import rebuild
from kvlab.runners.report import Report

_MULTIRUN = ("-m", "--multirun")
_kept = Shared()


@dataclass(frozen=True)
class SweepResult:
    results: Results
    text: str  # for the terminal
    statuses: Sequence[JobStatus]
    breaches: Sequence[str]  # missed budgets and exceeded gates

    @property
    def problems(self) -> list[str]:
        return [*(job.text for job in self.statuses if job.status in ("failed", "refused")), *self.breaches]

    @property
    def exit_code(self) -> int:
        seen = {job.status for job in self.statuses}
        return 1 if "failed" in seen else 2 if "refused" in seen else 3 if self.breaches else 0


def run_with_kept_model(arguments: Sequence[str]) -> SweepResult:
    """Run a command with the last call's model. Nothing else is kept between calls, since files may change."""
    shared = Shared()
    shared.take("model", _kept)
    try:
        return run_command(arguments, shared)
    finally:
        _kept.take("model", shared)


def free_model() -> None:
    """Free the model that `kvlab.run` keeps between calls, and what it keeps on the device with it."""
    _kept.free("model")


def run_command(arguments: Sequence[str], shared: Shared | None = None) -> SweepResult:
    renew_tokens()
    multirun, shared = any(word in _MULTIRUN for word in arguments), shared or Shared()
    arguments = [word for word in arguments if word not in _MULTIRUN]
    composer = Composer()
    jobs = expand(composer, arguments, multirun, shared)
    launcher = choose_launcher(composer.merged(last_wins([parse(word, multirun)[0] for word in arguments])), jobs)
    out = jobs[0].settings.out
    if isinstance(jobs[0].runner, Report):
        require(len(jobs) == 1, "runner=report cannot be swept. List the folders: report.folders=[A,B].")
        require(launcher is None, "runner=report has no jobs to launch. Remove hydra/launcher.")
        return _report(jobs[0], jobs[0].runner.folders)
    if launcher and not launcher.remote:
        shared.free("model")  # the launcher's workers need the memory
    statuses = launch(jobs, shared, launcher)
    rebuild(out)
    results = load(out)
    done = [(job, ended) for job, ended in zip(jobs, statuses, strict=True) if ended.status in ("ok", "skipped")]
    blocks = [ended.text for _, ended in done if ended.text]
    if any(job.runner.tabulated for job in jobs):
        table = summary_text(results.rankings, results.failures, {ended.job for ended in statuses})
        blocks = [table, *blocks, _where(out, publish(out))]
    elif any(job.runner.links_report for job in jobs):
        blocks.append(_where(None, publish(out)[-1:]))
    rows = results.summary.set_index("job")
    breaches = []
    for job, ended in done:
        row = rows.loc[[ended.job]].iloc[0]
        breaches += [f"{row['label']}: {row['shortfall']}"] if isinstance(row["shortfall"], str) else []
        breaches += job.gate.breaches(row)
    return SweepResult(results, "\n\n".join(blocks), statuses, breaches)


def _report(job: Job, folders: Sequence[Path]) -> SweepResult:
    job.check_effect(Shared())
    require(
        folders or job.settings.out.exists() or job.settings.was_given("out"),
        "runner=report needs results: out=DIR or report.folders=[A,B].",
    )
    folders = folders or (job.settings.out,)
    if job.gate.limits:
        job.gate.check_summary(Folders(folders).summary)
    paths, results = write_report(folders, job.settings.out), load(*folders)
    breaches = [breach for _, row in results.summary.iterrows() for breach in job.gate.breaches(row)]
    return SweepResult(results, f"{results!r}\n\n{_where(None, paths)}", (), breaches)


def _where(tables: Path | None, paths: Sequence[Path]) -> str:
    lines = [f"Tables: {tables}"] if tables else []
    lines += [f"Plots:  {paths[0].parent}"] if paths[0].suffix == ".png" else []
    lines += [f"{path.stem.capitalize() + ':':7} {path}" for path in paths if path.suffix == ".md"]
    return "\n".join([*lines, f"Report: {paths[-1]}"])
