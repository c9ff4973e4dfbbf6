"""The columns of the result tables, and their parquet files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from kvlab.errors import InputError, require
from kvlab.files.disk import atomic

FORMAT_VERSION = 1
_VERSION_KEY = b"kvlab_format_version"
_BESIDE_KEY = b"kvlab_tables"  # in a summary: the tables that were written with it
CONTEXTS = ("8k", "32k", "128k")
EXACT_AGES = ("sink", "recent", "exact")
# The flags of the table `tasks`. The summary has the mean of each under the same name.
ANSWER_FLAGS = (
    *("same_text", "loops", "loops_ref", "loops_log", "tool_agreement", "arguments_agreement"),
    *("json_valid", "json_valid_ref", "tool_match", "tool_match_ref", "arguments_match", "arguments_match_ref"),
    *("changed_call", "word_f1", "word_f1_ref"),
)


def _schema(*runs: tuple[str, pa.DataType]) -> pa.Schema:
    return pa.schema([(name, dtype) for names, dtype in runs for name in names.split()])


_TEXT, _REAL, _WHOLE, _FLAG = pa.string(), pa.float64(), pa.int64(), pa.bool_()
SCHEMAS = {
    "summary": _schema(
        ("job status label overrides model policy backend runs_on", _TEXT),
        ("bits_per_value stored_bits_per_value", _REAL),
        ("table_bytes", _WHOLE),
        ("quant_error token_p95_error nmse clipped attention_error attention_kl score_error topk_overlap", _REAL),
        ("ppl_ref ppl ppl_drift ppl_drift_low ppl_drift_high kl kl_low kl_high kl_p99 bf16_kl", _REAL),
        ("top1_agreement top1_low top1_high", _REAL),
        ("exact_match exact_match_ref answer_logprob answer_logprob_ref", _REAL),
        ("same_text first_difference agreement repetition repetition_ref", _REAL),
        ("scored_tokens", _WHOLE),
        ("seconds", _REAL),
        (" ".join(f"bytes_{context} exact_bytes_{context}" for context in CONTEXTS), _REAL),
        ("declared", _FLAG),
        ("runner settings protocol protocol_text resample schedule unread", _TEXT),
        ("engine_flags engine_checked remarks command error", _TEXT),
        ("task_score task_score_low task_score_high task_score_ref task_drop task_drop_low task_drop_high", _REAL),
        ("task_answers task_contexts", _WHOLE),
        (" ".join(flag for flag in ANSWER_FLAGS if flag != "same_text"), _REAL),
        ("method verdict shortfall", _TEXT),
        ("task_limit task_at_stake", _REAL),
        ("task_length task_cut_off", _WHOLE),
    ),
    "pages": _schema(
        ("job", _TEXT),
        ("window layer_id kv_head_id", _WHOLE),
        ("kind", _TEXT),
        ("token_start token_count channels", _WHOLE),
        ("requested_mode mode", _TEXT),
        ("bits", _REAL),
        ("age_bucket fallback_reason", _TEXT),
        ("payload_bytes metadata_bytes header_bytes", _WHOLE),
        ("quant_error token_p95_error nmse trial_quant_error trial_token_p95_error clipped", _REAL),
    ),
    "attention": _schema(
        ("job", _TEXT),
        ("window layer_id head_id", _WHOLE),
        ("output_error score_error attention_kl topk_overlap", _REAL),
    ),
    "tokens": _schema(
        ("job", _TEXT),
        ("window position token_id", _WHOLE),
        ("token_text", _TEXT),
        ("nll_ref nll kl", _REAL),
        ("top1_same", _FLAG),
    ),
}


@contextmanager
def open_table(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a table of a format that this version reads. One without a version, as pandas saves it, counts as 1."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            version = (file.schema_arrow.metadata or {}).get(_VERSION_KEY, b"1")
            require(
                version.isdigit() and int(version) <= FORMAT_VERSION,
                f"{path} has format version {version.decode(errors='replace')}, and this kvlab reads up to "
                f"{FORMAT_VERSION}. Upgrade kvlab.",
            )
            require("job" in file.schema_arrow.names, f"{path} has no 'job' column, so it is not a kvlab table.")
            yield file
    except PermissionError:
        raise InputError(f"You may not read {path}. Ask its owner for access, or choose another folder.") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot read the table {path}: {error}. Restore it, or delete it (with its job's folder, if it lies in "
            "one) and run the command again."
        ) from error


def read_table(path: Path, columns: Iterable[str] | None = None) -> pa.Table:
    """The file's table, or as many of `columns` as it has."""
    with open_table(path) as file:
        return file.read(None if columns is None else [name for name in columns if name in file.schema_arrow.names])


def write_table(path: Path, schema: pa.Schema, pieces: Iterable[pa.Table], beside: Sequence[str] = ()) -> None:
    """Write `pieces` one after another, holding one in memory at a time. A summary lists the tables `beside` it."""
    listed = {_BESIDE_KEY: "/".join(sorted(beside))} if beside else {}
    schema = schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION), **listed})
    with (
        atomic(path, private=True) as draft,  # tables hold prompts, replies and token ids
        pq.ParquetWriter(draft, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for piece in pieces:
            writer.write_table(conform(piece, schema))


def table_names(folder: Path) -> list[str]:
    """The result tables in `folder`. A user's own parquet file beside them is not one, nor is a copy of a table."""
    paths = sorted(path for path in folder.glob("*.parquet") if not path.name.startswith("."))
    listed = listed_tables(folder)
    return [
        path.stem for path in paths if path.stem in SCHEMAS or (path.stem in listed if listed else has_version(path))
    ]


def listed_tables(folder: Path) -> set[str]:
    """The tables that kvlab wrote with the folder's summary. Release 0.1.0 listed none."""
    return set(_metadata(folder / "summary.parquet").get(_BESIDE_KEY, b"").decode(errors="replace").split("/")) - {""}


def has_version(path: Path) -> bool:
    return _VERSION_KEY in _metadata(path)


def _metadata(path: Path) -> dict[bytes, bytes]:
    with suppress(pa.ArrowException, OSError, UnicodeError):
        return pq.read_schema(path).metadata or {}
    return {}


def common_schema(name: str, schemas: Iterable[pa.Schema]) -> pa.Schema:
    """A schema that holds every one of `schemas`, starting with the columns that table `name` always has."""
    usual = SCHEMAS.get(name, pa.schema([("job", _TEXT)]))
    found: dict[str, set[pa.DataType]] = {column: set() for column in usual.names}
    for schema in schemas:
        for field in schema:
            found.setdefault(field.name, set()).add(_plain(field.type))
    fallback = {field.name: {field.type} for field in usual}
    return pa.schema({key: _widest(types - {pa.null()} or fallback.get(key, types)) for key, types in found.items()})


def _plain(dtype: pa.DataType) -> pa.DataType:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return _TEXT if pa.types.is_large_string(dtype) else dtype


def _widest(types: set[pa.DataType]) -> pa.DataType:
    if len(types) == 1:
        return next(iter(types))
    if all(pa.types.is_integer(dtype) for dtype in types):
        return _WHOLE
    if all(pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or dtype == _FLAG for dtype in types):
        return _REAL
    return _TEXT


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """`table` with the columns and types of `schema`; those it lacks are null."""
    present = set(table.column_names)
    columns = [
        table[field.name].cast(field.type) if field.name in present else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)
