"""Checksums of a model's weights. They use integer arithmetic, so every device gives the same ones."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor

from kvlab.files.disk import hash_json, remembered
from kvlab.models.adapters import parts_in_effect
from kvlab.models.loading.dequantized import stored_weights
from kvlab.models.loading.source import ModelSource
from kvlab.models.private import saved_tensors

# A checksum that depends on the order of the values and a sum that does not, for each rounding or for the exact values.
Digest = list[list[int]]
SUM_MODULUS = 2**32

_WRAPPERS = re.compile(r"^((_orig_mod|base_model|model|transformer|language_model)\.)+|(_orig_mod|base_layer)\.")
# Older checkpoints store these buffers, which the model works out from its config.
_DERIVED = re.compile(r"(inv_freq|\.masked_bias|\.(attn|attention)\.bias)$")
_ROUNDINGS = torch.bfloat16, torch.float16
_ROW = 1024  # 64-bit words
_STAMP_PARTS = 31
_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**26  # values that are rounded at once

_digests: WeakKeyDictionary[Any, dict[tuple[str, bool], tuple[int, Digest]]] = WeakKeyDictionary()


def plain_name(name: str) -> str:
    """A weight's name without the parts that transformers adds as it loads, or that torch.compile and PEFT add."""
    return _WRAPPERS.sub("", name)


def weight_stamps(model: Any) -> dict[str, int]:
    """A checksum of each weight's bytes, at the cost of reading them once, as a decoding step does."""
    return {key: _stamp(weight) for key, weight in _weights(model)}


def weight_digests(model: Any, exact: bool) -> dict[str, Digest]:
    """The digest of each weight, by name and shape. It is computed again only for a weight whose bytes have changed."""
    known, digests = _digests.setdefault(model, {}), {}
    for key, weight in _weights(model):
        stamp = _stamp(weight)
        if (key, exact) not in known or known[key, exact][0] != stamp:
            known[key, exact] = stamp, _digest(weight, exact)
        digests[key] = known[key, exact][1]
    return digests


def stored_digests(source: ModelSource) -> dict[str, Digest]:
    """As `weight_digests`, from a model's files. They are read one weight at a time, and only once."""

    def read() -> dict[str, Digest]:
        weights = stored_weights(source.files(), source.trust_remote_code)
        return {
            _key(name, weight.shape): _digest(weight.read(torch.float32))
            for name, weight in weights.items()
            if not _DERIVED.search(name)
        }

    return dict(remembered("digests", hash_json([source.content_hash(), 1]), read))


def _key(name: str, shape: Any) -> str:
    return f"{plain_name(name)} {list(shape)}"


def _weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The parameters and saved buffers in effect. A tied weight comes once, and an offloaded one is fetched."""
    seen: dict[int, Tensor] = {}
    for path, part in parts_in_effect(model):
        if isinstance(part, Tensor):
            yield _key(path, part.shape), part.detach()
            continue
        tensors = {name: x for name, x in saved_tensors(part).items() if id(x) not in seen}
        seen |= {id(x): x for x in tensors.values()}
        with align_module_device(part, "cpu") if has_offloaded_params(part) else nullcontext():
            for name in tensors:
                weight, full_name = getattr(part, name).data, f"{path}.{name}".lstrip(".")
                if not (weight.is_meta or _DERIVED.search(full_name)):
                    # torchao and quanto hold a quantized weight in a subclass that has no plain bytes.
                    yield _key(full_name, weight.shape), weight if type(weight) is Tensor else weight.dequantize()


def _digest(weight: Tensor, exact: bool = False) -> Digest:
    values, digest = weight.reshape(-1), []
    for dtype in [weight.dtype] if exact else _ROUNDINGS:
        rows, total = [], torch.zeros((), dtype=torch.int64, device=weight.device)
        for chunk in values.split(_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK):
            words = _words(chunk.to(dtype) if chunk.is_floating_point() else chunk, _ROW)
            rows.append(_row_checksums(words))
            total += words.view(torch.int16).sum(dtype=torch.int32)
        digest.append([_checksum(torch.cat(rows)), int(total) % SUM_MODULUS])
    return digest


def _stamp(weight: Tensor) -> int:
    """A checksum of the sum of a weight's parts. They are odd in number and length, so no rows or columns line up."""
    words = _words(weight, 1).view(-1)
    length = max((len(words) // _STAMP_PARTS - 1) | 1, 0)
    parts, rest = words[: _STAMP_PARTS * length].view(_STAMP_PARTS, length), words[_STAMP_PARTS * length :]
    return _checksum(torch.cat([parts.sum(0), rest]))


def _checksum(words: Tensor) -> int:
    while len(words) > 1:
        words = _row_checksums(_words(words, _ROW))
    return int(words.sum())


def _row_checksums(words: Tensor) -> Tensor:
    """`[rows, 1024]` to `[rows]`. A product carries a change only upwards, so each word's high half is added in."""
    return (words >> 32).add_(words).mul_(_multipliers(words.device)).sum(1)


def _words(x: Tensor, width: int) -> Tensor:
    """The bytes of `x` as 64-bit words, `[rows, width]`, padded with zeros."""
    data = x.contiguous().view(-1).view(torch.uint8)
    if (lacking := -len(data) % (8 * width)) or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(lacking)])
    return data.view(torch.int64).view(-1, width)


@cache
def _multipliers(device: torch.device) -> Tensor:
    stream = bytearray(hashlib.shake_128(b"kvlab").digest(8 * _ROW))
    return (torch.frombuffer(stream, dtype=torch.int64) | 1).to(device)
