"""95% intervals of a mean over scored tokens, by a seeded block bootstrap."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_SEED = 0
_RESAMPLES = 2000
# No resample leaves the range of the windows' means, and n of those lie all to one side of the truth with a chance of
# 2 / 2**n or more. That is under 5% from six on.
_FEWEST_WINDOWS = 6
_NORMAL = 1.959964
# The series in `_student` is too short for the fewest degrees of freedom.
_STUDENT = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


def mean_interval(values: ArrayLike, windows: ArrayLike, by_window: bool = False) -> tuple[float, float]:
    """The 95% interval of the mean of `values`, `[tokens]`, which are in text order within their `windows`, `[tokens]`.

    Neighbouring tokens err together, so what is resampled is blocks of about sqrt(tokens) that never cross a window's
    end, or whole windows if `by_window`. The resamples depend on `windows` alone: intervals on one text are paired.
    With one block, too few whole windows or a value that is not finite, there is no interval and both ends are NaN.
    """
    values, windows = np.asarray(values, dtype=np.float64), np.asarray(windows)
    if values.ndim != 1 or values.shape != windows.shape:
        raise ValueError(f"Expected a window for each value, got shapes {values.shape} and {windows.shape}.")
    if len(values) < 2 or not np.isfinite(values).all():
        return math.nan, math.nan
    order = np.argsort(windows, kind="stable")
    starts = _unit_starts(np.unique(windows, return_counts=True)[1], by_window)
    units = len(starts)
    if units < (_FEWEST_WINDOWS if by_window else 2):
        return math.nan, math.nan
    sums, sizes = np.add.reduceat(values[order], starts), np.diff(starts, append=len(values))
    draws = _draws(units)
    mean = values.mean()
    low, high = np.quantile(draws @ sums / (draws @ sizes), [0.025, 0.975])
    # Percentiles of few units cover too little, for the reasons that Student's t is wider than the normal.
    stretch = math.sqrt(units / (units - 1)) * _student(units - 1) / _NORMAL
    low, high = mean - stretch * max(mean - low, 0), mean + stretch * max(high - mean, 0)
    seen = sums / sizes if by_window else values
    return float(min(max(low, seen.min()), mean)), float(max(min(high, seen.max()), mean))


def interval_remarks(summary: Mapping[str, Any]) -> list[str]:
    """Why a job's summary has no intervals, if whole windows were to be resampled."""
    if summary.get("resample") != "window" or not math.isnan(summary.get("kl_low", 0)):
        return []
    return [
        f"There are no intervals or ties: they resample whole conversations or prompts, and need {_FEWEST_WINDOWS} or "
        "more. Raise data.windows, or give more prompts."
    ]


def _unit_starts(lengths: NDArray[np.int64], by_window: bool) -> NDArray[np.int64]:
    """Where each resampled unit starts, given the `lengths` of consecutive windows."""
    firsts = np.cumsum(lengths) - lengths
    if by_window:
        return firsts
    blocks = np.maximum(1, np.rint(lengths / math.isqrt(lengths.sum()))).astype(np.int64)
    return np.concatenate(
        [first + np.arange(n) * length // n for first, length, n in zip(firsts, lengths, blocks, strict=True)]
    )


@lru_cache(maxsize=4)
def _draws(units: int) -> NDArray[np.float64]:
    """How often each resample takes each unit, `[resamples, units]`."""
    # RandomState, since NumPy keeps its stream the same in every release.
    picks = np.random.RandomState(_SEED).randint(units, size=(_RESAMPLES, units), dtype=np.int64)
    flat = (picks + units * np.arange(_RESAMPLES)[:, None]).ravel()
    return np.bincount(flat, minlength=_RESAMPLES * units).reshape(_RESAMPLES, units).astype(np.float64)


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, from its expansion in 1 / freedom."""
    z = _NORMAL
    series = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return _STUDENT.get(freedom, series)
