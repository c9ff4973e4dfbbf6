"""The config files there are: kvlab's own, and those in the user's ./configs and ./experiments, which win."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from hydra import initialize
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

import kvlab
from kvlab.config.interpolation import escaped, text_in_file
from kvlab.errors import InputError
from kvlab.files.disk import user_path
from kvlab.files.text import read_text
from kvlab.files.yaml import MAX_YAML_BYTES, read_yaml

GROUPS = ("model", "data", "mode", "policy", "backend", "runner", "experiment")
PRIMARY = "kvlab"
GRID = "hydra.sweeper.params"
UNREADABLE = "_unreadable"
# The words by which a merge comes to depend on the environment, the working folder or other files.
_OUTSIDE = re.compile(r"oc\.env|env_copy|\.runtime|searchpath")

Loader = Callable[[tuple[str, ...]], DictConfig]
"""Merges the files that Hydra's overrides choose. What it gives is shared, and must not be changed."""
_Files = tuple[tuple[str, Path, bytes | None], ...]  # each one's group, path and content; the primary one first


def shipped() -> Path:
    """The folder that holds configs/ and experiments/: inside the package in a wheel, beside it in a checkout."""
    package = Path(kvlab.__file__).resolve().parent
    return package / "shipped" if (package / "shipped").is_dir() else package.parent


def options(group: str) -> dict[str, Path]:
    """A group's files by name."""
    folder = "experiments" if group == "experiment" else f"configs/{group}"
    paths = [path for root in (shipped(), Path.cwd()) for path in sorted((root / folder).glob("[!.]*.y*ml"))]
    return {path.stem: path for path in paths if path.suffix in (".yaml", ".yml")}


def headline(path: Path) -> str:
    """The comment on a file's first line."""
    try:
        first = read_text(path, 2**20).partition("\n")[0]
    except InputError:
        return ""
    return first.lstrip("# ").strip() if first.startswith("#") else ""


@contextmanager
def config_loader() -> Iterator[Loader]:
    """A loader that knows every file. Hydra's global store is as it was once the block ends.

    Files are registered rather than put on the search path, so that they are all decoded alike, a user's file replaces
    a built-in one of its name, and an experiment needs no @package line. Hydra's work is kept for the next block, under
    the bytes of all the files.
    """
    paths = [("", shipped() / "configs" / "config.yaml")]
    paths += [(group, path) for group in GROUPS for path in options(group).values()]
    files = tuple((group, path, _bytes(path)) for group, path in paths)
    loader, store = _loader(), ConfigStore.instance()
    before = store.repo
    try:
        registered, looks_outside = _register(files)
        store.repo = {name: node for name, node in before.items() if name not in GROUPS} | registered

        def load(texts: tuple[str, ...]) -> DictConfig:
            anew = looks_outside or any(map(_OUTSIDE.search, texts))
            return (_merge.__wrapped__ if anew else _merge)(loader, files, texts)

        yield load
    finally:
        store.repo = before


@lru_cache(maxsize=256)
def _merge(loader: ConfigLoader, files: _Files, texts: tuple[str, ...]) -> DictConfig:
    return loader.load_configuration(PRIMARY, list(texts), RunMode.MULTIRUN, from_shell=False)


@lru_cache(maxsize=4)
def _register(files: _Files) -> tuple[dict[str, Any], bool]:
    """A store's content with these files alone, and whether any makes Hydra look beyond them. It empties the store."""
    store, primary = ConfigStore.instance(), _parsed(*files[0][1:])
    store.repo, looks_outside = {}, bool(_OUTSIDE.search(repr(primary)))
    store.store(PRIMARY, primary)
    for group, path, data in files[1:]:
        package = "_global_" if group in ("runner", "experiment") else group
        # A faulty file matters only if it is chosen: the folder may belong to another project.
        try:
            content = _with_tables_beside(_parsed(path, data)) if group == "policy" else _parsed(path, data)
            content = escaped(content, _text_or_grid, "" if package == "_global_" else group)
            looks_outside |= bool(_OUTSIDE.search(repr(content)))
            store.store(path.stem, content, group, package)
        except (InputError, OmegaConfBaseException) as error:
            cause = str(error) if isinstance(error, InputError) else f"{path}: {str(error).splitlines()[0]}"
            store.store(path.stem, {UNREADABLE: cause.replace("${", "$ {")}, group, "_global_")
    return store.repo, looks_outside


@cache
def _loader() -> ConfigLoader:
    """Starting Hydra registers its plug-ins' configs. A program that uses Hydra itself gets its own state back."""
    theirs, version = GlobalHydra.instance(), copy.copy(VersionBase.instance())
    GlobalHydra.set_instance(copy.copy(theirs))
    try:
        GlobalHydra.instance().clear()
        initialize(None, job_name=JobRuntime().get("name"), version_base="1.3")
        return GlobalHydra.instance().config_loader()
    finally:
        GlobalHydra.set_instance(theirs)
        VersionBase.set_instance(version)


def _text_or_grid(key: str, text: str) -> bool:
    return text_in_file(key.removeprefix(f"{GRID}."), text)


def _bytes(path: Path) -> bytes | None:
    """None for what `read_yaml` refuses unread."""
    return path.read_bytes() if path.is_file() and path.stat().st_size <= MAX_YAML_BYTES else None


@lru_cache(maxsize=1024)
def _parsed(path: Path, content: bytes | None) -> dict[str, Any]:
    return read_yaml(path)


def _with_tables_beside(policy: dict[str, Any]) -> dict[str, Any]:
    """A policy's tables lie beside its file, as with policy=file."""
    tables = policy.get("tables")
    if not isinstance(tables, str) or "${" in tables:
        return policy
    return policy | {"tables": str(Path("configs/policy") / user_path(tables))}
