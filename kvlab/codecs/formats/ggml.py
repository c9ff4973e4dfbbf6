"""ggml's linear block types and plain floats, as llama.cpp's cache holds them.

Equal bytes need ggml's own arithmetic: float32 throughout, and a product with the scale's reciprocal in place of a
division. Whole-tensor steps work in place, as allocation would otherwise take most of the time.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.formats.packed import Packed
from kvlab.errors import require
from kvlab.numerics.casts import saturate
from kvlab.numerics.floats import constant, round_half_away_

_CPU_CHUNK = 1 << 18  # values


class Blocks(Packed):
    """A ggml type: `block` channels share an fp16 scale, and maybe a bias."""

    bits: ClassVar[float]
    block: ClassVar[int] = 32
    payload_size: ClassVar[int]  # bytes of codes in a block
    order: ClassVar[tuple[str, ...]] = ("scales", "payload")  # of the parts in ggml's struct

    def round_blocks(self, x: Tensor, spare: Tensor) -> tuple[Tensor, Parts]:
        """For float32 `[..., block]`: int8 codes, and float32 scales and bias `[..., 1]`.

        `spare` is a tensor like `x` to work in.
        """
        raise NotImplementedError

    def levels(self, codes: Tensor) -> Tensor:
        """What `codes` stand for before scaling."""
        return codes

    def check(self, site: Site) -> None:
        require(
            site.channels % self.block == 0,
            f"{self.name} has blocks of {self.block} channels, which do not divide the {site.channels} of layer "
            f"{site.layer}'s {site.kind}. ggml cannot hold that; choose a format that pads, such as m0.",
        )

    def token_bytes(self, site: Site) -> int:
        return site.channels // self.block * self.payload_size

    def quantize(self, x: Tensor, site: Site, spare: Tensor | None = None) -> tuple[Tensor, Parts]:
        self.check(site)
        blocks = saturate(x, torch.float32).contiguous().unflatten(-1, (-1, self.block))
        codes, metadata = self.round_blocks(
            blocks, torch.empty_like(blocks) if spare is None else spare.view_as(blocks)
        )
        # ggml would write an infinite scale here, and one token would turn every later logit into NaN.
        return codes, {name: saturate(part[..., 0].nan_to_num()) for name, part in metadata.items()}

    def restore(self, codes: Tensor, metadata: Parts, site: Site) -> Tensor:
        return _rescale(self.levels(codes).float(), metadata).flatten(-2)

    def encode(self, x: Tensor, site: Site) -> Parts:
        if len(chunks(x)) == 1:
            return super().encode(x, site)
        pieces = []
        for pages, spare in chunks_with_spare(x.detach()):
            codes, metadata = self.quantize(pages, site, spare)
            pieces.append({"payload": self.pack(codes, site), **metadata})
        return {name: torch.cat([piece[name] for piece in pieces]) for name in self.order}

    def decode(self, parts: Parts, site: Site) -> Tensor:
        if math.prod(site.shape) <= _CPU_CHUNK:
            return super().decode(parts, site)
        values = torch.empty(*parts["scales"].shape, self.block, dtype=torch.float32, device=site.device)
        for pages in chunks(values):
            piece = {name: parts[name][pages] for name in self.order}
            _rescale(values[pages].copy_(self.levels(self.unpack(piece["payload"], site))), piece)
        return values.flatten(-2).to(site.dtype)

    def pack(self, codes: Tensor, site: Site) -> Tensor:
        """Byte `i` holds the low 4 bits of codes `i` and `i + 16`. Fifth bits come before them all, in one word."""
        small = codes.view(torch.uint8)
        if self.bits == 4:
            return torch.add(small[..., :16], small[..., 16:], alpha=16)
        places = torch.arange(8, dtype=torch.uint8, device=codes.device)
        fifth = ((small >> 4).unflatten(-1, (4, 8)) << places).sum(-1, dtype=torch.uint8)
        return torch.cat([fifth, (small[..., :16] & 15) | (small[..., 16:] << 4)], -1)

    def unpack(self, payload: Tensor, site: Site) -> Tensor:
        nibbles = payload[..., -16:].contiguous()
        # Seen as one element, 16 bytes are moved at once.
        halves = [half.view(torch.complex128) for half in (nibbles & 15, nibbles >> 4)]
        codes = torch.cat(halves, -1).view(torch.uint8)
        if self.bits == 5:
            places = torch.arange(8, dtype=torch.uint8, device=payload.device)
            codes |= ((payload[..., :4, None] >> places) & 1).flatten(-2) << 4
        return codes.view(torch.int8)


def chunks(x: Tensor) -> list[slice]:
    """Runs of axis 0 small enough to stay in a CPU's cache from one step to the next. Other devices take it whole."""
    if not x.is_cpu or x.numel() <= _CPU_CHUNK:
        return [slice(None)]
    step = max(_CPU_CHUNK // x[0].numel(), 1)
    return [slice(start, start + step) for start in range(0, len(x), step)]


def chunks_with_spare(x: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The `chunks` of `x`, each with a float32 tensor of its shape. Those all share their memory."""
    pieces = [x[run] for run in chunks(x)]
    spare = torch.empty(pieces[0].shape, dtype=torch.float32, device=x.device)
    return [(piece, spare[: len(piece)]) for piece in pieces]


def _rescale(levels: Tensor, metadata: Parts) -> Tensor:
    levels.mul_(metadata["scales"].float()[..., None])
    return levels.add_(metadata["bias"].float()[..., None]) if "bias" in metadata else levels


def largest_magnitude(x: Tensor, spare: Tensor) -> Tensor:
    """The absmax of each block of float32 `x`, `[..., 1]`."""
    return _bitwise_max(torch.abs(x, out=spare))[..., None]


def _bitwise_max(x: Tensor) -> Tensor:
    """Each row's maximum, or its minimum if all of it is negative. torch reduces integers twice as fast as floats."""
    return x.view(torch.int32).amax(-1).view(torch.float32)


def first_extreme(x: Tensor) -> Tensor:
    """The first value of largest magnitude in each block, with its sign, `[..., 1]`."""
    if not x.is_cpu:
        return x.gather(-1, x.abs().argmax(-1, keepdim=True))
    # On a CPU argmax is slow and branching on values is free, so only blocks whose two ends tie are searched.
    rows = x.view(-1, x.shape[-1])
    high, low = _bitwise_max(rows), rows.amin(-1)
    balance = high + low
    extreme = high.maximum(-low).copysign(balance)
    tied = balance.logical_not().nonzero()[:, 0]
    if len(tied):
        extreme[tied] = rows[tied, rows[tied].abs().argmax(-1)]
    return extreme.view(*x.shape[:-1], 1)


def reciprocal(scales: Tensor) -> Tensor:
    """`1 / scales`, or 0 where that is not finite."""
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)


class _Symmetric(Blocks):
    """The block's extreme takes the lowest code, which has no counterpart of the other sign."""

    def round_blocks(self, x: Tensor, spare: Tensor) -> tuple[Tensor, Parts]:
        middle = 2 ** (self.bits - 1)
        scales = first_extreme(x) * (-1 / middle)
        inverse = scales.reciprocal()
        codes = torch.mul(x, inverse, out=spare).add_(middle + 0.5)
        if not (x.is_cpu and math.isfinite(inverse.sum())):
            # ggml gives zeros the middle code. Where the reciprocal only overflows, its cast gives code 0.
            codes.nan_to_num_(posinf=0, neginf=0).masked_fill_(scales == 0, middle)
        return codes.to(torch.int8).clamp_max_(2 * middle - 1), {"scales": scales}

    def levels(self, codes: Tensor) -> Tensor:
        return codes - 2 ** (self.bits - 1)


class _Affine(Blocks):
    """The codes span the block's range."""

    order = ("scales", "bias", "payload")

    def round_blocks(self, x: Tensor, spare: Tensor) -> tuple[Tensor, Parts]:
        top = 2**self.bits - 1
        low = x.amin(-1, keepdim=True)
        scales = (x.amax(-1, keepdim=True) - low) / constant(top, x.device)
        codes = torch.sub(x, low, out=spare).mul_(reciprocal(scales)).add_(0.5).nan_to_num_()  # the range may overflow
        return codes.to(torch.int8).clamp_max_(top), {"scales": scales, "bias": low}


@dataclass(frozen=True)
class Q4_0(_Symmetric):
    name, bits, payload_size = "q4_0", 4, 16


@dataclass(frozen=True)
class Q5_0(_Symmetric):
    name, bits, payload_size = "q5_0", 5, 20


@dataclass(frozen=True)
class Q4_1(_Affine):
    name, bits, payload_size = "q4_1", 4, 16


@dataclass(frozen=True)
class Q5_1(_Affine):
    name, bits, payload_size = "q5_1", 5, 20


@dataclass(frozen=True)
class Q8_0(Blocks):
    """Signed bytes, with the block's absmax at 127."""

    name, bits, payload_size = "q8_0", 8, 32

    def round_blocks(self, x: Tensor, spare: Tensor) -> tuple[Tensor, Parts]:
        scales = largest_magnitude(x, spare) / constant(127, x.device)
        return round_half_away_(torch.mul(x, reciprocal(scales), out=spare)).to(torch.int8), {"scales": scales}

    def pack(self, codes: Tensor, site: Site) -> Tensor:
        return codes.view(torch.uint8)

    def unpack(self, payload: Tensor, site: Site) -> Tensor:
        return payload.view(torch.int8)


class Floats(Packed):
    """The values themselves in the type `dtype`, saturating."""

    dtype: ClassVar[torch.dtype]

    @property
    def nominal_bits(self) -> float:
        return 8 * self.dtype.itemsize

    def quantize(self, x: Tensor, site: Site) -> tuple[Tensor, Parts]:
        return saturate(x, self.dtype).clone(memory_format=torch.contiguous_format), {}

    def restore(self, codes: Tensor, metadata: Parts, site: Site) -> Tensor:
        return codes


@dataclass(frozen=True)
class F32(Floats):
    name, dtype = "f32", torch.float32


@dataclass(frozen=True)
class F16(Floats):
    name, dtype = "f16", torch.float16


@dataclass(frozen=True)
class BF16(Floats):
    name, dtype = "bf16", torch.bfloat16
