"""A result folder: each job lands whole in `jobs/JOB/`, and the top-level tables are rebuilt from those folders."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from filelock import FileLock

from kvlab.errors import InputError, require
from kvlab.files.disk import atomic, remove, remove_abandoned, writing
from kvlab.files.text import read_json
from kvlab.results.tables import SCHEMAS, common_schema, conform, open_table, read_table, table_names, write_table

# Everything these match is written under the lock, so whoever holds it sees only what killed writers left.
_LEFTOVERS = ("jobs/.partial-*", ".partial-*.parquet", ".partial-*-report.html", "plots/.partial-*")
_JOINERS = {"remarks": "\n", "engine_checked": "\n", "runs_on": ", "}


def check_folder(out: Path) -> None:
    """Refuse an `out` that is a file or lies under one."""
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    require(nearest.is_dir(), f"out={out} cannot be a folder, as {nearest} is a file. Choose another out=.")


def check_out(out: Path) -> None:
    """Refuse an `out` that is a file, or whose tables could not be rebuilt and so would be lost."""
    check_folder(out)
    names = table_names(out)
    # Tables first: a job that starts beside this one makes jobs/ before it makes any table.
    if names and not (out / "jobs").is_dir():
        raise InputError(
            f"{out} holds {names[0]}.parquet but no jobs/ folder to rebuild it from, so writing there would destroy "
            "it. Choose another out=, or delete the folder."
        )


def check_landing(out: Path) -> None:
    """Refuse, before any work, an `out` in which a finished job could not land."""
    check_out(out)
    nearest = next(path for path in (out / "jobs", out, *out.absolute().parents) if path.exists())
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    require(writable, f"Results cannot be written in {nearest}. Choose another out=.")
    with locked(out):
        for folder in _job_folders(out):
            require(
                (folder / "summary.parquet").exists(),
                f"{folder} has no summary.parquet, so it is not kvlab's job. Choose another out=, or move it away.",
            )
            _peek(folder)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keep other writers out of `out`. A folder without jobs/ has none, and is left as it is."""
    if not (out / "jobs").is_dir():
        yield
        return
    with writing(out), FileLock(out / "jobs" / ".lock"):
        yield


def write_job(
    out: Path | str,
    job: str,
    summary: Mapping[str, Any],
    tables: Mapping[str, pd.DataFrame],
    record: Mapping[str, Any],
    files: Mapping[str, Path] = {},
) -> None:
    """Land a job in `out/jobs/job`: its summary row, `tables`, `record` as job.json, and copies of `files`.

    It takes the place of earlier jobs with the same name or the same `settings`. Failed ones are dropped; a finished
    one moves to `out/superseded/`, unless this is a finished rerun of that very job. The rows that an earlier job set
    beside its own, whose names and `settings` end in -1, -2 and so on, go with it.
    """
    out = _prepare(out)
    with locked(out), atomic(out / "jobs" / job) as draft:
        draft.mkdir()
        _write(draft / "summary.parquet", _summary_row({**summary, "job": job}))
        for name, frame in tables.items():
            _write(draft / f"{name}.parquet", _job_table(job, frame))
        text = json.dumps(dict(record), indent=2, ensure_ascii=False, default=str)
        (draft / "job.json").write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
        for name, source in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            copy = shutil.copytree if Path(source).is_dir() else shutil.copyfile
            copy(source, draft / name)
        _retire(out, job, summary.get("settings"), summary.get("status") == "ok")


def amend_summary(out: Path, job: str, **columns: str) -> None:
    """Change the text in some columns of a landed job's row."""
    path = out / "jobs" / job / "summary.parquet"
    with locked(out):
        _write(path, _summary_row(read_table(path).to_pylist()[0] | columns))


def finished(out: Path | str, job: str) -> bool:
    """Whether `job` has landed in `out` with status ok."""
    folder = Path(out) / "jobs" / job
    return (folder / "summary.parquet").is_file() and _peek(folder).get("status") == "ok"


