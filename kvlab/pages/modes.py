"""Between headers and codecs: what a codec writes in a header, and which codec and parts a header calls for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kvlab.codecs.base import Codec
from kvlab.codecs.formats.escape import Escape
from kvlab.codecs.formats.grouped import PageMode
from kvlab.codecs.formats.lookup import Lookup
from kvlab.codecs.formats.lowrank import LowRank, Projection
from kvlab.codecs.formats.turbo3 import Turbo3
from kvlab.codecs.formats.uniform import Uniform
from kvlab.errors import require
from kvlab.numerics.packing import packed_words
from kvlab.options import build
from kvlab.pages.header import PageHeader

Arrays = dict[str, np.ndarray]
Expected = dict[str, tuple[str, tuple[int, ...]]]
"""The type and shape of each part."""

_SCHEMES: dict[type[Codec], str] = {
    Uniform: "affine",
    Lookup: "lut",
    LowRank: "sketch",
    Escape: "affine",
    Projection: "project",
    Turbo3: "turbo3",
}
_GROUP_SIZE = 32  # M3 has no groups of its own, but can be read in groups like the others
_COEFFICIENT_BITS = 16


def check_mode(codec: Codec) -> None:
    require(
        type(codec) in _SCHEMES,
        f"A page header describes M0 to M4 and T3, not '{codec.name}'. Call that codec's own encode and decode.",
    )


def describe(codec: Codec, head_dim: int, **fields: Any) -> PageHeader:
    """The header of a page of one of the six modes. `fields` give its place and length, and the planner's verdict."""
    check_mode(codec)
    size = getattr(codec, "group_size", _GROUP_SIZE)
    groups = -(-head_dim // size)
    coding = {
        "head_dim": head_dim,
        "padded_head_dim": groups * size,
        "group_size": size,
        "num_groups": groups,
        "bits": codec.nominal_bits or _COEFFICIENT_BITS,
        "words_per_group": packed_words(size, getattr(codec, "bits", 0)),
        "mode_default": codec.mode,
        "layout": getattr(codec, "layout", "group_major"),
        "quant_scheme": getattr(codec, "scheme", _SCHEMES[type(codec)]),
        "escape_dtype": getattr(codec, "dtype", PageHeader.escape_dtype),
        "project_basis": getattr(codec, "basis", PageHeader.project_basis),
    }
    return build(PageHeader, coding | fields, "")


def decoder_of(header: PageHeader, parts: Arrays) -> PageMode:
    """The codec that decodes a page. Raises `InputError`, naming the part, unless its parts are as the header says."""
    mode = header.mode_default
    require(mode in _READERS, f"There is no page mode '{mode}'. Choose from: {', '.join(_READERS)}.")
    for name, part in parts.items():
        require(isinstance(part, np.ndarray), f"The part '{name}' must be a NumPy array, not {type(part).__name__}.")
    codec, expected = _READERS[mode](parts, header)
    for name, (dtype, shape) in expected.items():
        part = _part(parts, name)
        require(
            (part.dtype, part.shape) == (dtype, shape),
            f"The part '{name}' is {part.dtype} {list(part.shape)}, but the header calls for {dtype} {list(shape)}.",
        )
    for name in parts:
        require(name in expected, f"This {mode} page holds the part '{name}', which its header does not call for.")
    return codec


def _part(parts: Arrays, name: str) -> np.ndarray:
    require(name in parts, f"This page is missing its part '{name}'.")
    return parts[name]


def _length(parts: Arrays, name: str, axis: int, axes: int = 3) -> int:
    """A size that the header leaves out, from a part that must have so many `axes`."""
    part = _part(parts, name)
    require(part.ndim == axes, f"The part '{name}' has {part.ndim} axes, but must have {axes}.")
    return part.shape[axis]


def _payload(header: PageHeader) -> Expected:
    words = packed_words(header.group_size, header.bits)
    require(header.words_per_group == words, f"words_per_group must be {words}, not {header.words_per_group}.")
    outer = (header.num_groups, header.token_count)
    return {"payload": ("uint32", (*(outer if header.layout == "group_major" else outer[::-1]), words))}


def _read_m0(parts: Arrays, header: PageHeader) -> tuple[PageMode, Expected]:
    options = {"bits": header.bits, "group_size": header.group_size, "layout": header.layout}
    codec = build(Uniform, {**options, "scheme": header.quant_scheme}, "header")
    names = ("scales", "bias") if codec.scheme == "affine" else ("scales",)
    return codec, _payload(header) | dict.fromkeys(names, ("float16", (header.token_count, header.num_groups)))


def _read_m1(parts: Arrays, header: PageHeader) -> tuple[PageMode, Expected]:
    segments = min(_length(parts, "codebooks", 1), header.token_count)
    codec = Lookup(header.bits, header.group_size, header.layout, segments)
    return codec, _payload(header) | {"codebooks": ("float16", (header.num_groups, segments, 2**header.bits))}


def _read_m2(parts: Arrays, header: PageHeader) -> tuple[PageMode, Expected]:
    rank, segments = _length(parts, "m2_sketch", 2), min(_length(parts, "m2_basis", 0, axes=4), header.token_count)
    groups, size = header.num_groups, header.group_size
    # Only its mean shows that a page is centred, so one that is not holds a mean of no segments.
    centred = _length(parts, "m2_mean", 0) > 0
    return LowRank(rank, size, centred, segments), {
        "m2_sketch": ("float16", (header.token_count, groups, rank)),
        "m2_basis": ("float16", (segments, groups, rank, size)),
        "m2_mean": ("float16", (segments if centred else 0, groups, size)),
    }


def _read_m3(parts: Arrays, header: PageHeader) -> tuple[PageMode, Expected]:
    codec = build(Escape, {"dtype": header.escape_dtype}, "header")
    held = "uint16" if codec.dtype == "bfloat16" else codec.dtype
    scales: Expected = {"escape_scales": ("float16", (header.token_count,))} if codec.dtype == "int8" else {}
    return codec, {"escape_payload": (held, (header.token_count, header.head_dim)), **scales}


def _read_m4(parts: Arrays, header: PageHeader) -> tuple[PageMode, Expected]:
    rank, groups, size = _length(parts, "m2_sketch", 2), header.num_groups, header.group_size
    basis: Expected = {"m2_basis": ("float16", (groups, rank, size))} if header.project_basis == "svd" else {}
    return Projection(rank, size, header.project_basis), {
        "m2_sketch": ("float16", (header.token_count, groups, rank)),
        "m2_mean": ("float16", (groups, size)),
        **basis,
    }


def _read_t3(parts: Arrays, header: PageHeader) -> tuple[PageMode, Expected]:
    codec = Turbo3(header.group_size, header.layout).with_bits(header.bits)
    return codec, _payload(header) | {"scales": ("float16", (header.token_count, header.num_groups))}


_READERS: dict[str, Callable[[Arrays, PageHeader], tuple[PageMode, Expected]]] = {
    "M0": _read_m0,
    "M1": _read_m1,
    "M2": _read_m2,
    "M3": _read_m3,
    "M4": _read_m4,
    "T3": _read_t3,
}
