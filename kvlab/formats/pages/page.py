"""One encoded page as NumPy arrays, and as a safetensors file whose one metadata entry holds the rest as JSON.

That entry is `kvlab_page`. It has `version`, `header`, `requested_mode`, `trial_quant_error`, `trial_token_p95_error`,
and a `crc32` over those and the arrays.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvlab.errors import InputError, explained, require
from kvlab.files.disk import user_path
from kvlab.files.tensors import Envelope
from kvlab.formats.pages.header import PageHeader
from kvlab.formats.pages.modes import decoder_of
from kvlab.numerics.lloyd import gaussian_levels
from kvlab.options import build

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_MAX_BYTES = 2**30
_INDEX_BYTES = 4096  # the names, shapes and offsets of all parts take less than this in a file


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

    full_page_decode_calls: int = 0  # how often `decode_page` has read this object
    decode_group_calls: int = 0  # the same for `decode_group`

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
        """How many runs of tokens have a codebook each in an M1 page. Any other page has 1."""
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
        """The bytes of the parts other than the payload, and of the header as JSON."""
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
    header: PageHeader
    requested_mode: str | None
    trial_quant_error: float | None
    trial_token_p95_error: float | None


def _crc32(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    shapes = {name: [str(x.dtype).removeprefix("torch."), *x.shape] for name, x in tensors.items()}
    crc = zlib.crc32(json.dumps([header, shapes], sort_keys=True).encode())
    for _, x in sorted(tensors.items()):
        crc = zlib.crc32(x.reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


_FILE = Envelope(
    name="a page file",
    versions=(1,),
    digest=_crc32,
    required=("kvlab_page",),
    version_key="version",
    checksum_key="crc32",
    json_key="kvlab_page",
    private=False,
)


def save_page(page: EncodedPage, path: str | Path) -> None:
    """Write `page` to the file `path`. Its counts of decodes are not kept."""
    decoder_of(page.header, page.parts)
    record = asdict(_Record(page.header, page.requested_mode, page.trial_quant_error, page.trial_token_p95_error))
    build(_Record, record, "page")  # never write what cannot be read back
    arrays = page.parts | page.summaries
    size = sum(array.nbytes for array in arrays.values()) + len(json.dumps(record)) + _INDEX_BYTES
    require(size <= _MAX_BYTES, "A page file holds 1 GiB at most. Cut the tokens into several pages.")
    try:
        _FILE.write(user_path(path), {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, record)
    except OSError as error:
        raise InputError(f"Could not write the page file {path}: {error.strerror}. Choose another path.") from None


def load_page(path: str | Path) -> EncodedPage:
    """The page in the file `path`. A file that is damaged, or of a later version, raises `InputError`."""
    file = user_path(path)
    require(file.is_file(), f"There is no page file at {path}.")
    require(file.stat().st_size <= _MAX_BYTES, f"{path} is larger than 1 GiB, which no page file is.")
    with explained("Cannot load the page file: "):
        tensors, header = _FILE.read(file)
    with explained(f"Cannot load the page file {path}: "):
        for name, x in tensors.items():
            require(name in PARTS + SUMMARIES, f"'{name}' is not a part of any page.")
            require(x.dtype in _NUMPY_FLOATS or not x.is_floating_point(), f"NumPy lacks the type of '{name}'.")
        record = build(_Record, {key: header[key] for key in header.keys() - {"version", "crc32"}}, "")
        arrays: dict[str, Any] = {name: x.numpy().copy() for name, x in tensors.items()}
        page = EncodedPage(**vars(record), **arrays)
        decoder_of(page.header, page.parts)
    return page
