"""Running one job and writing its results, whether it succeeds or fails."""

import platform
import shutil
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal

import torch

from kvlab.codecs.specs import user_hashes
from kvlab.errors import InputError, JobError
from kvlab.files.disk import atomic, hash_file, hash_json, is_disk_full, remove, set_aside
from kvlab.files.text import read_json
from kvlab.jobs.context import Context
from kvlab.jobs.job import Job
from kvlab.jobs.outcome import Outcome, calibration_columns
from kvlab.metrics.intervals import interval_remarks
from kvlab.metrics.verdict import verdict_columns
from kvlab.models.backend import is_out_of_memory
from kvlab.reference.hashes import source_hash, versions
from kvlab.reference.shared import Shared
from kvlab.results.store import amend_summary, finished, locked, write_job


@dataclass(frozen=True)
class JobStatus:
    job: str
    status: Literal["ok", "skipped", "failed", "refused"]  # "refused" means that the job failed on bad input
    text: str = ""
    warnings: tuple[str, ...] = ()  # the warnings that another process logged


def inspect(job: Job, shared: Shared) -> dict[str, Any]:
    """Check the job's input, and give the record to keep. This needs no device, so a cluster's login node can do it.

    `inputs` in the record is a hash of all that the results depend on, but for the device.
    """
    context = Context(job.settings, shared)
    hashes = dict(job.runner.prepare(context))
    if "model" in hashes:
        hashes["model_files"] = shared.once(("files", job.settings.model), job.settings.model.settings_hash)
    job.gate.check_measures(context.measures)
    job.metrics.check(job.runner.name, context.measures)
    if job.metrics.hashes:
        hashes["metrics"] = job.metrics.hashes
    codecs = user_hashes((job.settings.policy, job.runner))
    facts = {"hashes": hashes | {"source": source_hash(), "codecs": codecs}, "versions": versions()}
    inputs = hash_json([job.metadata.settings_hash, facts])
    return {"config": job.metadata.config, **facts, "inputs": inputs, "python": platform.python_version()}


def job_name(record: Mapping[str, Any], device: str) -> str:
    return hash_json([record["inputs"], device])[:12]


def execute(job: Job, record: Mapping[str, Any], shared: Shared) -> JobStatus:
    """Run `job`, whose `record` is that of `inspect`, unless it has finished before. A failure is a `failed` row."""
    settings, device = job.settings, job.settings.backend.describe()
    record, name = {**record, "device": device}, job_name(record, device)
    if job.may_skip and finished(settings.out, name):
        return skip(job, name)
    started = time.perf_counter()
    try:
        unfinished = _unfinished(job, name)
        with tempfile.TemporaryDirectory(prefix="kvlab-") as scratch, settings.backend.configured(), torch.no_grad():
            outcomes = job.runner.run(Context(settings, shared, Path(scratch), unfinished))
            row = {**_row(job, device), "status": "ok", "seconds": time.perf_counter() - started}
            if "policy" in job.runner.uses and "calibration_text" in record["hashes"]:
                row |= calibration_columns(Context(settings, shared))
            _commit(job, name, row, outcomes, record)
    except Exception as error:
        return fail(job, record, error, time.perf_counter() - started)
    remove(unfinished.parent)
    return JobStatus(name, "ok", outcomes[0].text)


def _unfinished(job: Job, name: str) -> Path:
    """The folder for the work that a job keeps as it goes. Work on other inputs, and under `force` all, is deleted."""
    folder = job.settings.out / "jobs" / f".unfinished-{job.metadata.settings_hash[:12]}" / name
    for earlier in folder.parent.glob("*"):
        if job.settings.force or earlier != folder:
            remove(earlier)
    return folder


def skip(job: Job, name: str) -> JobStatus:
    out, metadata = job.settings.out, job.metadata
    if metadata.identity.label_given or metadata.identity.method_given:
        asked = {"overrides": metadata.overrides, "command": metadata.command}

        def renamed(row: Mapping[str, Any]) -> dict[str, Any]:
            return {} if _is_rival(row["job"] != name, row) else metadata.identity.renamed(row) | asked

        later = (f"{name}-{number}" for number in count(1))
        for row in (name, *takewhile(partial(finished, out), later)):
            amend_summary(out, row, renamed)
    return JobStatus(name, "skipped", str(_record(out, name).get("text", "")))


def _is_rival(later: bool, row: Mapping[str, Any]) -> bool:
    """A job's `later` rows have names of their own, unless they are parts of its one measurement."""
    return later and not row.get("part")


