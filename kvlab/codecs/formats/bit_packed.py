"""The base of codecs that give each value one code of 2 to 8 bits."""

from dataclasses import dataclass

from torch import Tensor

from kvlab.codecs.base import Site
from kvlab.codecs.formats.packed import Packed
from kvlab.errors import require
from kvlab.numerics.packing import pack_bits, packed_words, unpack_bits


@dataclass(frozen=True)
class BitPacked(Packed):
    """A subclass's `quantize` gives uint8 codes. The payload is each token's codes in whole 32-bit words."""

    bits: int = 4

    def __post_init__(self) -> None:
        require(2 <= self.bits <= 8, f"bits must be 2 to 8, not {self.bits}.")

    def token_bytes(self, site: Site) -> int:
        return 4 * packed_words(site.channels, self.bits)

    def pack(self, codes: Tensor, site: Site) -> Tensor:
        return pack_bits(codes, self.bits)

    def unpack(self, payload: Tensor, site: Site) -> Tensor:
        return unpack_bits(payload, self.bits, site.channels)
