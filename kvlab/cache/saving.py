"""A batch's cache as one safetensors file.

The metadata has `format_version`, a `sha256`, and under `kvlab_cache` the policy, plan and model's identity as JSON.
In the tensors' names, `G` counts head groups: each lane's, and then those of its demoted tokens. `S` counts a group's
stores: 0 has the sinks, 1 the recent tokens, and each later one a stage.

    real                          `[batch, slots]`: which columns of the input held a token and not padding
    pages/G.S/table               the block table, `[batch, units]`, with -1 for no page
    pages/G.S/parts/NAME          the pages' parts
    pages/G.S/rows/NAME           for a ragged part, each page's count of rows
    tables/KEY/NAME               calibrated tables
    kept/LAYER.LANE/gone          how many tokens were evicted
    kept/LAYER.LANE/records/SEQ   a bit for each token of the context, or under a budget the int32 positions held
    kept/LAYER.LANE/received/SEQ  the attention that the held tokens have received
    token_ids                     `[batch, positions]`, if a codec reads them
    states/token_ids              `[batch, tokens]`: the ids of the latest tokens, where they are known
    states/position_shifts        `[batch, 1]`: what M-RoPE adds to positions after an image
    states/LAYER.KIND.N           a recurrent layer's `conv` or `recurrent` state
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from kvlab.cache.batch import BatchCache
from kvlab.cache.step import EXACT_STORES
from kvlab.cache.store import Pages
from kvlab.cache.tables import agrees, flat_tables
from kvlab.codecs.specs import build_codec, codec_spec, plain, user_classes
from kvlab.errors import InputError, JobError, require
from kvlab.files.tensors import Envelope, checksum, open_safetensors
from kvlab.numerics.casts import without_autocast
from kvlab.policies.plan import HeadGroup, Plan, Stage
from kvlab.policies.policy import Policy
from kvlab.policies.registry import build_policy, policy_spec, policy_types

_KEY = "kvlab_cache"
_UNNAMED = dict.fromkeys(("name", "about", "tables"))  # what may differ between two specs of one policy
_FILE = Envelope(
    name="a cache that PagedCache.save wrote",
    versions=("1", "2"),
    digest=lambda header, tensors: checksum(header[_KEY], tensors),
    required=(_KEY,),
)


@dataclass(frozen=True)
class SavedCache:
    """The contents of a saved cache whose checksum holds. `about` is the JSON in its header."""

    path: Path
    about: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "SavedCache":
        tensors, header = _FILE.read(path)
        return cls(path, json.loads(header[_KEY]), tensors)

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}

    def policy(self) -> Policy:
        """No code that a file names is run, so a policy that needs some must come from the caller."""
        spec = self.about["policy"]
        if spec is None or _names_code(spec):
            raise InputError(
                f"{self.path} was made with a codec, rule, selector or policy of your own. Pass it as policy=."
            )
        return build_policy(spec)

    def with_tables(self, plan: Plan) -> Plan:
        """`plan` with the saved codecs and tables. Its policy must be the one that wrote the pages."""
        saved, policy = {"evict": None, "select": None} | self.about["plan"], self.about["policy"]
        if saved["evict"]:  # a file from before demotion must not agree with a rule that demotes
            saved["evict"] = {"demote": None} | saved["evict"]
        # A preset follows its engine, so the same settings may give other codecs than when the pages were written.
        same_settings = policy and agrees(policy | _UNNAMED, policy_spec(plan.policy) | _UNNAMED)
        if same_settings or agrees(saved, _describe(plan)):
            plan = _with_codecs(plan, saved["groups"])
        require(agrees(saved, _describe(plan)), f"{self.path} was made under another policy.")
        tables = {owner: self.under(f"tables/{owner}/") for owner in self.about["tables"].values()}
        by_stage = {key: tables[owner] for key, owner in self.about["tables"].items()}
        return replace(plan, tables=by_stage, rounds_exact=self.about.get("rounds_exact", False))  # format 1 has none

    def fill(self, batch: BatchCache, devices: Mapping[int, torch.device]) -> None:
        """Put the saved pages into an empty `batch`. `devices` gives the device of each layer."""
        if self.tensors["real"].numel():
            batch.begin(self.tensors["real"].numpy())
        if batch.plan.reads_tokens:
            batch.token_ids.table = self.tensors["token_ids"].numpy().copy()
        batch.fewest_slots = self.about["fewest_slots"]
        for index, lanes in batch.kept.items():
            for lane, kept in enumerate(lanes):
                kept.restore(self.under(f"kept/{index}.{lane}/"), devices[index])
        for place, cached in enumerate(batch.groups()):
            layer = cached.group.layer.index
            for number, store in enumerate(cached.stores):
                home = f"pages/{place}.{number}/"
                parts = {name: x.to(devices[layer]) for name, x in self.under(f"{home}parts/").items()}
                rows = {name: x.numpy() for name, x in self.under(f"{home}rows/").items()}
                store.restore(self.tensors[f"{home}table"].numpy().copy(), parts, rows)
            exact = (x for store in cached.stores[:EXACT_STORES] for x in store.tensors())
            batch.note_exact(layer, *exact)
            if not cached.holds(batch.lengths):
                raise InputError(f"{self.path} lacks pages of layer {layer}. Save it again.")


@without_autocast()
def save_cache(batch: BatchCache, path: Path, about: Mapping[str, Any], states: Mapping[str, Tensor]) -> None:
    """Write `batch` with its policy and tables, further facts `about` it, and the `states` of recurrent layers.

    The file holds a conversation, so only its owner may read it.
    """
    plan = batch.plan
    tables, owners = flat_tables(plan)
    tensors = {"real": torch.from_numpy(batch.real), **{f"states/{name}": x for name, x in states.items()}}
    tensors |= {f"tables/{name}": x for name, x in tables.items()}
    if plan.reads_tokens:
        tensors["token_ids"] = torch.from_numpy(batch.token_ids.table)
    for index, lanes in batch.kept.items():
        for lane, kept in enumerate(lanes):
            tensors |= {f"kept/{index}.{lane}/{name}": x for name, x in kept.saved().items()}
    for place, cached in enumerate(batch.groups()):
        for number, store in enumerate(cached.stores):
            home, pages = f"pages/{place}.{number}/", Pages.join(store.chunks or [Pages({}, 0)])
            tensors[f"{home}table"] = torch.from_numpy(store.table)
            tensors |= {f"{home}parts/{name}": x.cpu() for name, x in pages.parts.items()}
            tensors |= {f"{home}rows/{name}": torch.from_numpy(x) for name, x in pages.rows.items()}
    tensors = {
        name: x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()
    }
    builtin = type(plan.policy) in policy_types().values() and not user_classes(plan.policy)
    policy = policy_spec(replace(plan.policy, tables=None)) if builtin else None
    described = {key: value for key, value in _describe(plan).items() if key != "select" or value}
    facts = {"policy": policy, "plan": described, "tables": owners, "fewest_slots": batch.fewest_slots}
    text = json.dumps({**about, **facts, "rounds_exact": plan.rounds_exact})
    require(not path.is_dir(), f"{path} is a folder. Name a file to save the cache in.")
    require(not _is_input(path), f"{path} is not a saved cache, and saving would replace it. Name another file.")
    try:
        _FILE.write(path, tensors, {_KEY: text})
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
    """Everything in `plan` that decides what the pages mean."""
    groups = [
        [group.layer.index, group.kind, list(group.heads), [[s.recent, codec_spec(s.codec)] for s in group.stages]]
        for group in plan.all_groups()
    ]
    parts = {"evict": plain(plan.evict), "select": plain(plan.select)}
    return {"schedule": plain(plan.schedule), "seed": plan.policy.seed, "groups": groups, **parts}


def _with_codecs(plan: Plan, groups: list[Any]) -> Plan:
    """`plan` with the codecs of the `groups` that `_describe` gave. A user's own codec is never built from a file."""
    specs = {(layer, kind, *heads, recent): spec for layer, kind, heads, stages in groups for recent, spec in stages}

    def restored(group: HeadGroup, stage: Stage) -> Stage:
        spec = specs.get((group.layer.index, group.kind, *group.heads, stage.recent))
        if spec in (None, codec_spec(stage.codec)) or _names_code(spec, False):
            return stage
        return replace(stage, codec=build_codec(spec))

    by_layer = {
        index: tuple(replace(group, stages=tuple(restored(group, stage) for stage in group.stages)) for group in layer)
        for index, layer in plan.groups.items()
    }
    return replace(plan, groups=by_layer)


def _names_code(spec: Any, top: bool = True) -> bool:
    """Whether a codec anywhere in a policy's spec is `module:Class`. The policy's name and about are free text."""
    if isinstance(spec, dict):
        return any(_names_code(item, False) for key, item in spec.items() if not (top and key in ("name", "about")))
    return any(_names_code(item, False) for item in spec) if isinstance(spec, list) else ":" in str(spec)
