"""What is measured, on what, and where."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kvlab.data.sources import Data
from kvlab.errors import require
from kvlab.models.backend import Backend
from kvlab.models.loading.source import ModelSource
from kvlab.policies.policy import Policy
from kvlab.traces.cache import TraceCache

Measure = Literal["pages", "attention", "logits"]


@dataclass(frozen=True)
class Calibration:
    """The text that tables are fitted on: `path`, or else a part of the data that is never scored."""

    path: Path | None = None
    window: int | None = None  # by default the data's, up to 1024
    windows: int = 8
    seed: int = 0


@dataclass(frozen=True)
class Sampling:
    queries: int | None = 128  # a window's scored queries on which attention drift is measured; None for all
    pages: float = 1.0  # the share of rows kept in the page table; the summary always covers them all
    seed: int = 0

    def __post_init__(self) -> None:
        require(self.queries is None or self.queries >= 1, f"queries must be 1 or more, or null, not {self.queries}.")
        require(0 < self.pages <= 1, f"pages must be above 0 and at most 1, not {self.pages}.")
        require(0 <= self.seed < 2**31, f"seed must be 0 or more, and below 2^31, not {self.seed}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource
    data: Data
    policy: Policy
    backend: Backend
    out: Path
    trace: Path | None = None
    measures: tuple[Measure, ...] = ("pages", "attention", "logits")
    prefill: Literal["stored", "exact"] = "stored"
    yardstick: bool = True
    calibration: Calibration = Calibration()
    sample: Sampling = Sampling()
    cache: TraceCache = TraceCache()  # noqa: RUF009
    given: tuple[str, ...] = ()  # the dotted keys that the user set, as against defaults

    def __post_init__(self) -> None:
        require(self.measures, "measures is empty. Choose from pages, attention and logits.")

    def was_given(self, key: str) -> bool:
        return any(given == key or given.startswith(f"{key}.") for given in self.given)
