"""One encoded page as NumPy arrays, and as a safetensors file whose one metadata entry holds the rest as JSON."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from kvlab.errors import InputError, require
from kvlab.files.disk import atomic, user_path
from kvlab.numerics.lloyd import gaussian_levels
from kvlab.options import build
from kvlab.pages.header import PageHeader
from kvlab.pages.modes import decoder_of

FORMAT_VERSION = 1
_KEY = "kvlab_page"
_MAX_BYTES = 2**30


@dataclass(eq=False)
class EncodedPage:
    """A header and the parts of its mode; the other parts are None.

    `payload` is uint32. NumPy has no bfloat16, so an `escape_payload` of that type holds its bits as uint16.
    """

    header: PageHeader
    payload: np.ndarray | None = None
    scales: np.ndarray | None = None
    bias: np.ndarray | None = None
    codebooks: np.ndarray | None = None
    m2_sketch: np.ndarray | None = None
    m2_basis: np.ndarray | None = None
    m2_mean: np.ndarray | None = None
    escape_payload: np.ndarray | None = None
    escape_scales: np.ndarray | None = None

    requested_mode: str | None = None
    trial_quant_error: float | None = None
    trial_token_p95_error: float | None = None

    runtime_page_mean: np.ndarray | None = None
    runtime_page_sketch: np.ndarray | None = None
    runtime_page_min: np.ndarray | None = None
    runtime_page_max: np.ndarray | None = None

    full_page_decode_calls: int = 0
    decode_group_calls: int = 0

    @property
    def parts(self) -> dict[str, np.ndarray]:
        """The parts that are there, by name."""
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    @property
    def summaries(self) -> dict[str, np.ndarray]:
        """The summaries that are there. No decoder needs them, so they are outside the byte counts."""
        return {name: getattr(self, name) for name in SUMMARIES if getattr(self, name) is not None}

    @property
    def lut_segment_count(self) -> int:
        return self.codebooks.shape[1] if self.codebooks is not None and self.codebooks.ndim == 3 else 1

    @property
    def levels(self) -> np.ndarray | None:
        """The eight levels of a T3 page. All pages share them, so they cost nothing."""
        return np.array(gaussian_levels(3), np.float32) if self.header.mode_default == "T3" else None

    @property
    def payload_nbytes(self) -> int:
        return sum(part.nbytes for name, part in self.parts.items() if name.endswith("payload"))

    @property
    def metadata_nbytes(self) -> int:
        """All other parts, and the header as JSON."""
        return self.total_nbytes - self.payload_nbytes

    @property
    def total_nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values()) + len(self.header.to_json().encode())

    def save(self, path: str | Path) -> None:
        save_page(self, path)

    @staticmethod
    def load(path: str | Path) -> EncodedPage:
        return load_page(path)


_ARRAYS = [name for name, hint in EncodedPage.__annotations__.items() if "ndarray" in hint]
SUMMARIES = tuple(name for name in _ARRAYS if name.startswith("runtime_page_"))
PARTS = tuple(name for name in _ARRAYS if name not in SUMMARIES)


@dataclass(frozen=True)
class _Record:
    version: int
    header: PageHeader
    requested_mode: str | None
    trial_quant_error: float | None
    trial_token_p95_error: float | None


def save_page(page: EncodedPage, path: str | Path) -> None:
    """Write `page` to the file `path`. Its counts of decodes are not kept."""
    decoder_of(page.header, page.parts)
    arrays = {name: np.ascontiguousarray(array) for name, array in (page.parts | page.summaries).items()}
    planned = (page.requested_mode, page.trial_quant_error, page.trial_token_p95_error)
    record = asdict(_Record(FORMAT_VERSION, page.header, *planned))
    build(_Record, record, "page")  # never write what cannot be read back
    text = json.dumps({**record, "crc32": _checksum(record, arrays)}, sort_keys=True)
    data = safetensors.numpy.save(arrays, {_KEY: text})
    require(len(data) <= _MAX_BYTES, "A page file holds 1 GiB at most. Cut the tokens into several pages.")
    try:
        with atomic(user_path(path)) as draft:
            draft.write_bytes(data)
    except OSError as error:
        raise InputError(f"Could not write the page file {path}: {error.strerror}. Choose another path.") from None


def load_page(path: str | Path) -> EncodedPage:
    """The page in the file `path`. A file that is damaged, or of a later version, raises `InputError`."""
    file = user_path(path)
    require(file.is_file(), f"There is no page file at {path}.")
    try:
        require(file.stat().st_size <= _MAX_BYTES, "it is larger than 1 GiB, which no page file is.")
        return _read(file)
    except InputError as error:
        raise InputError(f"Cannot load the page file {path}: {error}") from None
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        # TypeError and AttributeError are how safetensors reports a number type that NumPy lacks.
        raise InputError(f"Cannot load the page file {path}: it is damaged or is no page file ({error}).") from None


def _read(path: Path) -> EncodedPage:
    with safetensors.safe_open(path, "np") as file:
        text = (file.metadata() or {}).get(_KEY, "")
        require(text, f"it has no '{_KEY}' entry, so save_page did not write it.")
        fields = json.loads(text)
        require(isinstance(fields, dict) and "version" in fields, "it has no format version.")
        require(
            fields["version"] == FORMAT_VERSION,
            f"it has format version {fields['version']!r}, and this kvlab reads {FORMAT_VERSION}. Upgrade kvlab.",
        )
        names = file.keys()
        for name in names:
            require(name in PARTS + SUMMARIES, f"'{name}' is not a part of any page.")
        arrays = {name: file.get_tensor(name) for name in names}
    stated = fields.pop("crc32", None)
    record = build(_Record, fields, "")
    planned: dict[str, Any] = {name: value for name, value in vars(record).items() if name != "version"}
    page = EncodedPage(**planned, **arrays)
    decoder_of(page.header, page.parts)
    require(stated == _checksum(fields, arrays), "its checksum does not match, so it is damaged. Save the page again.")
    return page


def _checksum(record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> int:
    shapes = {name: [array.dtype.name, *array.shape] for name, array in arrays.items()}
    crc = zlib.crc32(json.dumps([record, shapes], sort_keys=True).encode())
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].tobytes(), crc)
    return crc
