"""Running a sweep's jobs: here one after another, or through a launcher."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from kvlab.errors import InputError, JobError, explained, require
from kvlab.files.disk import hash_file, remove
from kvlab.jobs.context import Context
from kvlab.jobs.cost import Work, cost_text
from kvlab.jobs.execute import JobStatus, deliver, execute, fail, inspect, job_name, skip
from kvlab.jobs.job import Job
from kvlab.jobs.launchers import Launcher, Needs
from kvlab.jobs.worker import Worker
from kvlab.models.backend import Backend
from kvlab.models.loading.placement import free_memory
from kvlab.reference.shared import Shared
from kvlab.results.store import check_landing, finished, finished_as
from kvlab.results.target import check_outputs, check_writable

log = logging.getLogger(__name__)

_PROCESS_BYTES = 10**9  # torch and transformers, before any model


def launch(jobs: Sequence[Job], shared: Shared, launcher: Launcher | None) -> list[JobStatus]:
    """Check every job, then run those that have not finished. Returns the jobs' statuses, in order."""
    check_landing(jobs[0].settings.out)
    inputs = {path for job in jobs for path in job.metadata.inputs}
    check_outputs(jobs[0].settings.out, {name for job in jobs for name in job.runner.writes}, inputs)
    records = []
    for job in jobs:
        with explained(after=f" (In the job '{job.metadata.label}'.)" * (len(jobs) > 1)):
            job.check_effect(shared)
            records.append(inspect(job, shared))
        if launcher is None or not launcher.remote:
            job.settings.backend.resolve()
    _check_irreplaceable(jobs, records, launcher)
    _announce_cost(jobs, records, shared, launcher)
    statuses = _Sweep(jobs, records, shared, launcher).run() if launcher else _run_here(jobs, records, shared)
    deliver(jobs[0].settings.out, statuses)
    return statuses


def _check_irreplaceable(jobs: Sequence[Job], records: list[dict[str, Any]], launcher: Launcher | None) -> None:
    """Refuse to replace an irreplaceable file with a different one. In a sweep, the last job writes that file."""
    writers = {job.runner.irreplaceable: (job, record) for job, record in zip(jobs, records, strict=True)}
    for name, (job, record) in writers.items():
        out = job.settings.out
        if name and (out / name).is_file() and not job.settings.force:
            landed = _landed_as(job, record, launcher)
            require(
                landed and hash_file(out / "jobs" / landed / name) == hash_file(out / name),
                f"{out / name} is from another run, and what was packed with it opens with no other. Choose another "
                "out=, or add force=true to replace it.",
            )


def _announce_cost(
    jobs: Sequence[Job], records: list[dict[str, Any]], shared: Shared, launcher: Launcher | None
) -> None:
    """Say for each model what its unfinished jobs will take, if their runner can tell."""
    totals: dict[Any, tuple[Work, Context]] = {}
    for job, record in zip(jobs, records, strict=True):
        context = Context(job.settings, shared)
        if (work := job.runner.work(context)) and not (job.may_skip and _landed_as(job, record, launcher)):
            own, of_reference = work
            total, _ = totals.get(job.settings.model, (of_reference, context))
            totals[job.settings.model] = total + own, context
    for total, context in totals.values():
        log.info("%s", cost_text(total, context, not (launcher and launcher.remote)))


def _landed_as(job: Job, record: dict[str, Any], launcher: Launcher | None) -> str | None:
    """The name under which a job has finished. A cluster's devices are unknown here, so any of them will do."""
    if launcher and launcher.remote:
        return finished_as(job.settings.out, job.metadata.settings_hash, record["inputs"])
    name = job_name(record, job.settings.backend.describe())
    return name if finished(job.settings.out, name) else None


def _run_here(jobs: Sequence[Job], records: list[dict[str, Any]], shared: Shared) -> list[JobStatus]:
    statuses: dict[int, JobStatus] = {}
    for number, job in _by_model(jobs):
        log.info("[%d/%d] %s", len(statuses) + 1, len(jobs), job.metadata.label)
        statuses[number] = execute(job, records[number], shared)
        if statuses[number].status == "skipped":
            log.info("      finished before; force=true runs it again")
    return [statuses[number] for number in range(len(jobs))]


def _by_model(jobs: Sequence[Job]) -> list[tuple[int, Job]]:
    """The jobs with their numbers, grouped by the weights that they load, as a process holds one model at a time."""
    groups: dict[Any, list[tuple[int, Job]]] = {}
    for number, job in enumerate(jobs):
        backend = job.settings.backend
        key = job.settings.model, backend.device, backend.dtype, str(backend.device_map)
        groups.setdefault(key, []).append((number, job))
    return [numbered for group in groups.values() for numbered in group]


