"""Small unsigned codes packed into 32-bit words, least significant bit first.

Up to 8 bits, a code starts in a byte of its own. Viewing two neighbours as one wider integer and closing the gap
between them, at most three times, leaves runs of whole bytes. This needs a little-endian device, as all of torch's are.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvlab.errors import require

_LANES = (torch.uint8, torch.int16, torch.int32, torch.int64)


def packed_words(count: int, bits: int) -> int:
    """The words that `count` codes of `bits` bits take."""
    return -(-count * bits // 32)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Pack whole numbers in `0 .. 2**bits - 1`, `[..., count]`, into int32 words `[..., ceil(count * bits / 32)]`.

    A code may straddle two words. The words are to be read as unsigned; torch has few operations on uint32.
    """
    require(1 <= bits <= 32, f"A code has 1 to 32 bits, not {bits}.")
    *rows, count = codes.shape
    words = packed_words(count, bits)
    if not codes.numel():
        return codes.new_zeros((*rows, words), dtype=torch.int32)
    if bits > 8:
        return _pack_wide(codes, bits, words)
    merges, run_bytes = _merges(bits)
    if codes.is_floating_point():  # a CPU converts floats to signed types several times faster than to uint8
        codes = codes.to(torch.int8).view(torch.uint8) if bits < 8 else codes.to(torch.int16)
    lanes = _fit(codes.to(torch.uint8), count + -count % 2**merges).reshape(-1)
    if lanes.storage_offset() % 8 or lanes.stride(0) != 1 or not merges:
        lanes = lanes.clone(memory_format=torch.contiguous_format)
    for step in range(merges):
        lanes = lanes.view(_LANES[step + 1])
        lanes = torch.add(lanes, lanes >> (8 << step), alpha=2 ** (bits << step) - 2 ** (8 << step))
    if run_bytes == 1:
        stream = lanes.to(torch.uint8)
    else:
        stream = lanes.new_empty((len(lanes), run_bytes), dtype=torch.uint8)
        _copy_columns(lanes.view(torch.uint8).view(len(lanes), -1), stream, run_bytes)
    return _fit(stream.view(*rows, -1), 4 * words).reshape(-1).view(torch.int32).view(*rows, words)


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of `words`, `[..., words]`, as `[..., count]`: uint8 up to 8 bits, int32 above."""
    require(1 <= bits <= 32, f"A code has 1 to 32 bits, not {bits}.")
    require(words.dtype in (torch.int32, torch.uint32), f"Packed words are int32, not {words.dtype}.")
    *rows, held = words.shape
    require(held >= packed_words(count, bits), f"{held} words cannot hold {count} codes of {bits} bits.")
    if not count * math.prod(rows):
        return words.new_zeros((*rows, count), dtype=torch.uint8 if bits <= 8 else torch.int32)
    if bits > 8:
        return _unpack_wide(words.view(torch.int32), bits, count)
    merges, run_bytes = _merges(bits)
    flat = words.reshape(-1)
    if flat.stride(0) != 1 or not merges:  # with no merges to undo, the result would share the words' memory
        flat = flat.clone(memory_format=torch.contiguous_format)
    stream = flat.view(torch.uint8).view(*rows, -1)
    stream = _fit(stream, -(-count // 2**merges) * run_bytes).reshape(-1, run_bytes)
    if run_bytes == 1:
        lanes = stream.reshape(-1).to(_LANES[merges])
    else:
        lanes = stream.new_zeros(len(stream) << merges)
        _copy_columns(stream, lanes.view(len(stream), -1), run_bytes)
        lanes = lanes.view(_LANES[merges])
    for step in reversed(range(merges)):
        lanes = lanes.add_(lanes >> (bits << step), alpha=2 ** (8 << step) - 2 ** (bits << step)).view(_LANES[step])
    return lanes.view(*rows, -1)[..., :count]


def pack_bytes(codes: Tensor, bits: int) -> Tensor:
    """As `pack_bits`, but in whole bytes: uint8 `[..., ceil(count * bits / 8)]`."""
    return pack_bits(codes, bits).view(torch.uint8)[..., : -(-codes.shape[-1] * bits // 8)].contiguous()


def unpack_bytes(data: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack_bytes`."""
    words = pad(data, (0, -data.shape[-1] % 4)).flatten().view(torch.int32)
    return unpack_bits(words.view(*data.shape[:-1], -(-data.shape[-1] // 4)), bits, count)


def _merges(bits: int) -> tuple[int, int]:
    """How often codes must be paired up to fill whole bytes, and how many bytes they then fill."""
    common = math.gcd(bits, 8)
    return (8 // common).bit_length() - 1, bits // common


def _fit(x: Tensor, width: int) -> Tensor:
    """`x` with its last axis cut, or padded with zeros, to `width`."""
    return x[..., :width] if x.shape[-1] >= width else pad(x, (0, width - x.shape[-1]))


def _copy_columns(source: Tensor, target: Tensor, columns: int) -> None:
    # One copy of all the columns would run a loop of a few bytes for each row, which is slower.
    for column in range(columns):
        target[:, column] = source[:, column]


def _pack_wide(codes: Tensor, bits: int, words: int) -> Tensor:
    starts = torch.arange(codes.shape[-1], device=codes.device) * bits
    shifted = (codes.long() & (2**bits - 1)) << (starts % 32)
    packed = shifted.new_zeros((*codes.shape[:-1], words + 1))
    packed.index_add_(-1, starts // 32, shifted & 0xFFFFFFFF).index_add_(-1, starts // 32 + 1, shifted >> 32)
    return packed[..., :words].to(torch.int32)


def _unpack_wide(words: Tensor, bits: int, count: int) -> Tensor:
    starts = torch.arange(count, device=words.device) * bits
    wide = pad(words.long() & 0xFFFFFFFF, (0, 1))
    pairs = wide[..., :-1] | (wide[..., 1:] << 32)
    return ((pairs.index_select(-1, starts // 32) >> (starts % 32)) & (2**bits - 1)).to(torch.int32)
