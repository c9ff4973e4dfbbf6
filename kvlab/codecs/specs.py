"""Codecs as plain values and as text."""

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvlab.codecs.base import Codec
from kvlab.plugins import named_classes, references

build_codec = Codec.from_spec


def builtin_codecs() -> dict[str, type[Codec]]:
    return named_classes("kvlab.codecs", Codec)


def codec_spec(codec: Codec) -> dict[str, Any]:
    """The plain mapping from which `build_codec` makes `codec` again."""
    cls = type(codec)
    builtin = builtin_codecs().get(cls.name) is cls
    name = cls.name if builtin else references.get(cls, f"{cls.__module__}:{cls.__qualname__}")
    return {"name": name, **_plain_fields(codec)}


def codec_text(codec: Codec) -> str:
    """A short description, such as `rotate(m0(bits=4))`: the bits, and the options that are not at their defaults."""

    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return "[" + ", ".join(map(text, value)) + "]"
        if not dataclasses.is_dataclass(value):
            return str(value)
        options = [
            text(option) if field.name in ("inner", "codec", "candidates") else f"{field.name}={text(option)}"
            for field in dataclasses.fields(value)
            if (option := getattr(value, field.name)) != field.default or field.name == "bits"
        ]
        if not isinstance(value, Codec):
            return " ".join(options)
        return (value.name or type(value).__name__) + (f"({', '.join(options)})" if options else "")

    return text(codec)


def plain(value: Any) -> Any:
    """`value` as YAML's types, with any codecs in it as their specs."""
    if isinstance(value, Codec):
        return codec_spec(value)
    if dataclasses.is_dataclass(value):
        return _plain_fields(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def user_sources(value: Any) -> list[Path]:
    """The source files of the users' own codecs anywhere in `value`, a codec or anything that holds some."""
    if isinstance(value, tuple | list):
        return sorted({path for item in value for path in user_sources(item)})
    if not dataclasses.is_dataclass(value):
        return []
    modules = [sys.modules.get(cls.__module__) for cls in type(value).__mro__ if issubclass(cls, Codec)]
    files = [getattr(each, "__file__", None) for each in modules if each and not each.__name__.startswith("kvlab.")]
    inner = user_sources([getattr(value, field.name) for field in dataclasses.fields(value)])
    return sorted({*inner, *(Path(file) for file in files if file)})


def _plain_fields(value: Any) -> dict[str, Any]:
    return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
