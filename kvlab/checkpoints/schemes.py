"""The quantization schemes of safetensors checkpoints: pairing codes with scales, and decoding them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvlab.checkpoints.shards import Raw, raw_tensors
from kvlab.checkpoints.stored import Box, Stored, covering
from kvlab.errors import InputError, require
from kvlab.files.text import read_json
from kvlab.numerics.floats import decode_e2m1, decode_e8m0
from kvlab.numerics.packing import unpack_bytes

DEFAULT_BLOCK = (128, 128)
_PLAIN = {"F64": "fp64", "F32": "fp32", "F16": "fp16", "BF16": "bf16", "I64": "int64", "BOOL": "bool"}
_FP8 = ("F8_E4M3", "F8_E5M2")
_KNOWN = "kvlab reads FP8 and MXFP4 safetensors, and GGUF. Use one of those, or the unquantized model."


@dataclass(frozen=True)
class Plain(Stored):
    raw: Raw

    def decode(self, box: Box, dtype: torch.dtype) -> Tensor:
        return self.raw.read(box).to(dtype, copy=True)


@dataclass(frozen=True)
class ScaledFp8(Stored):
    """FP8 codes times one scale for each `block`. A channel or the whole tensor is a block too."""

    codes: Raw
    scales: Raw
    block: tuple[int, ...]

    def decode(self, box: Box, dtype: torch.dtype) -> Tensor:
        blocks = tuple(covering(axis, size)[0] for axis, size in zip(box, self.block, strict=True))
        # Scales may leave out trailing axes of length one.
        scales = self.scales.read(blocks[: len(self.scales.shape)]).to(dtype).reshape([len(run) for run in blocks])
        for dim, (axis, size, run) in enumerate(zip(box, self.block, blocks, strict=True)):
            if len(run) > 1:
                scales = scales.index_select(dim, torch.arange(axis.start, axis.stop, axis.step) // size - run.start)
        return self.codes.read(box).to(dtype) * scales


@dataclass(frozen=True)
class Mxfp4(Stored):
    """Groups of 32 E2M1 codes, low nibble first, each with one power-of-two scale."""

    blocks: Raw
    scales: Raw

    def decode(self, box: Box, dtype: torch.dtype) -> Tensor:
        groups, wanted = covering(box[-1], 32)
        packed = self.blocks.read((*box[:-1], groups, range(16)))
        scales = decode_e8m0(self.scales.read((*box[:-1], groups)).view(torch.uint8))
        return decode_e2m1(unpack_bytes(packed, 4, 32)).to(dtype).mul_(scales[..., None]).flatten(-2)[..., wanted]


def _quantization_config(folder: Path) -> dict[str, Any] | None:
    """What the folder's config.json says about quantization, if anything."""
    path = folder / "config.json"
    config = read_json(path) if path.is_file() else {}
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and (found := section.get("quantization_config") or section.get("quantization")):
            require(isinstance(found, dict), f"{path} names an unknown scheme, {found!r}. {_KNOWN}")
            return found
    return None


def is_quantized_folder(folder: Path) -> bool:
    """Whether the config names a scheme, known or not, or a weight is stored as codes although it names none."""
    return _quantization_config(folder) is not None or any(
        raw.dtype not in _PLAIN and name.endswith(("weight", "weight_packed", "proj", "blocks"))
        for file in folder.glob("model*.safetensors")
        for name, raw in raw_tensors(file).items()
    )


def stated_block(folder: Path) -> Any:
    """The block size in the folder's config, or None. Refuses a config of any scheme that is not read here."""
    config = _quantization_config(folder)
    if config is None:
        return None
    method, block = str(config.get("quant_method")).lower(), config.get("weight_block_size")
    known = method in ("fp8", "fbgemm_fp8", "mxfp4") or (method, config.get("quant_algo")) == ("modelopt", "FP8")
    if method == "compressed-tensors":
        try:
            weights = [group["weights"] for group in config["config_groups"].values() if group.get("weights")]
            known = all((rule["type"], rule["num_bits"]) == ("float", 8) for rule in weights)
            stated = {tuple(rule["block_structure"]) for rule in weights if rule.get("block_structure")}
        except (KeyError, TypeError, AttributeError):
            known, stated = False, set()
        # A transform rotates the weights, so that they are no longer the model's own.
        known = known and len(stated) <= 1 and not config.get("transform_config")
        method, block = f"{method}, {config.get('format')}", next(iter(stated), None)
    require(known, f"{folder} is quantized by an unknown scheme ({method}). {_KNOWN}")
    return block


