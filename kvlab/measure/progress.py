"""Progress bars, which appear only on a terminal or in a notebook."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], what: str, unit: str = "window") -> Iterable[T]:
    return tqdm(items, desc=what, unit=unit, leave=False, disable=None)
