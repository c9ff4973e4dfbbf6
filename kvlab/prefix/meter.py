"""What a way of storing prefixes costs: bytes, time, and the drift and answers of what follows a stored prefix."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kvlab.data.windows import Window
from kvlab.files.disk import hash_json
from kvlab.files.progress import progress
from kvlab.metrics.drift import by_window, drift_rows
from kvlab.models.identity import layer_devices
from kvlab.prefix.caches import prefill, prefix_gradients, resume
from kvlab.prefix.fit import CalibrationPrefix
from kvlab.prefix.packer import Packer, Prefix
from kvlab.prefix.tables import PrefixTables
from kvlab.reference.kept import Kept, SpillFile
from kvlab.reference.reference import Reference

T = TypeVar("T")
CONTINUATION = 128  # the tokens at the end of a window that are scored after the rest has been stored
# Prose can be guessed where a copy fails, and an id or a number cannot. At this weight, records take about as many bits
# as prose does.
_RECORDS_WEIGHT = 3


@dataclass(frozen=True)
class SplitWindow:
    """A window whose first `tokens` are stored before the rest is seen."""

    window: Window
    tokens: int

    @classmethod
    def of_text(cls, window: Window) -> Self:
        tokens = len(window.ids) - min(CONTINUATION, max(len(window.ids) // 4, 2))
        return cls(Window(window.ids, torch.arange(tokens, len(window.ids) - 1)), tokens)


@dataclass(frozen=True)
class Storage:
    """A way to store a prefix. `size` and `unpack` take whatever `pack` returns."""

    pack: Callable[[Prefix], Any]
    size: Callable[[Any], int]
    unpack: Callable[[Any], Prefix]
    table_bytes: int = 0
    timed: bool = True


@dataclass(frozen=True)
class _ExactPrefix:
    layers: list[tuple[Kept, Kept]]
    states: dict[str, Kept]
    hidden: Kept  # [scored positions, width]: the hidden states that follow the prefix
    prefill_seconds: float


class PrefixMeter:
    """Measures a `Storage` against the unquantized prefixes.

    Those prefixes and the gradients are computed once for a sweep. They wait on disk, which leaves the device's memory
    to the backward passes and the fit.
    """

    def __init__(self, reference: Reference) -> None:
        self.reference, self._model = reference, reference.model
        self.embeddings: Tensor = self._model.hf.get_input_embeddings().weight
        self.devices = layer_devices(self._model.hf, reference.layout)
        self._kept = reference.shared.latest("samples", reference.key("prefixes"), dict[str, Any])
        self._file = SpillFile()

    def calibration(
        self, splits: Sequence[SplitWindow], seed: int, copying: bool, records: range
    ) -> list[CalibrationPrefix]:
        """The prefix of each window with its gradients. `copying` is as for `prefix_gradients`.

        Copying counts more in the windows whose numbers are in `records`.
        """
        model, samples = self._model, []
        for number, split in enumerate(progress(splits, "calibrating")):
            ids, draw = split.window.ids, seed * len(splits) + number
            weight = _RECORDS_WEIGHT if number in records else 1
            if (key := hash_json([ids.tolist(), draw, copying, weight])) not in self._kept:
                prefix = prefill(model, ids[: split.tokens])
                gradients = prefix_gradients(model, prefix, ids[split.tokens :], draw, copying, self.devices)
                self._kept[key] = CalibrationPrefix.of(model.layout.cached, prefix, gradients, self._file, weight)
            samples.append(self._kept[key])
        return samples

    def storage(self, tables: PrefixTables) -> Storage:
        packer = Packer(tables, self.embeddings)
        return Storage(packer.pack, len, packer.unpack, tables.nbytes)

    def bits(self, storage: Storage, splits: Sequence[SplitWindow], errors: float = 0) -> float:
        """The bits per value of these windows' prefixes, plus so many standard `errors`. Nothing is unpacked."""
        prefixes = (self._exact(split)[0] for split in splits)
        sizes, values = np.array([(storage.size(storage.pack(x)), x.values) for x in prefixes]).T
        mean = sizes.sum() / values.sum()
        variance = np.square(sizes - mean * values).sum() * len(sizes) / max(len(sizes) - 1, 1)
        return float(8 * (mean + errors * np.sqrt(variance) / values.sum()))

    def measure(
        self, storage: Storage, splits: Sequence[SplitWindow], keep: bool = True
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The table `prefixes`, with a row for each window, and the token table of what follows the prefixes.

        Without `keep`, the unquantized prefixes do not stay on disk for a later call.
        """
        rows, drift = [], []
        for number, split in enumerate(progress(splits, "packing", "prefix")):
            (prefix, exact), window = self._exact(split, keep), split.window
            packed, packing = self._timed(storage.pack, prefix)
            restored, unpacking = self._timed(storage.unpack, packed)
            row = {"window": number, "tokens": split.tokens, "values": prefix.values, "bytes": storage.size(packed)}
            times = {"pack_seconds": packing, "unpack_seconds": unpacking} if storage.timed else {}
            rows.append(row | {"prefill_seconds": exact.prefill_seconds} | times)
            hidden, targets = self._follow(restored, split), window.ids[window.scored + 1]
            drift += drift_rows(window.scored, targets, exact.hidden.load(hidden.device), [hidden], self._model.logits)
        return pd.DataFrame(rows), by_window(drift)

    def _follow(self, prefix: Prefix, split: SplitWindow) -> Tensor:
        """The hidden states at the scored positions after `prefix`, `[scored positions, width]`."""
        ids, scored = split.window.ids, split.window.scored
        return resume(self._model, prefix, ids[split.tokens : scored[-1] + 1], self.devices)[scored - split.tokens]

    def _exact(self, split: SplitWindow, keep: bool = True) -> tuple[Prefix, _ExactPrefix]:
        """The unquantized prefix on the model's device, and what is kept of it."""
        ids, device = split.window.ids[: split.tokens], self._model.device
        kept, put = (self._kept, self._file.put) if keep else ({}, SpillFile().put)
        if (key := hash_json([split.window.ids.tolist(), split.tokens])) not in kept:
            prefix, seconds = self._timed(partial(prefill, self._model), ids)
            pairs = [(put(k), put(v)) for k, v in prefix.layers]
            states = {name: put(x) for name, x in prefix.states.items()}
            kept[key] = _ExactPrefix(pairs, states, put(self._follow(prefix, split)), seconds)
        exact: _ExactPrefix = kept[key]
        layers = [(k.load(device), v.load(device)) for k, v in exact.layers]
        return Prefix(ids, layers, {name: x.load(device) for name, x in exact.states.items()}), exact

    def _timed(self, run: Callable[[Any], T], given: Any) -> tuple[T, float]:
        started, result = time.perf_counter(), run(given)
        if self.reference.device.type != "cpu":
            torch.accelerator.synchronize(self.reference.device)
        return result, time.perf_counter() - started
