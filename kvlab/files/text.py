"""Reading text and JSON however they were saved: the one place that decodes a user's bytes."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvlab.errors import InputError, require

MAX_JSON_BYTES = 64 << 20  # of a JSON file, or of one line of JSONL
_CHUNK = 1 << 14
_SAVE_AS = "Save it as UTF-8 text (iconv -f cp1252 -t utf-8 converts a Windows file)."
_UNPACK, _EXPORT = "Unpack it first.", "Export it as JSONL or plain text."
_BINARY_KINDS: dict[bytes | tuple[bytes, ...], tuple[str, str]] = {
    b"PAR1": (
        "a Parquet file",
        "Export it as JSONL: pandas.read_parquet(FILE).to_json(OUT, orient='records', lines=True).",
    ),
    (b"ARROW1", b"\xff\xff\xff\xff"): ("an Arrow file", _EXPORT),
    b"SQLite format 3": ("an SQLite database", _EXPORT),
    b"%PDF-": ("a PDF file", _EXPORT),
    b"PK\x03\x04": ("a zip archive, or an Excel or Word file", "Unpack it, or export it as JSONL or plain text."),
    b"\x1f\x8b": ("a gzip file", _UNPACK),
    b"BZh9": ("a bzip2 file", _UNPACK),
    b"\xfd7zXZ": ("an xz file", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("a zstd file", _UNPACK),
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")  # no text in a one-byte encoding has these


def require_file(path: Path) -> None:
    """Refuse a path that is not a readable, ordinary file."""
    try:
        require(path.exists(), f"There is no file {path}. Check the path; a relative one starts at {Path.cwd()}.")
        require(path.is_file(), f"{path} is a folder or a pipe. Name an ordinary file.")
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _refuse_binary(path: Path, head: bytes) -> None:
    """For a file that is no clean text: if its first bytes show that no encoding is to blame, say what it is."""
    for magic, (kind, fix) in _BINARY_KINDS.items():
        require(not head.startswith(magic), f"{path} is {kind}, not text. {fix}")
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    require(wide or not _CONTROL.search(head), f"{path} is a binary file, not text. {_EXPORT}")


def text_chunks(path: Path, start: int = 0) -> Iterator[str]:
    """A file's text piece by piece, with "\\n" for every line end, from the character that byte `start` is part of."""
    require_file(path)
    with path.open("rb") as file:
        head = file.peek(_CHUNK)
        encoding = json.detect_encoding(head[:4])  # any of UTF-8, -16 and -32, for any text
        characters = codecs.getincrementaldecoder(encoding)("ignore")
        # The decoder needs the byte order mark, and then the few bytes before `start`.
        characters.decode(file.read(min(start, 4)))
        file.seek(max(file.tell(), start - start % 4 - 4))
        characters.decode(file.read(start - file.tell()))
        characters.errors = "strict"
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        line = 1
        while True:
            data = file.read(_CHUNK)
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                _refuse_binary(path, head)
                line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
                where = "near its end" if start else f"line {line}"
                byte = error.object[error.start]
                raise InputError(
                    f"{path}, {where}: byte {byte:#04x} is not {error.encoding.upper()}. {_SAVE_AS}"
                ) from None
            if "\0" in text:
                _refuse_binary(path, head)
                raise InputError(f"{path} holds zero bytes, so it is damaged or is not text. Restore it.")
            line += text.count("\n")
            yield text
            if not data:
                return


def read_text(path: Path, limit: int) -> str:
    """The whole text of a file of at most `limit` bytes."""
    require_file(path)
    size = path.stat().st_size
    require(size <= limit, f"{path} has {size:,} bytes; the limit for such a file is {limit:,}. Check the path.")
    return "".join(text_chunks(path))


def _json_object(text: str, where: str, fix: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except RecursionError:
        raise InputError(f"{where}: the JSON is nested too deeply. {fix}") from None
    except ValueError as error:
        # Within one line of JSONL, the parser's own "line 1" would mislead.
        cause = str(error) if "\n" in text else str(error).replace("line 1 ", "")
        raise InputError(f"{where}: not valid JSON ({cause}). {fix}") from None
    require(isinstance(value, dict), f"{where}: expected a JSON object, found {type(value).__name__}. {fix}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    return _json_object(read_text(path, MAX_JSON_BYTES), str(path), "Restore the file or download it again.")


def _lines(path: Path, start: int) -> Iterator[str]:
    pending: list[str] = []
    size = 0
    for chunk in text_chunks(path, start):
        *ended, rest = chunk.split("\n")
        for piece in ended:
            yield "".join([*pending, piece])
            pending, size = [], 0
        pending.append(rest)
        size += len(rest)
        require(size <= MAX_JSON_BYTES, f"{path} has a line of over {MAX_JSON_BYTES:,} characters. Split it up.")
    yield "".join(pending)


def json_lines(path: Path, start: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSONL file with its place, for messages. A `start` past 0 skips the line with that byte."""
    for number, line in enumerate(_lines(path, start), 1):
        # Files joined with cat keep a byte order mark at each seam.
        line = line.removeprefix("\ufeff")
        if line.strip() and not (start and number == 1):
            where = f"{path}, a line near its end" if start else f"{path}, line {number}"
            yield where, _json_object(line, where, "Write one JSON object on each line, with no array around them.")
