"""The backward passes behind an estimate: some windows to fit tables on, and others to try them on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvlab.cache.tables import LayerSample
from kvlab.data.windows import Window
from kvlab.measure.progress import progress
from kvlab.models.gradients import gradients_by_age
from kvlab.models.model import Model
from kvlab.policies.schedule import Schedule

_AGES = (0, 4, 16, 64, 256)
# Tables are fitted for reads of tokens at least this old. Nearer reads are many and unlike the rest, and a search
# keeps those tokens exact unless it has bits to spare.
_FIT_AGE = 8

Layers = Mapping[int, LayerSample]


@dataclass(frozen=True)
class Check:
    """A window that no table is fitted on."""

    window: Window
    by_age: Sequence[Layers]  # with the gradients through reads of tokens at least that old


@dataclass(frozen=True)
class CalibrationGradients:
    fitting: Sequence[Layers]
    checking: Sequence[Check]
    ages: tuple[int, ...]

    @classmethod
    def gather(
        cls, model: Model, fitting: Sequence[Window], checking: Sequence[Window], seed: int, copying: bool = False
    ) -> Self:
        longest = max(len(window.ids) for window in checking)
        ages = tuple(age for age in _AGES if 2 * age < longest)
        windows, fitted, checks = [*fitting, *checking], [], []
        for number, window in enumerate(progress(windows, "calibrating")):
            draw = seed * len(windows) + number
            if number < len(fitting):
                fitted += gradients_by_age(
                    model, window.ids, draw, (min(_FIT_AGE, len(window.ids) // 4),), copying=copying
                )
            else:
                checks.append(
                    Check(window, gradients_by_age(model, window.ids, draw, ages, window.scored, copying=copying))
                )
        return cls(fitted, checks, ages)

    @property
    def longest(self) -> int:
        """The length of the longest checking window."""
        return max(len(check.window.ids) for check in self.checking)

    @property
    def scored(self) -> int:
        return sum(len(check.window.scored) for check in self.checking)

    def age_weights(self, schedule: Schedule, recent: int) -> NDArray[np.float64]:
        """`[ages]`: the mix of measured ages that stands for `recent`. A page's first token waits for its last."""
        waits, known = np.log1p(recent + np.arange(schedule.unit)), np.log1p(self.ages)
        return np.array([np.interp(waits, known, own).mean() for own in np.eye(len(known))])
