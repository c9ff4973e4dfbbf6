"""The running text of a txt, JSONL or parquet file, read from its start or from its end, and no further than needed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from kvlab.data.tokenizer import require_unicode
from kvlab.errors import InputError, require, suggest
from kvlab.files.text import json_lines, require_file, text_chunks

JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BETWEEN_RECORDS = "\n\n"


class Text(Protocol):
    def pieces(self) -> Iterator[str]:
        """The text from its start, lazily."""

    def ending(self, size: int) -> tuple[str, bool]:
        """About the last `size` characters, and whether they are the whole text."""


@dataclass(frozen=True)
class HeldText:
    text: str

    def pieces(self) -> Iterator[str]:
        yield self.text

    def ending(self, size: int) -> tuple[str, bool]:
        return self.text[-size:], size >= len(self.text)


@dataclass(frozen=True)
class _PlainFile:
    path: Path

    def pieces(self) -> Iterator[str]:
        return text_chunks(self.path)

    def ending(self, size: int) -> tuple[str, bool]:
        start = max(0, self.path.stat().st_size - size)
        return "".join(text_chunks(self.path, start)), start == 0


def _choose_field(field: str | None, names: Iterable[str], where: str) -> str:
    names = list(names)
    if field is None and len(names) == 1:
        return names[0]
    field = field or "text"
    hint = "Use data=chat for conversations." if "messages" in names else suggest(field, names)
    require(field in names, f"{where} has no field '{field}'. Set data.field to the one that holds the text. {hint}")
    return field


def _joined(records: Iterable[tuple[str, Mapping[str, object]]], field: str | None) -> Iterator[str]:
    """The records' texts with a blank line between them. Null and empty ones hold no text to keep."""
    separator = ""
    for where, record in records:
        field = _choose_field(field, record, where)
        text = record[field]
        if text is None or text == "":
            continue
        if not isinstance(text, str):
            fix = "Use data=chat for conversations." if field == "messages" else "Set data.field to a field of text."
            raise InputError(f"{where}: the field '{field}' holds {type(text).__name__}, not text. {fix}")
        yield separator + require_unicode(text, where).replace("\r\n", "\n").replace("\r", "\n")
        separator = _BETWEEN_RECORDS


@dataclass(frozen=True)
class _JsonlFile:
    path: Path
    field: str | None

    def pieces(self) -> Iterator[str]:
        return _joined(json_lines(self.path), self.field)

    def ending(self, size: int) -> tuple[str, bool]:
        start = max(0, self.path.stat().st_size - size)
        return "".join(_joined(json_lines(self.path, start), self.field)), start == 0


@dataclass(frozen=True)
class _ParquetFile:
    path: Path
    field: str | None

    def _records(self, last: int | None = None) -> Iterator[tuple[str, Mapping[str, object]]]:
        """Every row of the chosen column, or only the `last` so many."""
        try:
            with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                field = _choose_field(self.field, file.schema_arrow.names, str(self.path))
                first = 0 if last is None else file.metadata.num_rows - last
                row = 0
                for group in range(file.num_row_groups):
                    rows = file.metadata.row_group(group).num_rows
                    if row + rows <= first:
                        row += rows
                        continue
                    for batch in file.iter_batches(64, row_groups=[group], columns=[field], use_threads=False):
                        skipped = min(max(first - row, 0), len(batch))
                        for number, record in enumerate(batch.slice(skipped).to_pylist(), row + skipped + 1):
                            yield f"{self.path}, row {number}", record
                        row += len(batch)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(f"{self.path} is not a whole parquet file ({error}). Write or fetch it again.") from None

    def pieces(self) -> Iterator[str]:
        return _joined(self._records(), self.field)

    def ending(self, size: int) -> tuple[str, bool]:
        rows = 64
        while True:
            records = list(self._records(rows))
            text = "".join(_joined(records, self.field))
            if len(text) > size or len(records) < rows:
                return text[-size:], len(text) <= size
            rows *= 4


def open_text(path: Path, field: str | None) -> Text:
    """The text of a file, by its suffix. `field` picks the column of JSONL and parquet."""
    require_file(path)
    suffix = path.suffix.lower()
    require(
        suffix not in (".csv", ".tsv"),
        f"{path} is a table, and its delimiters would be scored as text. Save the column as .txt, .jsonl or .parquet.",
    )
    if suffix == ".parquet":
        return _ParquetFile(path, field)
    return _JsonlFile(path, field) if suffix in JSONL_SUFFIXES else _PlainFile(path)
