"""The files that llama-server writes for a slot, with flash attention on and an unquantized cache."""

import io
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvlab.errors import require
from kvlab.layout import KINDS, Layer
from kvlab.numerics.casts import saturate
from kvlab.prefix.codec import Prefix

MAGIC, VERSION = 0x67677371, 2
_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}  # by ggml's number
_OTHER_MODEL = "The slot file's layers are not those of the codec's model. Fit a codec on the server's GGUF file."


class _Reader(io.BytesIO):
    def exactly(self, size: int) -> bytes:
        require(size <= len(self.getbuffer()) - self.tell(), "The slot file is cut off or damaged. Save it again.")
        return self.read(size)

    def fields(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.exactly(struct.calcsize(f"<{layout}")))

    def numbers(self, count: int) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.exactly(4 * count), "<i4").astype(np.int64))


def read_slot(data: bytes, layers: Sequence[Layer], interleaved: bool) -> Prefix:
    """`interleaved` says that llama.cpp keeps the channels of a RoPE pair side by side, and the model does not."""
    require(isinstance(data, bytes | bytearray | memoryview), f"A slot is its file's bytes, not {type(data).__name__}.")
    file = _Reader(data)
    require(data[:4] == struct.pack("<I", MAGIC), "This is not a slot file of llama-server.")
    _, version, tokens = file.fields("3I")
    require(
        version == VERSION, f"The slot file has version {version}, and kvlab knows only {VERSION}, as of build 9222."
    )
    ids, (streams,), found = file.numbers(tokens), file.fields("I"), []
    for stream in range(streams):
        if cells := file.fields("I")[0]:
            require(cells == tokens, f"The slot has {tokens} tokens but {cells} cells, which kvlab cannot pair.")
            positions, owners, sequences = file.numbers(3 * cells).view(-1, 3).T
            plain = torch.equal(positions.sort().values, torch.arange(cells)) and (sequences == sequences[0]).all()
            require(plain and (owners == 1).all(), "The slot's cells are not one sequence from position 0.")
            pairs = _read_layers(file, layers, positions.argsort(), interleaved)
            found.append(Prefix(ids, pairs, slot=(streams, stream, int(sequences[0]))))
    require(len(found) == 1, "The slot file holds no tokens, or more than one sequence.")
    require(not file.read(1), "The slot file holds more than one cache, as for sliding or recurrent layers.")
    return found[0]


def _read_layers(
    file: _Reader, layers: Sequence[Layer], order: Tensor, interleaved: bool
) -> list[tuple[Tensor, Tensor]]:
    transposed, count = file.fields("2I")
    require(not transposed, "The slot's values are transposed. Start llama-server with -fa on.")
    require(count == len(layers), _OTHER_MODEL)
    read = []
    for kind, layer in ((kind, layer) for kind in KINDS for layer in layers):
        number, size = file.fields("iQ")
        require(number in _TYPES, "The slot's cache is quantized. Start llama-server without -ctk and -ctv.")
        require(size == layer.kv_heads * layer.channels(kind) * _TYPES[number].itemsize, _OTHER_MODEL)
        rows = torch.frombuffer(bytearray(file.exactly(len(order) * size)), dtype=_TYPES[number])
        x = rows.view(len(order), layer.kv_heads, -1)[order].transpose(0, 1)
        read.append(torch.cat([x[..., ::2], x[..., 1::2]], -1) if interleaved and kind == "K" else x)
    require(len({x.dtype for x in read}) == 1, "The slot's keys and values differ in type. Give -ctk and -ctv one.")
    return list(zip(read[:count], read[count:], strict=True))


def write_slot(prefix: Prefix, interleaved: bool) -> bytes:
    """A prefix that came from no server gets f16 cells in one stream, as a server has by default."""
    (streams, stream, sequence), tokens = prefix.slot or (1, 0, 0), len(prefix.ids)
    dtype = prefix.layers[0][0].dtype if prefix.slot else torch.float16
    number = next(number for number, own in _TYPES.items() if own == dtype)
    cells = np.stack([np.arange(tokens), np.ones(tokens), np.full(tokens, sequence)], 1)
    pieces = [struct.pack("<3I", MAGIC, VERSION, tokens), prefix.ids.numpy().astype("<i4").tobytes()]
    pieces += [struct.pack("<I", streams), bytes(4 * stream), struct.pack("<I", tokens), cells.astype("<i4").tobytes()]
    pieces.append(struct.pack("<2I", 0, len(prefix.layers)))
    keys, values = zip(*prefix.layers, strict=True)
    for x in (*(torch.stack(k.chunk(2, -1), -1).flatten(-2) if interleaved else k for k in keys), *values):
        rows = saturate(x.cpu(), dtype).transpose(0, 1).flatten(1).contiguous().view(torch.uint8)
        pieces += [struct.pack("<iQ", number, rows.shape[1]), rows.numpy().tobytes()]
    return b"".join([*pieces, bytes(4 * (streams - stream - 1))])
