"""The trace that a user names with trace=: kvlab's own, or another tool's file."""

from pathlib import Path

import torch
from torch import Tensor

from kvlab.attention.scoring import Scoring
from kvlab.errors import require
from kvlab.files.disk import hash_file
from kvlab.traces.foreign import open_foreign
from kvlab.traces.trace import Trace, Visitor


class ImportedTrace:
    """Another tool's file, read as a `Trace` is. Every position is scored, with plain causal attention."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, open_foreign(path)
        self.layout, self.windows, self.has_queries = self._file.layout, self._file.windows, self._file.has_queries

    def scored(self, window: int) -> Tensor:
        return torch.arange(self._file.tokens)

    def replay(self, window: int, visit: Visitor, device: torch.device, queries: bool) -> None:
        for layer in self.layout.layers:
            tensors = [self._file.read(window, layer.index, name)[None] for name in ("kvq" if queries else "kv")]
            # The file's float type says how it was saved, not what a model computes in, so nothing is rounded to it.
            wide = device.type != "mps" and any(x.dtype == torch.float64 for x in tensors)
            k, v, *q = (x.to(torch.float64 if wide else torch.float32).to(device) for x in tensors)
            visit(layer, q[0] if q else None, k, v, Scoring(layer.k_channels**-0.5))

    def verify(self) -> str:
        return hash_file(self._path)


def open_trace(path: Path) -> Trace | ImportedTrace:
    require(path.exists(), f"There is no trace at {path}. Check trace=, or make one with runner=capture.")
    if not path.is_dir():
        return ImportedTrace(path)
    return Trace(path / "trace" if (path / "trace" / "trace.json").is_file() else path)
