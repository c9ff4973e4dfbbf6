"""Comparing runs of token ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def shared_length(*runs: Sequence[int] | NDArray[Any]) -> int:
    """How many tokens all begin with."""
    size = min(map(len, runs))
    starts = np.array([run[:size] for run in runs])
    return int(np.append((starts != starts[0]).any(0), True).argmax())
