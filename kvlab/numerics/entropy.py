"""Entropy coding of whole numbers whose spread is known, with constriction's ANS coder.

A number's class `c` says that it follows a Student's t with a standard deviation of `2^((c - UNIT_CLASS) / 3)`.
Classes are integers and the tables come from correctly rounded operations, so any machine reads any other's stream.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CLASSES_PER_OCTAVE = 3
UNIT_CLASS, CLASSES = 10, 35
_EDGES = np.arange(CLASSES + 1, dtype=np.uint8)
_CUBE_ROOTS = (1.0, 1.2599210498948732, 1.5874010519681994)
_REACH = 2047  # a number beyond it is written as an escape symbol and the 32 bits of its float
_ESCAPE = 2 * _REACH + 1
_PRECISION = 2**24  # of constriction's probabilities, each of which is at least one in so many
_STREAM_BITS = 32  # the mean cost of ending a stream: the coder's state, rounded up to words


class PageCoder:
    """Writes and reads one stream a page. Symbols go in order of class, so a page costs one call for each class."""

    def __init__(self, side_levels: int) -> None:
        from constriction import stream

        self._new = stream.stack.AnsCoder
        self._side, self._half_word = stream.model.Uniform(side_levels), stream.model.Uniform(2**16)
        self._models = _models()

    def write(self, side: NDArray[np.int32], numbers: NDArray[np.float32], classes: NDArray[np.uint8]) -> NDArray[Any]:
        """The uint32 words of one page. `side` can be read back first, so the classes may depend on it."""
        order, runs = _runs(classes)
        ordered, coder = numbers.take(order), self._new()
        if not np.abs(ordered).max(initial=0) <= _REACH:  # NaN too
            beyond = ~(np.abs(ordered) <= _REACH)
            coder.encode_reverse(ordered[beyond].view(np.uint16).astype(np.int32), self._half_word)
            ordered[beyond] = _REACH + 1
        symbols = ordered.astype(np.int32) + _REACH
        for model, start, stop in reversed(runs):
            coder.encode_reverse(symbols[start:stop], self._models[model])
        coder.encode_reverse(side, self._side)
        return coder.get_compressed()

    def open(self, words: NDArray[np.uint32], side_count: int) -> tuple[Any, NDArray[np.int32]]:
        """A page's side symbols, and the stream from which `read` takes the rest."""
        coder = self._new(words)
        return coder, coder.decode(self._side, side_count)

    def read(self, coder: Any, classes: NDArray[np.uint8]) -> NDArray[np.float32]:
        order, runs = _runs(classes)
        symbols = np.concatenate([coder.decode(self._models[model], stop - start) for model, start, stop in runs])
        ordered, beyond = (symbols - _REACH).astype(np.float32), symbols == _ESCAPE
        if count := int(beyond.sum()):
            ordered[beyond] = coder.decode(self._half_word, 2 * count).astype(np.uint16).view(np.float32)
        numbers = np.empty_like(ordered)
        numbers[order] = ordered
        return numbers


def code_lengths(numbers: Tensor, classes: Tensor) -> Tensor:
    """The bits that each of `numbers` adds to a stream, worked out on their device. `classes` are int32."""
    places = numbers.abs().nan_to_num_(_REACH + 1).clamp_max_(_REACH + 1).int().add_(classes, alpha=_REACH + 2)
    return _lengths(numbers.device).index_select(0, places.flatten()).view(numbers.shape)


def stream_bytes(bits: Tensor) -> Tensor:
    """The expected size of a stream whose symbols take so many bits."""
    return (bits + _STREAM_BITS) / 8


def _runs(classes: NDArray[np.uint8]) -> tuple[NDArray[np.intp], list[tuple[int, int, int]]]:
    """The order that sorts `classes`, and each class present with its start and stop in that order."""
    order = classes.argsort(kind="stable")
    edges = classes.take(order).searchsorted(_EDGES).tolist()
    return order, [run for run in zip(range(CLASSES), edges, edges[1:], strict=False) if run[1] < run[2]]


@cache
def _models() -> list[Any]:
    from constriction import stream

    # It lifts every share above 0.
    return [stream.model.Categorical(_shares(model), perfect=False) for model in range(CLASSES)]


@cache
def _lengths(device: torch.device) -> Tensor:
    """For each class in turn, the bits of the numbers from 0 to `_REACH` and of one beyond."""
    shares = np.stack([_shares(model) for model in range(CLASSES)])
    bits = -np.log2((shares * (_PRECISION - shares.shape[1]) + 1) / _PRECISION)[:, _REACH:]
    bits[:, -1] += 32
    return torch.from_numpy(bits).float().flatten().to(device)


def _shares(model: int) -> NDArray[np.float64]:
    """The probability of each symbol in a class."""
    octave, third = divmod(model - UNIT_CLASS, CLASSES_PER_OCTAVE)
    below = _student_cdf((np.arange(_ESCAPE + 1) - _REACH - 0.5) / math.ldexp(_CUBE_ROOTS[third], octave))
    return np.append(np.diff(below), 2 * below[0]).clip(0)


def _student_cdf(x: NDArray[Any]) -> NDArray[Any]:
    """Of unit variance and 8 degrees of freedom. An even count makes it algebraic."""
    rest = 6 / (6 + x * x)
    return 0.5 + 0.5 * x / np.sqrt(6 + x * x) * (1 + rest * (0.5 + rest * (0.375 + rest * 0.3125)))
