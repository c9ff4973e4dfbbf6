"""Images, video and audio in a prompt. Their tokens are placeholders, whose ids say nothing of the content."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from kvlab.errors import require

_PLACEHOLDER = re.compile(r"(image|video|audio)_(token_id|token_index|patch_id)")
_ENCODER = re.compile(r"(vision|audio|audio_encoder|protein_encoder|vq|codec)_config")


def media_tokens(config: Any) -> frozenset[int]:
    """The ids of the placeholders. A model that has an encoder but names no placeholder is refused."""
    entries = [(key, value) for key, value in _entries(config.to_dict()) if value is not None]
    tokens = frozenset(value for key, value in entries if _PLACEHOLDER.fullmatch(key))
    require(
        tokens or not any(_ENCODER.fullmatch(key) for key, _ in entries),
        f"This '{config.model_type}' model reads more than text, and its config does not say which tokens stand for "
        "an image or a sound. kvlab cannot tell whether its token ids determine its cache.",
    )
    return tokens


def has_mrope(config: Any) -> bool:
    """Whether an image shifts the positions of the tokens after it. Of a loaded model, `has_shifts` is certain."""
    return any(key.startswith(("mrope_", "xdrope_", "vision_start_")) for key, _ in _entries(config.to_dict()))


def _entries(mapping: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        yield str(key), value
        if isinstance(value, Mapping):
            yield from _entries(value)
