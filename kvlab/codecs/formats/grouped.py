"""What the six page modes share: channels cut into groups, codes packed by group, and tokens cut into segments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvlab.codecs.base import Codec, Coded, Parts, Site
from kvlab.errors import require
from kvlab.numerics.packing import pack_bits, packed_words, unpack_bits

WordOrder = Literal["group_major", "token_major"]
"""A page's packed words are `[group, token, word]` or `[token, group, word]`."""

MAX_GROUP_SIZE = 4096
MIN_SCALE = 1e-8


class PageMode(Codec):
    """A codec in which each group of channels decodes from its own share of the parts."""

    @property
    def mode(self) -> str:
        return self.name.upper()

    @property
    def group_axes(self) -> Mapping[str, int]:
        """The axis, counted from the end, that runs over the groups in each part and table that has one."""
        raise NotImplementedError

    def decode_group(self, parts: Parts, site: Site, index: int, size: int) -> Tensor:
        """Group `index` alone, of groups of `size` channels: `[pages, heads, tokens, channels]` without padding."""
        axes = self.group_axes
        parts, tables = (
            {name: part.narrow(axes[name], index, 1) if name in axes else part for name, part in held.items()}
            for held in (parts, site.tables)
        )
        return self.decode(parts, replace(site, channels=min(size, site.channels - index * size), tables=tables))


def check_group_size(size: int) -> None:
    require(1 <= size <= MAX_GROUP_SIZE, f"group_size must be 1 to {MAX_GROUP_SIZE}, not {size}.")


def split_groups(x: Tensor, size: int) -> Tensor:
    """`[..., channels]` as `[..., groups, size]`, the last group padded with zeros."""
    short = -x.shape[-1] % size
    return (pad(x, (0, short)) if short else x).unflatten(-1, (-1, size))


def join_groups(groups: Tensor, channels: int) -> Tensor:
    """`[..., groups, size]` as `[..., channels]`, without the padding."""
    return groups.flatten(-2)[..., :channels]


def payload_group_axis(layout: WordOrder) -> int:
    return -3 if layout == "group_major" else -2


def pack_groups(codes: Tensor, bits: int, layout: WordOrder) -> Tensor:
    """Codes `[pages, heads, tokens, groups, size]` as words in the order of `layout`."""
    words = pack_bits(codes, bits)
    return words.transpose(2, 3).contiguous() if layout == "group_major" else words


def unpack_groups(words: Tensor, bits: int, size: int, layout: WordOrder) -> Tensor:
    """The uint8 codes of `pack_groups`, `[pages, heads, tokens, groups, size]`."""
    # Stacking the groups copies along the tokens, which is faster than copying a transposed view.
    return unpack_bits(torch.stack(words.unbind(2), 3) if layout == "group_major" else words, bits, size)


def coded_groups(groups: Tensor, site: Site, bits: int, metadata_bytes: int) -> Coded:
    """A fused round trip's result, from decoded `[pages, heads, tokens, groups, size]` and a page's metadata bytes."""
    pages, heads, tokens, count, size = groups.shape
    sizes = (tokens * count * packed_words(size, bits) * 4, metadata_bytes)
    payload, metadata = (torch.full((pages, heads), n, dtype=torch.float32, device=site.device) for n in sizes)
    return Coded(join_groups(groups, site.channels), payload, metadata)


def check_segments(segments: int) -> None:
    require(1 <= segments <= 255, f"segments must be 1 to 255, not {segments}.")


def segment_slices(tokens: int, segments: int) -> list[slice]:
    """The tokens of each segment, where token `t` is in segment `t * segments // tokens`.

    A page of fewer tokens than `segments` has a segment for each token.
    """
    count = min(segments, tokens)
    return [slice(-(-i * tokens // count), -(-(i + 1) * tokens // count)) for i in range(count)]