def _scaled_fp8(codes: Raw, scales: Raw, block: tuple[int, int] | None) -> ScaledFp8:
    shape, inverse = codes.shape, scales.name.endswith("_inv")
    require(
        scales.dtype in ("F64", "F32", "F16", "BF16", "F8_E8M0") and len(shape) >= 2,
        f"'{codes.name}' {list(shape)} with scales of type {scales.dtype} is an unknown scheme. {_KNOWN}",
    )
    blocked = (*[1] * (len(shape) - 2), *(block or DEFAULT_BLOCK))
    grid = tuple(math.ceil(size / step) for size, step in zip(shape, blocked, strict=True))
    if (inverse or block) and scales.shape == grid:
        scheme, sizes = "fp8_block", blocked
    elif scales.shape in ((), (1,)) or (not inverse and scales.shape == (1,) * len(shape)):
        scheme, sizes = "fp8_tensor", shape
    elif not inverse and scales.shape in (shape[:-1], (*shape[:-1], 1)):
        scheme, sizes = "fp8_channel", (*[1] * (len(shape) - 1), shape[-1])
    else:
        raise InputError(
            f"'{scales.name}' has shape {list(scales.shape)}, which does not fit '{codes.name}' {list(shape)}"
            + (f" in blocks of {list(blocked[-2:])}. " if inverse or block else " per tensor or per channel. ")
            + "State the block size as weight_block_size in config.json's quantization_config, or as block_size."
        )
    return ScaledFp8(shape, scheme, codes.nbytes + scales.nbytes, codes, scales, sizes)


def _mxfp4(blocks: Raw, scales: Raw) -> Mxfp4:
    require(
        scales.dtype in ("U8", "F8_E8M0") and scales.shape and blocks.shape == (*scales.shape, 16),
        f"'{blocks.name}' {list(blocks.shape)} and '{scales.name}' {list(scales.shape)} are an unknown scheme: "
        f"MXFP4 is uint8 [..., groups, 16] with uint8 [..., groups]. {_KNOWN}",
    )
    shape = (*scales.shape[:-1], scales.shape[-1] * 32)
    return Mxfp4(shape, "mxfp4", blocks.nbytes + scales.nbytes, blocks, scales)


def pair_up(raws: dict[str, Raw], block: tuple[int, int] | None) -> dict[str, Stored]:
    """The logical tensors. Every raw tensor must be plain or part of a known scheme, so codes never pass as values."""
    rest = dict(raws)
    tensors: dict[str, Stored] = {}

    def scale_of(codes: Raw, *names: str) -> Raw:
        found = [name for name in names if name in rest]
        require(
            found,
            f"'{codes.name}' in {codes.path} is quantized, but its scale '{names[0]}' is missing. "
            "If the checkpoint has several shards, name their folder.",
        )
        del rest[codes.name]
        return rest.pop(found[0])

    for name, raw in raws.items():
        if raw.dtype in _FP8 and name in rest and not name.endswith("_scale"):
            tensors[name] = _scaled_fp8(raw, scale_of(raw, f"{name}_scale_inv", f"{name}_scale"), block)
        elif raw.dtype == "U8" and name.endswith(("_blocks", ".blocks")):
            stem = name.removesuffix("blocks")
            require(stem[:-1] not in raws, f"{raw.path} holds both '{stem[:-1]}' and '{name}'. Keep one of them.")
            tensors[stem[:-1]] = _mxfp4(raw, scale_of(raw, f"{stem}scales"))

    for name, raw in rest.items():
        # Old checkpoints keep their causal mask as bytes.
        mask = raw.dtype == "U8" and name.endswith((".attn.bias", ".attention.bias"))
        require(
            (raw.dtype in _PLAIN or mask) and not name.endswith("weight_zero_point"),
            f"'{name}' in {raw.path} holds {raw.dtype} codes of an unknown scheme. {_KNOWN}",
        )
    for name, raw in rest.items():
        require(
            not name.endswith(("_scale_inv", "weight_scale")) or name.endswith("input_scale_inv"),
            f"'{name}' in {raw.path} scales no FP8 weight. If the checkpoint has several shards, name their folder; "
            "if the weight was already multiplied out, remove the scale.",
        )
        tensors[name] = Plain(raw.shape, _PLAIN.get(raw.dtype, "uint8"), raw.nbytes, raw)
    return tensors