def finished_by_inputs(out: Path) -> dict[str, str]:
    """The finished jobs in `out`, by the hash of all their inputs but the device."""
    with locked(out):
        done = [folder for folder in _job_folders(out) if "-" not in folder.name and finished(out, folder.name)]
        return {read_json(folder / "job.json").get("inputs", ""): folder.name for folder in done}


def rebuild(out: Path | str) -> None:
    """Write the top-level tables afresh from the job folders, in order of label and then job."""
    out = _prepare(out)
    with locked(out):
        for pattern in _LEFTOVERS:
            for leftover in out.glob(pattern):
                remove(leftover)
        remove_abandoned(out)
        folders = sorted(_job_folders(out), key=lambda folder: (_peek(folder).get("label") or "", folder.name))
        sources: dict[str, list[Path]] = {name: [] for name in SCHEMAS}
        for folder in folders:
            for name in table_names(folder):
                sources.setdefault(name, []).append(folder / f"{name}.parquet")
        for name, paths in sources.items():
            _merge(name, paths, out / f"{name}.parquet")
        for name in set(table_names(out)) - set(sources):
            remove(out / f"{name}.parquet")


def _prepare(out: Path | str) -> Path:
    check_out(Path(out))
    with writing(Path(out)):
        (Path(out) / "jobs").mkdir(parents=True, exist_ok=True)
    return Path(out)


def _job_folders(out: Path) -> list[Path]:
    paths = sorted((out / "jobs").iterdir()) if (out / "jobs").is_dir() else []
    return [path for path in paths if path.is_dir() and not path.name.startswith(".")]


def _peek(folder: Path) -> dict[str, Any]:
    return read_table(folder / "summary.parquet", ["status", "settings", "label"]).to_pylist()[0]


def _retire(out: Path, job: str, settings: str | None, ok: bool) -> None:
    for folder in _job_folders(out):
        same_job = folder.name == job
        if ok and (same_job or folder.name.startswith(f"{job}-")):
            continue
        earlier = _peek(folder)
        if not same_job and not (settings and f"{earlier.get('settings')}-".startswith(f"{settings}-")):
            continue
        # Renamed before it is deleted, so that a kill never leaves half a job among the jobs.
        keep = earlier.get("status") == "ok"
        target = out / "superseded" / folder.name if keep else folder.with_name(f".partial-failed-{folder.name}")
        target.parent.mkdir(exist_ok=True)
        remove(target)
        folder.rename(target)
        if not keep:
            remove(target)


def _summary_row(summary: Mapping[str, Any]) -> pa.Table:
    usual = SCHEMAS["summary"]
    columns = {}
    for name, value in summary.items():
        dtype = usual.field(name).type if name in usual.names else None
        if dtype == pa.string() and isinstance(value, list | tuple):
            value = _JOINERS.get(name, " ").join(map(str, value))
        if isinstance(value, str):
            # A file name that is not UTF-8 reaches Python with lone surrogates, which parquet cannot hold.
            value = value.encode(errors="backslashreplace").decode()
        column = pa.array([value], from_pandas=True)
        columns[name] = column if dtype is None else column.cast(dtype)
    return pa.table(columns)


def _job_table(job: str, frame: pd.DataFrame) -> pa.Table:
    frame = frame.drop(columns="job", errors="ignore").assign(job=job)
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return table.select(["job", *table.column_names[:-1]])


def _write(path: Path, table: pa.Table) -> None:
    """Write a job's table. A column without values loses the type that pandas guessed, so that other jobs decide it."""
    columns = [pa.nulls(len(table)) if column.null_count == len(table) else column for column in table.itercolumns()]
    table = pa.table(columns, names=table.column_names)
    write_table(path, table.schema, [table])


def _merge(name: str, paths: list[Path], target: Path) -> None:
    schemas = []
    for path in paths:
        with open_table(path) as file:
            schemas.append(file.schema_arrow)
    schema = common_schema(name, schemas)
    pieces: Any = map(read_table, paths)
    if name == "summary" and paths:
        # A row group for each one-row job would be mostly metadata.
        pieces = [pa.concat_tables([conform(piece, schema) for piece in pieces]).combine_chunks()]
    write_table(target, schema, pieces)
