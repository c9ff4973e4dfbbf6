"""Text that needs no file from the user: Python's language reference and library, and WikiText-2."""

import hashlib
import importlib
import inspect
import logging
from pathlib import Path
from typing import Literal

import huggingface_hub
import pyarrow.parquet as pq

from kvlab.data.windows import hash_text
from kvlab.errors import InputError

# The hashes of wiki.test.raw and wiki.valid.raw, the files behind llama.cpp's perplexity figures.
WIKITEXT_SHA256 = {
    "test": "173c87a53759e0201f33e0ccf978e510c2042d7f2cb78229d9a50d79b9e7dd08",
    "validation": "4cd0f6876d07a413aa911261ff6d363c72d757d47f0fdd6015702014c89cb9c7",
}

# The calibration mix takes its code from other modules.
_MODULES = (
    "asyncio.base_events",
    "logging.handlers",
    "http.server",
    "concurrent.futures.process",
    "tempfile",
    "shutil",
)


def builtin_text() -> str:
    """The topics of Python's `help()`, by name. The text differs between versions of Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def builtin_code() -> str:
    """The source of some modules of Python's library. It differs between versions of Python."""
    return "\n".join(inspect.getsource(importlib.import_module(name)) for name in _MODULES)


def is_wikitext2(path: Path) -> bool:
    """Whether a file is a raw split as it was published. Both splits are under 2 MiB."""
    with path.open("rb") as file:
        return hashlib.sha256(file.read(1 << 21)).hexdigest() in WIKITEXT_SHA256.values()


def wikitext2(split: Literal["test", "validation"]) -> str:
    """A raw split of WikiText-2 (Merity et al. 2016, CC BY-SA), from the Hugging Face hub or its local cache."""
    name = f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
    try:
        path = huggingface_hub.hf_hub_download("Salesforce/wikitext", name, repo_type="dataset")
    except Exception as error:  # the hub's client raises the errors of whichever HTTP library it uses
        raise InputError(
            f"WikiText-2 is not cached and could not be downloaded ({type(error).__name__}). Connect to the network "
            "and unset HF_HUB_OFFLINE, or use data=builtin, or data=file data.path=wiki.test.raw."
        ) from error
    # The hub keeps a row per line, with its line end, but has emptied the blank lines, which were one space.
    text = "".join(row or " \n" for row in pq.read_table(path, columns=["text"])["text"].to_pylist())
    if hash_text([text]) != WIKITEXT_SHA256[split]:
        logging.getLogger(__name__).warning(
            "The hub's WikiText-2 %s split differs from the original raw file, so figures may not compare with "
            "llama.cpp's. For those, use data=file data.path=wiki.test.raw.",
            split,
        )
    return text
