"""ggml's ternary types: each of 256 values is -1, 0 or 1 times the block's absmax, and is stored as 0, 1 or 2."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.formats.ggml import Blocks, round_to_absmax
from kvlab.numerics.floats import constant

_RUNS = ((5, 32), (5, 16), (4, 4))  # tq1_0's three runs of bytes: digits in a byte, and bytes
_POWERS = (1, 3, 9, 27, 81)


class _Ternary(Blocks):
    block = 256
    order = ("payload", "scales")

    def round_blocks(self, x: Tensor) -> tuple[Tensor, Parts]:
        return round_to_absmax(x, 1)


@dataclass(frozen=True)
class TQ1_0(_Ternary):
    """Five base-3 digits in a byte, as a fraction of 256, so that multiplying by 3 brings the next digit to the top."""

    name, bits, payload_size = "tq1_0", 1.6, 52

    def pack(self, codes: Tensor, site: Site) -> Tensor:
        places = constant(_POWERS[::-1], codes.device, torch.int32)[:, None]
        runs = zip((codes.int() + 1).split([math.prod(shape) for shape in _RUNS], -1), _RUNS, strict=True)
        numbers = torch.cat([(run.unflatten(-1, shape) * places[: shape[0]]).sum(-2) for run, shape in runs], -1)
        return ((numbers * 256 + 242) // 243).to(torch.uint8)

    def unpack(self, payload: Tensor, site: Site) -> Tensor:
        powers = constant(_POWERS, payload.device, torch.int32)[:, None]
        runs = zip(payload.int().split([size for _, size in _RUNS], -1), _RUNS, strict=True)
        fractions = torch.cat([(run[..., None, :] * powers[:digits]).flatten(-2) for run, (digits, _) in runs], -1)
        return (((fractions & 255) * 3) >> 8) - 1


@dataclass(frozen=True)
class TQ2_0(_Ternary):
    """Two bits a value. In each half of a block, a byte holds four values that lie 32 apart."""

    name, bits, payload_size = "tq2_0", 2, 64

    def pack(self, codes: Tensor, site: Site) -> Tensor:
        shifted = (codes + 1).to(torch.uint8).unflatten(-1, (2, 4, 32)) << _shifts(codes.device)
        return shifted.sum(-2, dtype=torch.uint8).flatten(-2)

    def unpack(self, payload: Tensor, site: Site) -> Tensor:
        return ((payload.unflatten(-1, (2, 1, 32)) >> _shifts(payload.device)) & 3).flatten(-3).view(torch.int8) - 1


def _shifts(device: torch.device) -> Tensor:
    return constant((0, 2, 4, 6), device, torch.uint8)[:, None]
