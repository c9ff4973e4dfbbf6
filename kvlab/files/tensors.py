"""Reading a safetensors file with errors that name the cause, and its checksum."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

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


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """All tensors and the metadata."""
    with open_safetensors(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}


def checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of `text` and of each tensor's name, type, shape and bytes. The tensors are on the CPU."""
    digest = hashlib.sha256(text.encode())
    for name, x in sorted(tensors.items()):
        digest.update(f"{name} {x.dtype} {list(x.shape)}".encode())
        digest.update(x.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
