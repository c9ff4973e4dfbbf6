"""M3: the values themselves, in a plain number type."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from kvlab.codecs.base import Parts, Site
from kvlab.codecs.formats.grouped import MIN_SCALE, PageMode
from kvlab.numerics.casts import saturate

EscapeType = Literal["float16", "bfloat16", "float32", "int8"]


@dataclass(frozen=True)
class Escape(PageMode):
    """Casts the values, saturating; int8 divides each token by its absmax / 127 first.

    Parts: `escape_payload`, of the pages' shape; for int8, fp16 `escape_scales` `[pages, heads, tokens]`.
    """

    name = "m3"

    dtype: EscapeType = "float16"

    @property
    def nominal_bits(self) -> int:
        return 8 * getattr(torch, self.dtype).itemsize

    def encode(self, x: Tensor, site: Site) -> Parts:
        if self.dtype != "int8":
            payload = saturate(x, getattr(torch, self.dtype))
            return {"escape_payload": payload.clone() if payload is x else payload}
        scales = (x.abs().amax(-1, keepdim=True) / x.new_full((), 127)).clamp_min(MIN_SCALE)
        return {"escape_payload": (x / scales).round_().to(torch.int8), "escape_scales": saturate(scales[..., 0])}

    def decode(self, parts: Parts, site: Site) -> Tensor:
        values = parts["escape_payload"].to(site.dtype, copy=True)
        return values.mul_(parts["escape_scales"].to(site.dtype)[..., None]) if self.dtype == "int8" else values

    def decode_group(self, parts: Parts, site: Site, index: int, size: int) -> Tensor:
        payload = parts["escape_payload"][..., index * size : (index + 1) * size]
        return self.decode({**parts, "escape_payload": payload}, replace(site, channels=payload.shape[-1]))
