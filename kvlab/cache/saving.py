"""A batch's cache as one safetensors file. docs/reference/formats.md describes it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from kvlab.cache.batch import BatchCache
from kvlab.cache.group import EXACT_STORES
from kvlab.cache.store import Pages
from kvlab.cache.tables import agrees
from kvlab.codecs.specs import codec_spec, plain, user_classes
from kvlab.errors import InputError, JobError, require
from kvlab.files.disk import atomic
from kvlab.files.tensors import checksum, open_safetensors, read_safetensors
from kvlab.numerics.casts import without_autocast
from kvlab.policies.plan import Plan
from kvlab.policies.policy import Policy
from kvlab.policies.registry import build_policy, policy_spec, policy_types

FORMAT_VERSION = 2
_KEY = "kvlab_cache"


@dataclass(frozen=True)
class SavedCache:
    """A file that is whole. `about` is its JSON."""

    path: Path
    about: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "SavedCache":
        tensors, metadata = read_safetensors(path)
        require(_KEY in metadata, f"{path} is not a cache that PagedCache.save wrote.")
        version = metadata.get("format_version")
        require(
            version in ("1", str(FORMAT_VERSION)),
            f"{path} has format version {version}, and this kvlab reads up to {FORMAT_VERSION}. Upgrade kvlab.",
        )
        whole = metadata.get("sha256") == checksum(metadata[_KEY], tensors)
        require(whole, f"{path} is damaged: its checksum does not match. Save or copy it again.")
        return cls(path, json.loads(metadata[_KEY]), tensors)

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}

    def policy(self) -> Policy:
        """No code that a file names is run, so a policy that needs some must come from the caller."""
        spec = self.about["policy"]
        if spec is None or _names_code(spec):
            raise InputError(f"{self.path} was made with a codec, rule or policy of your own. Pass it as policy=.")
        return build_policy(spec)

    def with_tables(self, plan: Plan) -> Plan:
        """`plan`, which must be the one that wrote the pages, with the tables that did."""
        same = agrees({"evict": None} | self.about["plan"], _describe(plan))
        require(same, f"{self.path} was made under another policy.")
        tables = {owner: self.under(f"tables/{owner}/") for owner in self.about["tables"].values()}
        by_stage = {key: tables[owner] for key, owner in self.about["tables"].items()}
        return replace(plan, tables=by_stage, rounds_exact=self.about.get("rounds_exact", False))  # format 1 has none

    def fill(self, batch: BatchCache, devices: Mapping[int, torch.device]) -> None:
        """Give an empty `batch` these pages, each layer's on its device."""
        if self.tensors["real"].numel():
            batch.begin(self.tensors["real"].numpy())
        batch.fewest_slots = self.about["fewest_slots"]
        for index, lanes in batch.kept.items():
            for lane, kept in enumerate(lanes):
                kept.restore(self.under(f"kept/{index}.{lane}/"), devices[index])
        for place, own in enumerate(batch.groups()):
            for number, store in enumerate(own.stores):
                home = f"pages/{place}.{number}/"
                parts = {name: x.to(devices[own.group.layer.index]) for name, x in self.under(f"{home}parts/").items()}
                rows = {name: x.numpy() for name, x in self.under(f"{home}rows/").items()}
                store.restore(self.tensors[f"{home}table"].numpy().copy(), parts, rows)
            batch.note_exact(own.group.layer.index, *(x for each in own.stores[:EXACT_STORES] for x in each.tensors()))
            if not own.holds(batch.lengths):
                raise InputError(f"{self.path} lacks pages of layer {own.group.layer.index}. Save it again.")


@without_autocast()
def save_cache(batch: BatchCache, path: Path, about: Mapping[str, Any], states: Mapping[str, Tensor]) -> None:
    """Write `batch` with its policy and tables, further facts `about` it, and the `states` of recurrent layers.

    The file holds a conversation, so only its owner may read it.
    """
    plan, first = batch.plan, dict[int, str]()
    owners = {key: first.setdefault(id(tables), key) for key, tables in plan.tables.items()}
    tensors = {"real": torch.from_numpy(batch.real), **{f"states/{name}": x for name, x in states.items()}}
    tensors |= {f"tables/{key}/{name}": x for key in first.values() for name, x in plan.tables[key].items()}
    for index, lanes in batch.kept.items():
        for lane, kept in enumerate(lanes):
            tensors |= {f"kept/{index}.{lane}/{name}": x for name, x in kept.saved().items()}
    for place, own in enumerate(batch.groups()):
        for number, store in enumerate(own.stores):
            home, pages = f"pages/{place}.{number}/", Pages.join(store.chunks or [Pages({}, 0)])
            tensors[f"{home}table"] = torch.from_numpy(store.table)
            tensors |= {f"{home}parts/{name}": x.cpu() for name, x in pages.parts.items()}
            tensors |= {f"{home}rows/{name}": torch.from_numpy(x) for name, x in pages.rows.items()}
    tensors = {
        name: x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()
    }
    builtin = type(plan.policy) in policy_types().values() and not user_classes(plan.policy)
    policy = policy_spec(replace(plan.policy, tables=None)) if builtin else None
    facts = {"policy": policy, "plan": _describe(plan), "tables": owners, "fewest_slots": batch.fewest_slots}
    text = json.dumps({**about, **facts, "rounds_exact": plan.rounds_exact})
    require(not path.is_dir(), f"{path} is a folder. Name a file to save the cache in.")
    require(not _is_input(path), f"{path} is not a saved cache, and saving would replace it. Name another file.")
    metadata = {"format_version": str(FORMAT_VERSION), _KEY: text, "sha256": checksum(text, tensors)}
    try:
        with atomic(path, private=True) as draft:
            save_file(tensors, draft, metadata)
    except (JobError, OSError, SafetensorError) as error:
        raise JobError(
            f"Could not save the cache to {path}: {error.__cause__ or error}. The cache and any earlier file there "
            "are unchanged. Free some space, or name another file."
        ) from error


def _is_input(path: Path) -> bool:
    """Whether a file of the kinds that models, policies and tables come in lies at `path`."""
    if not path.is_file():
        return False
    with suppress(InputError), open_safetensors(path) as file:
        return _KEY not in (file.metadata() or {})
    return path.suffix in (".json", ".yaml", ".yml", ".gguf")


def _describe(plan: Plan) -> dict[str, Any]:
    """All that decides what the pages mean."""
    groups = [
        [group.layer.index, group.kind, list(group.heads), [[s.recent, codec_spec(s.codec)] for s in group.stages]]
        for group in plan.all_groups()
    ]
    return {"schedule": plain(plan.schedule), "seed": plan.policy.seed, "groups": groups, "evict": plain(plan.evict)}


def _names_code(spec: Any, top: bool = True) -> bool:
    """Whether a codec anywhere in a policy's spec is given as `module:Class`. Only the policy's own words are free."""
    if isinstance(spec, dict):
        return any(_names_code(item, False) for key, item in spec.items() if not (top and key in ("name", "about")))
    return any(_names_code(item, False) for item in spec) if isinstance(spec, list) else ":" in str(spec)
