"""Reading a safetensors file with errors that name the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kvlab.errors import InputError
from kvlab.files.text import require_file


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """The file, mapped into memory, once its header is known to agree with its length."""
    require_file(path)
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise InputError(
            f"{path} is cut off, damaged or not a safetensors file ({error}). Save or download it again."
        ) from None