class _Sweep:
    """A sweep that runs through a launcher. A job's number is its index in `jobs`."""

    def __init__(self, jobs: Sequence[Job], records: list[dict[str, Any]], shared: Shared, launcher: Launcher) -> None:
        self.jobs, self.records, self.shared, self.launcher = jobs, records, shared, launcher
        self.statuses: dict[int, JobStatus] = {}
        self.out, self.logs, self.keep_logs = jobs[0].settings.out, launcher.logs, False
        self.had_logs = self.logs.parent.exists()

    def run(self) -> list[JobStatus]:
        groups: dict[Needs, list[int]] = {}
        check_writable(self.out, "logs")
        for number, job in _by_model(self.jobs):
            needs, name = self._needs(job.settings.backend), _landed_as(job, self.records[number], self.launcher)
            if name and job.may_skip:
                self._record_status(number, skip(job, name))
            else:
                groups.setdefault(needs, []).append(number)
        if self.launcher.remote and any(job.settings.backend.kind == "auto" for job in self.jobs):
            log.info("backend=auto asks the cluster for no GPU. For one a job, use backend=cuda.")
        if groups:
            # An interrupt leaves the logs folder in place, since Slurm's jobs go on without this process.
            try:
                self._run_groups(groups)
            except Exception:
                self._remove_logs()
                raise
            self._remove_logs()
        return [self.statuses[number] for number in range(len(self.jobs))]

    def _run_groups(self, groups: dict[Needs, list[int]]) -> None:
        widths = {needs: self._width(needs, numbers) for needs, numbers in groups.items()}
        with self.launcher.session(max(width * (needs.threads or 1) for needs, width in widths.items())):
            for needs, numbers in groups.items():
                while waiting := [number for number in numbers if number not in self.statuses]:
                    self._submit(waiting, needs, widths[needs])

    def _needs(self, backend: Backend) -> Needs:
        require(":" not in backend.device, "The launcher picks each job's GPU. Use backend.device=cuda.")
        found = not self.launcher.remote and backend.resolve().type == "cuda"
        return Needs(max(backend.gpus, int(found)), backend.threads)

    def _width(self, needs: Needs, numbers: Sequence[int]) -> int:
        """How many of these jobs this machine has the cores and the memory to run at once."""
        if self.launcher.remote or (needs.gpus and not self.launcher.queues):  # submitit's tasks share the first GPUs
            return 1
        largest = 0
        for job in (self.jobs[number] for number in numbers):
            model, backend, window = job.settings.model, job.settings.backend, job.settings.data.window
            if "model" in job.runner.uses and not (job.settings.trace or model.family or needs.gpus):
                key = "footprint", model, backend.dtype, backend.batch_size, window
                size = self.shared.once(key, partial(model.footprint, backend, window))
                largest = max(largest, size.weights * 3 // 2 + size.working)  # the yardstick makes a bfloat16 copy
        fitting = free_memory("cpu") // (largest + _PROCESS_BYTES)
        return max(1, min(len(numbers), _cores() // (needs.threads or 1), fitting))

    def _submit(self, numbers: Sequence[int], needs: Needs, width: int) -> None:
        """Run one round of tasks. If a task dies, its current job fails and its later jobs wait for the next round."""
        launcher = self.launcher
        width = min(width, len(numbers))
        batches = [[n] for n in numbers] if launcher.queues else [numbers[i::width] for i in range(width)]
        threads = None if launcher.remote else max(1, _cores() // width)
        worker = Worker(self.logs, Path.cwd(), launcher.environment, threads)
        self.logs.mkdir(0o700, parents=True, exist_ok=True)  # the tasks' files hold configs, and so prompts
        log.info("Launching %d of %d jobs on %s; logs in %s", len(numbers), len(self.jobs), launcher.name, self.logs)
        try:
            tasks = launcher.submit(worker, [{n: self.jobs[n].rebuild for n in batch} for batch in batches], needs)
        except InputError:
            raise
        except Exception as error:
            raise JobError(f"hydra/launcher={launcher.name} could not start the jobs: {error}") from error
        for batch, wait in zip(batches, tasks, strict=True):
            try:
                cause = wait()
            except Exception as death:
                cause = death
            for number in batch:
                status = worker.status(number)
                self._record_status(number, status or self._record_crash(number, cause))
                if status is None:
                    break

    def _record_crash(self, number: int, cause: BaseException | None) -> JobStatus:
        """Write a `failed` row for a job that could not write its own."""
        job, backend = self.jobs[number], self.jobs[number].settings.backend
        if job.may_skip and (name := _landed_as(job, self.records[number], self.launcher)):
            return replace(skip(job, name), status="ok")  # it finished, and only its status was lost
        if isinstance(cause, InputError | JobError):
            error: Exception = cause
        else:
            self.keep_logs = True
            error = JobError(
                f"The worker stopped during this job ({type(cause).__name__}): it may have crashed, been cancelled, or "
                f"run out of memory or time. See its job.json and {self.out / 'logs'}. Run the command again to retry."
            )
            error.__cause__ = cause
        device = backend.kind if self.launcher.remote else backend.describe()
        return fail(job, {**self.records[number], "device": device}, error, None)

    def _record_status(self, number: int, status: JobStatus) -> None:
        self.statuses[number] = status
        state = "finished before; force=true runs it again" if status.status == "skipped" else status.status
        log.info("[%d/%d] %s: %s", len(self.statuses), len(self.jobs), self.jobs[number].metadata.label, state)
        for warning in status.warnings:
            log.warning("%s", warning)

    def _remove_logs(self) -> None:
        # submitit's pickles hold resolved configs, so they may hold values from the environment.
        for path in [*self.logs.rglob("*.pkl"), *self.logs.glob("*.status")] if self.keep_logs else [self.logs]:
            remove(path)
        if not self.had_logs:
            with suppress(OSError):  # it holds other logs
                self.logs.parent.rmdir()


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