def fail(job: Job, record: Mapping[str, Any], error: Exception, seconds: float | None) -> JobStatus:
    """Write a `failed` row. `record` is that of `inspect`, with the `device`."""
    name, message = job_name(record, record["device"]), _explain(error, job)
    row = {**_row(job, record["device"]), "status": "failed", "error": message, "seconds": seconds}
    write_job(job.settings.out, name, row, {}, {**record, "traceback": "".join(traceback.format_exception(error))})
    return JobStatus(name, "refused" if isinstance(error, InputError) else "failed", message)


def _row(job: Job, device: str) -> dict[str, Any]:
    settings, metadata = job.settings, job.metadata
    served = {"model": "", "policy": "", "backend": "server"} if settings.server.in_use else {}
    return {
        **metadata.identity.columns(),
        "role": "own",
        "overrides": metadata.overrides,
        "command": metadata.command,
        "settings": metadata.settings_hash,
        "runner": job.runner.name,
        "model": settings.trace.name if settings.trace else settings.model.label,
        "policy": settings.policy.name if "policy" in job.runner.uses else "",
        "backend": device,
        **served,
    }


def _commit(job: Job, name: str, row: dict[str, Any], outcomes: Sequence[Outcome], record: dict[str, Any]) -> None:
    remarks = job.settings.model.remarks if "model" in record["hashes"] else []
    computed = [job.metrics.columns(outcome.tables) for outcome in outcomes]  # if a metric fails, no row is written
    # The job's own row is written last, since that row marks the job as finished.
    for number, outcome in reversed(list(enumerate(outcomes))):
        suffix = f"-{number}" if number else ""
        summary = {**row, **outcome.summary, **computed[number], "settings": row["settings"] + suffix}
        if _is_rival(number > 0, summary):
            label = summary["label"]
            summary |= job.metadata.identity.of_rival(label, outcome.summary.get("method", label)).columns()
        summary["shortfall"] = outcome.shortfall or None
        summary |= verdict_columns(summary)
        if missing := [*remarks, *interval_remarks(summary)]:
            summary["remarks"] = [*summary.get("remarks", ()), *missing]
        notes = {"text": outcome.text, "exports": list(outcome.exports)}
        write_job(job.settings.out, name + suffix, summary, outcome.tables, record | notes, outcome.exports)


def _record(out: Path, name: str) -> dict[str, Any]:
    with locked(out):
        return read_json(out / "jobs" / name / "job.json")


def deliver(out: Path, statuses: Sequence[JobStatus]) -> None:
    """Copy the finished jobs' exports to `out`. Where several exports have one name, the last job's is copied."""
    with locked(out):
        folders = [out / "jobs" / ended.job for ended in statuses if ended.status in ("ok", "skipped")]
        latest = {
            Path(export).name: folder
            for folder in filter(Path.is_dir, folders)  # another sweep may have superseded a job
            for export in read_json(folder / "job.json").get("exports", ())
        }
        for name, folder in latest.items():
            copies = (copy for kept in ("jobs", "superseded") for copy in (out / kept).glob(f"*/{name}"))
            if (out / name).is_file() and hash_file(out / name) not in map(hash_file, copies):
                set_aside(out / name)
            with atomic(out / name) as draft:
                shutil.copyfile(folder / name, draft)


def _explain(error: Exception, job: Job) -> str:
    if isinstance(error, InputError | JobError):
        return str(error)
    if is_disk_full(error):
        return f"The disk is full ({error}). Free some space, or point out=, KVLAB_CACHE or TMPDIR elsewhere."
    if not is_out_of_memory(error):
        return f"{type(error).__name__}: {error}"
    if job.settings.trace:
        return "Out of memory. Use a trace of shorter windows, or a backend with more memory."
    backend = job.settings.backend
    remedies = {
        job.runner.memory_remedy: True,
        "cache.tensors=disk": "cache" in job.runner.uses and job.settings.cache.on_device(backend),
        "backend.batch_size=1": backend.batch_size > 1,
        "yardstick=false": "yardstick" in job.runner.uses and job.settings.evaluation_options.has_yardstick(backend),
        "backend.dtype=bfloat16": backend.torch_dtype.itemsize > 2,
        "backend.device_map=auto": backend.device_map is None and not job.settings.model.shape,
        "fewer model.layers": bool(job.settings.model.shape),
    }
    return f"Out of memory. Try {' or '.join(remedy for remedy, applies in remedies.items() if applies)}."
