"""The tables of one or several result folders, read as if they were one."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kvlab.errors import InputError, require, suggest
from kvlab.results.methods import with_methods
from kvlab.results.tables import SCHEMAS, common_schema, conform, read_table, table_names

_UNREAD = re.compile(r"^No (scored query|answer) read a stored token", re.MULTILINE)


class Folders:
    """Reads on demand. A job that several folders hold counts once, from the folder that has the most of it."""

    def __init__(self, paths: Sequence[Path]) -> None:
        require(paths, "Name at least one result folder.")
        for path in paths:
            _check(path)
        self.paths = tuple(dict.fromkeys(paths))
        self._held = {path: table_names(path) for path in self.paths}
        self.table_names = sorted({name for names in self._held.values() for name in names})
        self.home: dict[str, Path] = {}
        rows = [
            (row.get("status") != "ok", -len(self._held[path]), order, row["job"])
            for order, path in enumerate(self.paths)
            for row in read_table(path / "summary.parquet", ["job", "status"]).to_pylist()
        ]
        for *_, order, job in sorted(rows):
            self.home.setdefault(job, self.paths[order])

    def read(self, name: str, columns: Sequence[str] | None = None, jobs: Sequence[str] | None = None) -> pa.Table:
        """Table `name`, or its `job` column and `columns`, for all jobs or for `jobs`."""
        if name not in SCHEMAS and name not in self.table_names:
            raise InputError(f"These results have no table '{name}'. {suggest(name, {*SCHEMAS, *self.table_names})}")
        wanted = None if columns is None else list(dict.fromkeys(["job", *columns]))
        pieces, chosen = [], set(self.home if jobs is None else jobs)
        for path in self.paths:
            mine = [job for job, home in self.home.items() if home == path and job in chosen]
            if name in self._held[path]:
                file = path / f"{name}.parquet"
                piece = _completed(read_table(file)) if name == "summary" else read_table(file, wanted)
                keep = pc.is_in(piece["job"].cast(pa.string()), pa.array(mine, pa.string()))
                pieces.append(piece if pc.all(keep).as_py() else piece.filter(keep))
        schema = common_schema(name, [piece.schema for piece in pieces])
        for column in wanted or ():
            require(column in schema.names, f"Table '{name}' has no column '{column}'. {suggest(column, schema.names)}")
        schema = schema if wanted is None else pa.schema([schema.field(column) for column in wanted])
        return pa.concat_tables([conform(piece, schema) for piece in pieces or [schema.empty_table()]])

    @cached_property
    def summary(self) -> pd.DataFrame:
        return self.read("summary").to_pandas()

    def find(self, name: str) -> str:
        """The job that `name` stands for: its hash, its label, or the start of its hash."""
        if name in self.home:
            return name
        labels = self.summary["label"]
        jobs = list(self.summary["job"][labels == name]) or [
            job for job in self.home if len(name) >= 4 and job.startswith(name)
        ]
        require(jobs, f"No job is called '{name}'. {suggest(name, labels.dropna())}")
        require(len(jobs) == 1, f"'{name}' fits {len(jobs)} jobs. Name one of them: {', '.join(jobs)}.")
        return jobs[0]


def _completed(summary: pa.Table) -> pa.Table:
    """`summary` with each job's `method` and `unread`. The oldest folders tell of an unread codec in a remark alone."""
    unread = [
        row.get("unread") or ("its codec" if _UNREAD.search(str(row.get("remarks"))) else row.get("unread"))
        for row in summary.to_pylist()
    ]
    others = summary.select([name for name in summary.column_names if name != "unread"])
    return with_methods(others.append_column("unread", pa.array(unread, pa.string())))


def _check(path: Path) -> None:
    require(path.exists(), f"There is no result folder at {path}. Name a folder that a run wrote with out=.")
    require(path.is_dir(), f"{path} is a file. Name the result folder that holds summary.parquet.")
    if (path / "summary.parquet").is_file():
        return
    inside = sorted(str(found.parent) for found in path.glob("*/summary.parquet"))
    if (path / "jobs").is_dir():
        fix = "Its run was stopped early: run the same command again, and it resumes."
    elif inside:
        fix = f"These folders inside it do: {', '.join(inside[:5])}{', ...' if len(inside) > 5 else ''}"
    else:
        fix = "Name a folder that a run wrote with out=."
    raise InputError(f"{path} holds no summary.parquet. {fix}")
