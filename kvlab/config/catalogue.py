"""The config files there are: kvlab's own, and those in the user's ./configs and ./experiments, which win."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from hydra import initialize
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf.errors import OmegaConfBaseException

import kvlab
from kvlab.config.interpolation import escaped, text_in_file
from kvlab.errors import InputError
from kvlab.files.disk import user_path
from kvlab.files.text import read_text
from kvlab.files.yaml import read_yaml

GROUPS = ("model", "data", "mode", "policy", "backend", "runner", "experiment")
PRIMARY = "kvlab"
GRID = "hydra.sweeper.params"
UNREADABLE = "_unreadable"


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
def config_loader() -> Iterator[ConfigLoader]:
    """A Hydra loader that knows every file. Hydra's global store is as it was once the block ends.

    Files are registered rather than put on the search path, so that they are all decoded alike, a user's file replaces
    a built-in one of its name, and an experiment needs no @package line.
    """
    loader, store = _loader(), ConfigStore.instance()
    before = store.repo
    store.repo = {name: node for name, node in before.items() if name not in GROUPS}
    try:
        store.store(PRIMARY, _read(shipped() / "configs" / "config.yaml"))
        for group in GROUPS:
            package = "_global_" if group in ("runner", "experiment") else group
            for name, path in options(group).items():
                # A faulty file matters only if it is chosen: the folder may belong to another project.
                try:
                    content = _read_policy(path) if group == "policy" else _read(path)
                    content = escaped(content, _text_or_grid, "" if package == "_global_" else group)
                    store.store(name, content, group, package)
                except (InputError, OmegaConfBaseException) as error:
                    cause = str(error) if isinstance(error, InputError) else f"{path}: {str(error).splitlines()[0]}"
                    store.store(name, {UNREADABLE: cause.replace("${", "$ {")}, group, "_global_")
        yield loader
    finally:
        store.repo = before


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


def _read(path: Path) -> dict[str, Any]:
    return _parsed(path, path.read_bytes()) if path.is_file() and path.stat().st_size <= 2**16 else read_yaml(path)


@cache
def _parsed(path: Path, content: bytes) -> dict[str, Any]:
    return read_yaml(path)


def _read_policy(path: Path) -> dict[str, Any]:
    """Its tables lie beside it, as with policy=file."""
    policy = _read(path)
    tables = policy.get("tables")
    if not isinstance(tables, str) or "${" in tables:
        return policy
    return policy | {"tables": str(Path("configs/policy") / user_path(tables))}
