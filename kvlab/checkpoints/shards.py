"""Finding the safetensors files of a checkpoint, and the raw tensors in them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from torch import Tensor

from kvlab.checkpoints.stored import Box, slices
from kvlab.errors import InputError, require
from kvlab.files.tensors import open_safetensors
from kvlab.files.text import read_json

INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Raw:
    """A tensor as a file holds it. `dtype` is the format's own name, such as F8_E4M3."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def read(self, box: Box) -> Tensor:
        with open_safetensors(self.path) as file:
            return file.get_slice(self.name)[slices(box)] if box else file.get_tensor(self.name)


def _tensors_in(path: Path) -> list[Raw]:
    with open_safetensors(path) as file:
        headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return [Raw(path, name, header.get_dtype(), tuple(header.get_shape())) for name, header in headers.items()]


def _shard(index: Path, name: str) -> Path:
    # The name is judged and not where it resolves to, since a hub snapshot is a folder of links to elsewhere.
    # Windows' rules take both kinds of slash, and drives.
    spelled = PureWindowsPath(name)
    require(
        not spelled.anchor and ".." not in spelled.parts and "\0" not in name,
        f"{index} points outside its folder, to {name!r}. Keep the shards beside the index, named by relative paths.",
    )
    path = index.parent / name
    require(path.exists(), f"{index} lists the shard {name}, which is missing. Download the checkpoint again.")
    return path


def raw_tensors(path: Path) -> dict[str, Raw]:
    """The tensors of one safetensors file, or of all the shards that an index file lists."""
    if path.suffix.lower() != ".json":
        return {raw.name: raw for raw in _tensors_in(path)}
    listed = read_json(path).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(shard, str) for shard in listed.values()):
        raise InputError(f"{path} has no weight_map from tensors to shards. Name the checkpoint's folder.")
    shards = [_shard(path, name) for name in sorted(set(listed.values()))]
    tensors: dict[str, Raw] = {}
    for shard in shards:
        for raw in _tensors_in(shard):
            other = tensors.setdefault(raw.name, raw)
            require(other is raw, f"'{raw.name}' is in both {other.path} and {shard}. Download the checkpoint again.")
    for name, shard in listed.items():
        require(name in tensors, f"{path} lists '{name}', which {shard} does not hold. Download the checkpoint again.")
    return tensors
