"""`PrefixCodec`: a transformers cache or a llama-server slot to a few bytes, and back."""

import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from kvlab.errors import require
from kvlab.files.disk import user_path
from kvlab.layout import Layout
from kvlab.models.identity import layer_devices, plain_name, require_samples
from kvlab.models.loading.dequantized import stored_weights
from kvlab.models.loading.from_gguf import ARCHITECTURES
from kvlab.models.loading.source import ModelSource
from kvlab.models.prefixes import make_cache, read_cache
from kvlab.prefix.codec import Base, Packer, Tables
from kvlab.prefix.slots import read_slot, write_slot


class PrefixCodec:
    """Packs the cache of one sequence. `runner=prefix` fits one."""

    def __init__(self, packer: Packer, config: Any, devices: dict[int, torch.device]) -> None:
        self.packer, self._config, self._devices = packer, config, devices

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any) -> Self:
        """`model` is a loaded one, a folder, a hub id or a GGUF file. Of files, only the embeddings are read."""
        tables, devices = Tables.load(user_path(path)), {}
        origin, loaded = tables.origin, not isinstance(model, str | Path)
        if loaded:
            require(isinstance(model, torch.nn.Module), f"model is a model or names one, not {type(model).__name__}.")
            config, weights = model.config, dict(model.named_parameters())
        else:
            source = ModelSource(str(model))
            config, weights = source.config(), stored_weights(source.files())
        require_samples(weights, origin.samples, origin.embedding, f"The codec {path}")
        embeddings = next(weight for name, weight in weights.items() if plain_name(name) == origin.embedding)
        if loaded:
            require(not embeddings.is_meta, "The model's embeddings are offloaded. Give its folder in its place.")
            devices = layer_devices(
                model, Layout(origin.layers, config.get_text_config(decoder=True).num_hidden_layers)
            )
        return cls(Packer(tables, embeddings if loaded else embeddings.read(torch.float32)), config, devices)

    def pack(self, cache: Any, token_ids: Any, base: Base = None, recode: bool = False) -> bytes:
        """`cache`, which is left as it is, has seen just `token_ids`.

        `base` is an earlier packing of their start, or what `PrefixStore.get` found for them. Its tokens keep their
        codes. With `recode`, each is coded once more, in fewer bytes, when it leaves the last 256. Without a base
        `recode` changes nothing, so a conversation can pass it from its first turn.
        """
        return self.packer.pack(read_cache(cache, token_ids, self.packer.layers), base, recode)

    def unpack(
        self, data: bytes, tokens: int | None = None, compute: torch.dtype = torch.float32
    ) -> tuple[Any, Tensor]:
        """A `DynamicCache` and its token ids, `[tokens]`: all, or the first so many. The products are in `compute`."""
        prefix = self.packer.unpack(data, tokens, compute)
        return make_cache(self._config, self.packer.layers, prefix, self._devices), prefix.ids

    def token_ids(self, data: bytes) -> Tensor:
        """Those of a packed prefix, `[tokens]`, without unpacking it."""
        return torch.from_numpy(self.packer.open(data).ids)

    def pack_slot(self, slot: bytes, base: Base = None, recode: bool = False) -> bytes:
        """Pack the contents of a file that llama-server saved."""
        return self.packer.pack(read_slot(slot, self.packer.layers, self._interleaved), base, recode)

    def unpack_slot(self, data: bytes, tokens: int | None = None) -> bytes:
        """The contents of a file that llama-server can restore."""
        return write_slot(self.packer.unpack(data, tokens), self._interleaved)

    @property
    def _interleaved(self) -> bool:
        kind = self._config.model_type
        require(kind in ARCHITECTURES, f"kvlab knows llama.cpp's slots for {', '.join(ARCHITECTURES)}, not for {kind}.")
        require(not any(layer.window for layer in self.packer.layers), "kvlab knows no slots for sliding layers.")
        return kind == "llama"
