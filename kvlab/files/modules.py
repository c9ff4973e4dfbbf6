"""A user's Python modules: which files a piece of code depends on, and whether they have been edited."""

import ast
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import psutil

from kvlab.files.disk import hash_file, hash_json

Files = dict[str, Path | None]  # by module name; a namespace package has no file

_LIBRARIES = {"kvlab", "numpy", "torch", "transformers", *sys.stdlib_module_names}  # wherever they are installed
_loaded: dict[str, str | None] = {}  # the hash that each of the users' modules had when it was imported


def module_files(name: str, path: Path | None = None) -> Files:
    """The module `name` and all that it imports, but for other installed packages. `path` gives a loose file."""
    top = name.partition(".")[0]
    files: Files = {name: path} if path else {}
    waiting = list(_imports(path.read_bytes(), None)) if path else [name]
    while waiting:
        for each, file, package in _along(waiting.pop(), top):
            if each not in files:
                files[each] = file
                waiting += _imports(file.read_bytes(), package) if file else ()
    return files


def forget_if_edited(files: Files) -> None:
    """If any of `files` may differ from its module in memory, have all the users' modules imported afresh."""
    now = {name: hash_file(path) if path else None for name, path in files.items()}
    started = psutil.Process().create_time() - 1  # which is known to a second

    def edited(name: str, path: Path) -> bool:
        if name in _loaded:
            return _loaded[name] != now[name]
        return name in sys.modules and path.stat().st_ctime > started  # the program imported it, at an unknown time

    if stale := [path for name, path in files.items() if path and edited(name, path)]:
        for name in {*_loaded, *files}:
            sys.modules.pop(name, None)
        _loaded.clear()
        for path in stale:  # Python takes bytecode for current if the source has the same size and second
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(path))).unlink()
        importlib.invalidate_caches()
    _loaded.update(now)


def hash_code(cls: type) -> str:
    """A hash of a class as it is in memory."""
    return hash_json(_code(cls, set()))


def _along(name: str, own: str) -> Iterator[tuple[str, Path | None, str | None]]:
    """The name, source file and package of `a`, `a.b` and so on up to `name`. Nothing is imported."""
    steps, folders = name.split("."), None
    if steps[0] in _LIBRARIES or steps[0] == "__main__":
        return
    for each in (".".join(steps[: count + 1]) for count in range(len(steps))):
        found = (finder.find_spec(each, folders) for finder in sys.meta_path)
        spec = getattr(sys.modules.get(each), "__spec__", None) or next(filter(None, found), None)
        if spec is None:
            return
        path, folders = Path(spec.origin) if spec.origin else None, spec.submodule_search_locations
        if path and not (path.suffix == ".py" and path.is_file()):
            return
        if steps[0] != own and any(map(_is_installed, [path] if path else map(Path, folders or ()))):
            return
        yield each, path, spec.parent
        if not folders:
            return


@cache
def _imports(source: bytes, package: str | None) -> tuple[str, ...]:
    """What `source` may import, in functions too. For `from a import b` that is `a.b`, though `b` be no module."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # the import itself reports that
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{home}.{alias.name}" for alias in node.names]
    return tuple(names)


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & {*path.parts}) or path.is_relative_to(sysconfig.get_path("stdlib"))


def _code(value: Any, seen: set[int]) -> Any:
    """A class or function as plain values: its bytecode, and the constants and user's functions that it names."""
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _code(value.co_consts, seen)]
    if isinstance(value, tuple | list):
        return [_code(item, seen) for item in value]
    if isinstance(value, property | staticmethod | classmethod):
        return _code(value.fget if isinstance(value, property) else value.__func__, seen)
    if not isinstance(value, type | FunctionType):
        return repr(value) if isinstance(value, int | float | str | bytes) else None
    if id(value) in seen or str(value.__module__).partition(".")[0] in _LIBRARIES:
        return None
    seen.add(id(value))
    if isinstance(value, type):
        return _code([*value.__bases__, *vars(value).items()], seen)
    named = [value.__globals__.get(name) for name in _names(value.__code__)]
    return _code([value.__code__, value.__defaults__, getattr(value, "__wrapped__", None), named], seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
