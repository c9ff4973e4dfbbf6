"""Tensors set aside on disk for as long as something refers to them."""

import os
import tempfile
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from kvlab.files.disk import cache_root, writing


class SpillFile:
    """It has no name, so not even a killed job leaves it behind. It is in the cache folder, as /tmp may be memory."""

    def __init__(self) -> None:
        self._folder = cache_root()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, x: Tensor) -> "Spilled":
        with writing(self._folder):
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(x.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
            self._file.flush()
        return Spilled(self, start, x.shape, x.dtype)

    def read(self, start: int, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        self._file.seek(start)
        self._file.readinto(data.numpy().data)
        return data


@dataclass(frozen=True)
class Spilled:
    file: SpillFile
    start: int
    shape: torch.Size
    dtype: torch.dtype

    def load(self) -> Tensor:
        """On the CPU."""
        return self.file.read(self.start, self.shape.numel() * self.dtype.itemsize).view(self.dtype).view(self.shape)
