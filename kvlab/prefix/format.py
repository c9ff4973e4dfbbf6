"""The bytes of a packed prefix.

A prefix opens with `KVPX`, a little-endian u32 version, the SHA-256 of all that follows, and 16 bytes each of the
codec's hash and the model's. The rest is a safetensors file with these tensors:

    ids                 the token ids
    first               the first token's keys and values, side by side, of each layer that still holds that token
    words, lengths      an rANS stream for each later token, in 16-bit words, and each stream's length (see `rans`)
    escapes             the codes that have no symbol, by token, layer and coefficient
    like                an empty tensor of the cache's dtype
    slot                for a prefix from llama-server: its count of streams, its stream, its sequence id, its file's
                        version (2 if absent) and whether the ids were wrapped
    settled             after a cut, how many first tokens are never coded again; if absent, all but the last 256
    state.LAYER.KIND.N  a recurrent layer's state

`tables` says how the codes decode to keys and values.
"""

import hashlib
import struct
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from kvlab.errors import InputError, require
from kvlab.prefix.rans import Array, Streams

MAGIC, VERSION = b"KVPX", 1
_OPENING, _HASHES = struct.Struct("<4sI32s"), struct.Struct("<16s16s")
_WHOLE, _FLOATS = (torch.uint16, torch.int32), (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPES = {
    "ids": _WHOLE,
    "lengths": _WHOLE,
    "words": (torch.uint16,),
    "escapes": (torch.int16,),
    "first": _FLOATS,
    "like": _FLOATS,
    "slot": _WHOLE,
}
_STATE = "state."
UNSOUND = "The packed prefix is damaged: its sizes do not add up. Pack it again."


@dataclass(frozen=True)
class Packed:
    codec: bytes  # the first 16 bytes of the codec's hash
    model: bytes  # the first 16 bytes of the model's hash
    ids: Array
    streams: Streams  # a stream for every token but the first
    first: Tensor  # the first token's vectors side by side, of the layers that still hold it
    dtype: torch.dtype  # the dtype of the cache
    states: dict[str, Tensor]
    slot: tuple[int, ...]
    settled: int = 0  # after a cut: at least so many of the first tokens are never coded again

    def to_bytes(self) -> bytes:
        tensors = {
            "ids": _narrow(self.ids),
            "lengths": _narrow(self.streams.lengths),
            "words": torch.from_numpy(self.streams.words),
            "escapes": torch.from_numpy(self.streams.escapes),
            "first": self.first,
            "like": torch.empty(0, dtype=self.dtype),
            "slot": _narrow(np.array(self.slot, np.int64)),
            **{_STATE + name: state for name, state in self.states.items()},
        }
        if self.settled:
            tensors["settled"] = _narrow(np.array([self.settled]))
        body = _HASHES.pack(self.codec, self.model) + save({name: x.cpu().contiguous() for name, x in tensors.items()})
        return _OPENING.pack(MAGIC, VERSION, hashlib.sha256(body).digest()) + body

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        require(
            isinstance(data, bytes | bytearray | memoryview), f"A packed prefix is bytes, not {type(data).__name__}."
        )
        require(data[:4] == MAGIC, "This is not a packed prefix: it does not begin with KVPX.")
        require(len(data) >= _OPENING.size + _HASHES.size, "The packed prefix is cut off. Copy it again.")
        (_, version, digest), body = _OPENING.unpack_from(data), memoryview(data)[_OPENING.size :]
        require(version == VERSION, f"The packed prefix has version {version}, and this kvlab reads {VERSION}.")
        require(
            hashlib.sha256(body).digest() == digest,
            "The packed prefix is cut off or damaged: its checksum does not match. Copy it again.",
        )
        try:
            tensors = load(bytes(body[_HASHES.size :]))
        except SafetensorError:
            raise InputError(UNSOUND) from None
        for name, dtypes in _DTYPES.items():
            require(name in tensors and tensors[name].dtype in dtypes and tensors[name].ndim == 1, UNSOUND)
        ids, lengths = (tensors[name].numpy().astype(np.int64) for name in ("ids", "lengths"))
        words, escapes = tensors["words"].numpy(), tensors["escapes"].numpy()
        require(len(lengths) == len(ids) - 1 and (lengths >= 2).all() and lengths.sum() == len(words), UNSOUND)
        states = {name.removeprefix(_STATE): x for name, x in tensors.items() if name.startswith(_STATE)}
        codec, model = _HASHES.unpack_from(body)
        streams, slot = Streams(words, lengths, escapes), tuple(tensors["slot"].tolist())
        require(not slot or (len(slot) in (3, 5) and 0 <= slot[1] < slot[0] < 1 << 16), UNSOUND)
        settled = tensors.get("settled", torch.zeros(1, dtype=torch.int32))
        require(settled.dtype in _WHOLE and settled.shape == (1,) and 0 <= int(settled) <= len(ids), UNSOUND)
        return cls(codec, model, ids, streams, tensors["first"], tensors["like"].dtype, states, slot, int(settled))


def _narrow(numbers: Array) -> Tensor:
    return torch.from_numpy(numbers.astype(np.uint16 if numbers.max(initial=0) < 1 << 16 else np.int32))
