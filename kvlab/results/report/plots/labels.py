"""Placing labels beside points so that they cover neither each other nor the data."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text
from numpy.typing import ArrayLike, NDArray

from kvlab.results.report.plots.style import GREY, text_width

Boxes = NDArray[np.float64]  # [boxes, 4]: left, bottom, right, top, in points
_MARKER = 4.0
_NEAR = 6.0
_REACHES = (_NEAR, 13, 21, 31, 44, 60, 80, 110)
_ANGLES = np.radians(np.arange(0, 360, 22.5))


def place(
    panel: Axes, labels: Sequence[Text], lines: Sequence[NDArray[np.float64]] = (), marks: ArrayLike = ()
) -> None:
    """Move each label, in order, from its point to the nearest free spot, with a leader line if that is not beside it.

    `lines` are paths to keep clear of where that is cheap, each `[corners, 2]` in data units. `marks` are points
    without a label, `[points, 2]`, which no label may cover. The panel's limits must be final.
    """
    scale = 72 / panel.figure.dpi
    points = panel.transData.transform([label.get_position() for label in labels]) * scale
    frame = np.asarray(panel.bbox.extents) * scale
    dots = np.vstack([points, panel.transData.transform(np.reshape(marks, (-1, 2))) * scale])
    taken = np.hstack([dots - _MARKER, dots + _MARKER])
    paths = [panel.transData.transform(line) * scale for line in lines]
    leaders = np.empty((0, 4))
    inked = np.vstack([leaders, *(_boxes(path[:-1], path[1:]) for path in paths)])
    reach, angle = (grid.ravel() for grid in np.meshgrid(_REACHES, _ANGLES))
    way = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    for label, point in zip(labels, points, strict=True):
        size = float(label.get_fontsize())
        half = np.array([text_width(label.get_text(), size) * 36 + 1.5, size / 2 + 0.5])
        tips = point + way * reach[:, None]
        centres = tips + np.clip(2.6 * way, -1, 1) * half
        spots = np.hstack([centres - half, centres + half])
        outside = 4 * half.prod() - _overlap(spots, frame[None])
        cost = 20 * (_overlap(spots, taken) + outside) + 0.8 * _overlap(spots, inked) + reach + 2 * np.abs(way[:, 1])
        # A label without a leader reads as belonging to the nearest point.
        others = np.hstack([points - _NEAR - 1, points + _NEAR + 1])[(points != point).any(axis=1)]
        cost += 0.5 * _overlap(spots, others) * (reach == _NEAR)
        steps = np.linspace(point, tips, 12)[1:, :, None]
        crossed = ((steps > taken[len(dots) :, :2]) & (steps < taken[len(dots) :, 2:])).all(axis=3).any(axis=0)
        if np.size(marks):
            # Among many marks, a label must not lie beside another's mark, nor its leader run through one.
            apart = dots[np.hypot(*(dots - point).T) > _MARKER]
            cost += 3 * _overlap(spots, np.hstack([apart - 2 * _NEAR, apart + 2 * _NEAR])) * (reach == _NEAR)
            cost += 1.5 * _overlap(spots, np.hstack([apart - 1.5 * _NEAR, apart + 1.5 * _NEAR]))
            cost += 150 * (np.linalg.norm(steps[2:] - apart, axis=3) < _MARKER).any(axis=0).sum(axis=1)
        best = int(np.argmin(cost + 150 * crossed.sum(axis=1) + 8 * _overlap(spots, leaders)))
        taken = np.vstack([taken, spots[best]])
        start, tip, (x, y) = panel.transData.inverted().transform(np.array([point, tips[best], centres[best]]) / scale)
        label.set(x=x, y=y, ha="center", va="center", zorder=5)
        if reach[best] > _NEAR:
            panel.plot(*zip(start, tip, strict=True), color=GREY, linewidth=0.5, zorder=1)
            steps = np.linspace(point, tips[best], 8)
            leaders = np.vstack([leaders, _boxes(steps[:-1], steps[1:])])


def _boxes(starts: NDArray[np.float64], ends: NDArray[np.float64]) -> Boxes:
    return np.hstack([np.minimum(starts, ends) - 1, np.maximum(starts, ends) + 1])


def _overlap(spots: Boxes, boxes: Boxes) -> NDArray[np.float64]:
    """The area that each of `spots` shares with `boxes`."""
    sides = np.minimum(spots[:, None, 2:], boxes[:, 2:]) - np.maximum(spots[:, None, :2], boxes[:, :2])
    return sides.clip(0).prod(axis=2).sum(axis=1)
