"""A fitted prefix codec's tables, and its file.

The file is safetensors. In its metadata, `prefix_codec` is the version, `origin` is an `Origin` as JSON, and `hash`
covers that and all tensors. `counts` serves the entropy coder, and the tensors `N.*` are the `GroupTables` of group
`N`, which has as many layers as its width allows. A token's vector in a group decodes to

    mean + predictor @ (u - centre) + inverse @ codes * step * 2^((5 - level) / 2) / scale

`u` joins the token's embedding, `context` times the embedding before it, `context` times the mean of the last 8 (the
first token fills gaps), and the decoded last layer of the nearest earlier group that holds as many tokens.

Every 128th token carries its span's offset, which decodes as the last term above does, with `N.offsets.*`. Each token
of the span adds `min(1, 2^((offset's level - level) / 2))` of the offset, which `u` leaves out.

Only an encoder reads `spread` and `sensitivity`. Version 1 has groups of one layer, and no `context` or offsets.
"""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate, count, pairwise, starmap, takewhile
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from kvlab.errors import explained, require
from kvlab.files.disk import hash_json
from kvlab.files.tensors import Envelope, checksum
from kvlab.layout import Layer
from kvlab.options import build
from kvlab.prefix.layers import GroupTables, width
from kvlab.prefix.offsets import offset_quantizer
from kvlab.prefix.quantizer import Quantizer
from kvlab.prefix.rans import Coder

T = TypeVar("T", GroupTables, Quantizer)
_FILE = Envelope(
    name="a prefix codec from runner=prefix",
    versions=("1", "2"),  # version 1 knows its model by `Origin.samples`, and version 2 by `Origin.identity`
    digest=lambda header, tensors: checksum(header["origin"], tensors)[:32],
    required=("prefix_codec", "origin"),
    version_key="prefix_codec",
    checksum_key="hash",
)


@dataclass(frozen=True)
class Origin:
    """The model that a codec is for."""

    layers: tuple[Layer, ...]  # the layers that have a cache of their own
    embedding: str  # the name of the embedding matrix
    samples: dict[str, tuple[float, ...]] = field(default_factory=dict)  # format 1: a few values of each matrix
    shortest: int = 1  # from `shortest` to `longest` tokens, the model's RoPE is the one in `layers`
    longest: int | None = None
    identity: dict[str, Any] | None = None  # as `kvlab.models.identity` gives it

    def check_length(self, tokens: int) -> None:
        require(
            self.shortest <= tokens <= (self.longest or tokens),
            f"At {tokens} tokens this model's RoPE has other frequencies than those that the codec was fitted for. "
            "Fit one with a data.window of about that length.",
        )


@dataclass(frozen=True, eq=False)
class PrefixTables:
    """All that a codec's file holds."""

    origin: Origin
    groups: tuple[GroupTables, ...]
    counts: Tensor  # the entropy coder's frequencies
    offsets: tuple[Quantizer, ...] = ()  # for each group. Format 1 has none
    context: Tensor | None = None  # [components, hidden]: what `context_features` keeps of an embedding

    def with_step(self, step: float) -> Self:
        """These tables at `step`, or at the finest step that every group allows.

        All groups share that bound, since the first layer's spread understates a token that it never saw.
        """
        step = max(step, *(group.finest_step for group in self.groups))
        offsets = tuple(offset_quantizer(offsets.spread, step) for offsets in self.offsets)
        return replace(self, groups=tuple(group.with_step(step) for group in self.groups), offsets=offsets)

    def to(self, device: torch.device) -> Self:
        offsets = tuple(Quantizer(*(x.to(device) for x in vars(offsets).values())) for offsets in self.offsets)
        context = None if self.context is None else self.context.to(device)
        return replace(self, groups=tuple(group.to(device) for group in self.groups), offsets=offsets, context=context)

    @cached_property
    def members(self) -> list[range]:
        """The numbers of each group's layers, which follow from its width."""
        edges = [0, *accumulate(map(width, self.origin.layers))]
        stops = map(edges.index, accumulate(len(group.mean) for group in self.groups))
        return list(starmap(range, pairwise([0, *stops])))

    @cached_property
    def coder(self) -> Coder:
        """A token's stream has a block for each group, and then one for each group's offsets."""
        bases = [*(group.base for group in self.groups), *(offsets.base for offsets in self.offsets)]
        return Coder(self.counts.numpy(), [base.cpu().numpy() for base in bases])

    @cached_property
    def _contents(self) -> tuple[str, dict[str, Tensor]]:
        named = {f"{at}.{name}": x for at, group in enumerate(self.groups) for name, x in group.tensors().items()}
        named |= {f"{at}.offsets.{name}": x for at, part in enumerate(self.offsets) for name, x in vars(part).items()}
        whole = {**named, "counts": self.counts, "context": self.context}
        tensors = {name: x.cpu().contiguous() for name, x in whole.items() if x is not None}
        # Packed prefixes name their codec by the hash of this text, so a codec of format 1 must give it as it was.
        unused = "samples" if self.origin.identity else "identity"
        return json.dumps({key: value for key, value in asdict(self.origin).items() if key != unused}), tensors

    @cached_property
    def hashes(self) -> tuple[bytes, bytes]:
        """The hashes of the codec and of its model, as a packed prefix holds them."""
        model = hash_json(self.origin.identity or self.origin.samples)
        return bytes.fromhex(checksum(*self._contents))[:16], bytes.fromhex(model)[:16]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._contents[1].values())

    def save(self, path: Path) -> None:
        origin, tensors = self._contents
        _FILE.write(path, tensors, {"prefix_codec": "2" if self.origin.identity else "1", "origin": origin})

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors, metadata = _FILE.read(path)
        with explained(f"{path} is damaged: "):
            origin = build(Origin, json.loads(metadata["origin"]), "")

        def read(kind: type[T], pattern: str) -> tuple[T, ...]:
            starts = takewhile(lambda start: f"{start}step" in tensors, map(pattern.format, count()))
            return tuple(kind(*(tensors[start + table.name] for table in fields(kind))) for start in starts)

        groups, offsets = read(GroupTables, "{}."), read(Quantizer, "{}.offsets.")
        return cls(origin, groups, tensors["counts"], offsets, tensors.get("context"))
