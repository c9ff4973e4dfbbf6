"""Finding the step of a quantizer at which its size, or its loss, just keeps a limit."""

import math
from collections.abc import Callable

_LEAP, _AIM = 8, 0.5  # the most that a round moves the step by; where it aims between `close` and the limit


def find_step(
    measure: Callable[[float], float], limit: float, step: float, slope: float, close: float, rounds: int
) -> float:
    """The step tried whose figure is highest within `limit`, or else lowest. It stops within the share `close` of it.

    `slope` is a guess at how the figure's logarithm moves with the step's.
    """
    tried: list[tuple[float, float]] = []
    for _ in range(rounds):
        figure = max(measure(step), limit / _LEAP**2)
        if tried and (seen := math.log(figure / tried[-1][0]) / math.log(step / tried[-1][1])) * slope > 0:
            slope = seen
        tried.append((figure, step))
        if (1 - close) * limit <= figure <= limit:
            break
        change = math.log((1 - _AIM * close) * limit / figure) / slope
        step *= math.exp(max(min(change, math.log(_LEAP)), -math.log(_LEAP)))
    within = [(figure, slope * step, step) for figure, step in tried if figure <= limit]
    return max(within)[-1] if within else min(tried)[1]
