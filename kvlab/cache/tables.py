"""Calibrated tables: fitting them, and the files that hold them.

A file is safetensors, with the tensors `LAYER.KIND.FIRST_HEAD.AGE/NAME`. Its metadata has `format_version`, the model's
`identity`, the fitted codecs, and under `shared` the ages that use another age's tables. It also has hashes of the
model's files, of the calibration text and of that text's `passages`, and a `sha256`. A file without the `sha256` has
only its names, shapes and types checked.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from kvlab.cache.inputs import PassInputs
from kvlab.cache.storing import to_pages
from kvlab.codecs.base import Sample, Site
from kvlab.codecs.probes import fitted, random_pages
from kvlab.codecs.specs import codec_spec, codec_text, user_classes, user_hashes
from kvlab.codecs.trained import in_training
from kvlab.errors import InputError, explained, require
from kvlab.files.disk import atomic, hash_json
from kvlab.files.progress import progress
from kvlab.files.tensors import Envelope, checksum
from kvlab.numerics.casts import working_dtype
from kvlab.policies.plan import HeadGroup, Plan, Stage
from kvlab.policies.registry import policy_spec
from kvlab.policies.schedule import Schedule
from kvlab.remarks import Remark

_FILE = Envelope(
    name="a file of tables",
    versions=("1", "2"),
    digest=lambda header, tensors: checksum(json.dumps(header, sort_keys=True), tensors),
    required=("model", "text", "codecs"),
    unchecked_without="identity",
)
TRAINED = "trained"  # the code of the remark on training, which is saved with the tables
REFIT = "Remove `tables` from the policy to fit new ones."
# A check gets the identity that the tables hold, if any, and the hash of their model's files. It raises for another
# model, and returns False where neither can tell.
ModelCheck = Callable[[Mapping[str, Any] | None, str], bool]
_CPU, _LONGEST_PROBE = torch.device("cpu"), 4096


@dataclass(frozen=True)
class LayerSample:
    """What a layer cached for one calibration window, `[1, heads, tokens, channels]`, and the gradients of that.

    A search's checking windows have a row of gradients for each age, in place of the one.
    """

    k: Tensor
    v: Tensor
    k_gradient: Tensor | None = None
    v_gradient: Tensor | None = None
    q: Tensor | None = None  # [1, query_heads, tokens, channels], if a codec needs the queries
    ids: Tensor | None = None  # [tokens]: those that the model ran, with any spans that were copied into the window

    def tensors(self) -> list[Tensor]:
        """The keys, the values and any gradients."""
        return [x for x in (self.k, self.v, self.k_gradient, self.v_gradient) if x is not None]


def calibrated_stages(plan: Plan) -> list[tuple[HeadGroup, Stage]]:
    return [(group, stage) for group, stage in plan.stages() if stage.codec.traits.calibrated]


def _sampled_grid(plan: Plan, group: HeadGroup) -> Schedule:
    """The group's own units, after the policy's sinks."""
    return replace(plan.of(group).schedule, sink=plan.schedule.sink)


def group_sample(plan: Plan, group: HeadGroup, windows: Sequence[LayerSample]) -> tuple[Sample, Tensor]:
    """The full units of `windows` as pages, and their positions."""
    schedule, paged, positions = _sampled_grid(plan, group), defaultdict(list), []
    for window in windows:
        if not (count := schedule.units(window.k.shape[2])):
            continue
        fields = {"values": group.gather(window.k, window.v)}
        if window.k_gradient is not None and window.v_gradient is not None:
            fields["gradients"] = group.gather(window.k_gradient, window.v_gradient)
        if window.q is not None:
            by_head = window.q.unflatten(1, (window.k.shape[1], -1))
            fields |= {"queries": by_head[:, group.heads].flatten(1, 2), "keys": window.k[:, group.heads]}
        for name, x in fields.items():
            paged[name].append(to_pages(x[:, :, schedule.sink : schedule.start(count)], schedule.unit))
        positions.append(torch.arange(schedule.sink, schedule.start(count), device=window.k.device).view(count, -1))
    require(paged, "No calibration window fills a page. Raise calibration.window or lower policy.page_size.")
    dtype = working_dtype(paged["values"][0].dtype)
    return Sample(**{name: torch.cat(pages).to(dtype) for name, pages in paged.items()}), torch.cat(positions)


def fit_tables(plan: Plan, samples: Sequence[Mapping[int, LayerSample]]) -> Plan:
    """`plan` with its tables fitted. `samples` has each calibration window's layers.

    Layers are fitted in order, so that a codec which reads the layer before gets it as its fitted codecs decode it.
    """
    tables, inputs = {}, PassInputs()
    for group in progress(list(plan.held_groups()), "fitting", "group"):
        is_read = group.place in plan.read_places
        if not (is_read or any(stage.codec.traits.calibrated for stage in group.stages)):
            inputs.keep(plan, group, ())
            continue
        windows = [layers[group.layer.index] for layers in samples]
        sample, positions = group_sample(plan, group, windows)
        decoded, grid = [sample.values], _sampled_grid(plan, group)
        paged = [x.ids[grid.sink : grid.start(grid.units(len(x.ids)))] for x in windows if x.ids is not None]
        for stage in group.stages:
            site = plan.site(group, stage, positions, sample.values.dtype)
            site = inputs.site(plan, group, stage, site, torch.cat(paged) if paged else None)
            if stage.codec.traits.calibrated:
                tables[group.key(stage)] = kept_tables(stage.codec.fit(replace(sample, previous=site.previous), site))
                site = replace(site, tables={name: x.to(site.device) for name, x in tables[group.key(stage)].items()})
            if is_read:
                decoded.append(stage.codec.round_trip(decoded[-1], site).values.detach().to(site.dtype))
        inputs.keep(plan, group, decoded)
    return replace(plan, tables=tables)


def kept_tables(tables: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy `tables` to the CPU, so that no view keeps a calibration sample alive."""
    return {name: table.detach().cpu().contiguous().clone() for name, table in tables.items()}


def flat_tables(plan: Plan) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tables as a file holds them, `OWNER/NAME`, and each stage's owner: the first stage that has its tables."""
    first: dict[int, str] = {}
    owners = {key: first.setdefault(id(tables), key) for key, tables in plan.tables.items()}
    return {f"{key}/{name}": x.cpu() for key in first.values() for name, x in plan.tables[key].items()}, owners


def save_tables(
    plan: Plan,
    path: Path,
    model_hash: str,
    text_hash: str,
    identity: Mapping[str, Any] | None = None,
    passages: Sequence[tuple[int, int]] = (),
) -> None:
    """Write the tables with their codecs, hashes of the model's files and of the text, and the model's identity.

    `passages` come from `data.overlap.passage_hashes`. They let a later job recognise a part of that text.
    """
    tensors, owners = flat_tables(plan)
    metadata = {
        "model": model_hash,
        "identity": json.dumps(identity),
        "text": text_hash,
        "passages": json.dumps(passages),
        "codecs": yaml.safe_dump(_fitted_for(plan)),
        "shared": yaml.safe_dump({key: owner for key, owner in owners.items() if key != owner}),
    }
    metadata |= {remark.code: remark.text for remark in plan.remarks if remark.code == TRAINED}
    _FILE.write(path, tensors, metadata)


def load_tables(plan: Plan, path: Path, model: ModelCheck | str | None, scored_hash: str | None = None) -> Plan:
    """`plan` with the tables in `path`, which must have been fitted for its codecs and for this model.

    `model` checks the tables' identity. Without a model, as for a trace, it is the hash of the model's files.
    `scored_hash` is the hash of the text to be scored, on which the tables must not have been fitted.
    """
    with explained("Cannot read the policy's tables: ", f" {REFIT}"):
        tensors, metadata = _FILE.read(path)
    has_checksum = _FILE.checksum_key in metadata
    if callable(model):
        checked = model(json.loads(metadata.get("identity", "null")), metadata["model"])
    else:
        require(model in (None, metadata["model"]), f"The tables in {path} were fitted on another model. {REFIT}")
        checked = model is not None
    require(
        scored_hash != metadata["text"],
        f"The tables in {path} were fitted on the text to be scored, which would flatter the policy. Score other text.",
    )
    tables: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, table in tensors.items():
        tables[name.partition("/")[0]][name.partition("/")[2]] = table
    with explained(f"The tables in {path} ", f" {REFIT}"):
        saved, owners = _mapping(metadata["codecs"]), _mapping(metadata.get("shared", "{}"))
        for key, wanted in _fitted_for(plan).items():
            require(agrees(saved.get(key), wanted), "were fitted for other codecs or heads.")
        plan = replace(plan, tables={key: tables[str(owners.get(key, key))] for key in _fitted_for(plan)})
        if not has_checksum:
            _check_shapes(plan)
        if not (has_checksum and checked):
            _try_tables(plan)
    return replace(plan, remarks=(*plan.remarks, Remark(TRAINED, metadata[TRAINED]))) if TRAINED in metadata else plan


def _mapping(text: str) -> dict[Any, Any]:
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        if isinstance(value := yaml.safe_load(text), dict):
            return value
    raise InputError("have damaged metadata.")


def _check_shapes(plan: Plan) -> None:
    """A built-in codec's tables must have the shapes that it fits to noise. A user's codec may vary its shapes."""
    expected: dict[Any, Mapping[str, Tensor]] = {}
    for group, stage in calibrated_stages(plan):
        if user_classes(stage.codec):
            continue
        site, like = probe_site(plan, group, stage), (stage.codec, group.kind, len(group.heads), group.channels)
        if like not in expected:
            expected[like] = fitted(stage.codec, replace(site, tables={})).tables
        for name, wanted in expected[like].items():
            place = f"'{group.key(stage)}/{name}'"
            require(name in site.tables, f"lack {place}.")
            held, right = (f"{x.dtype} {list(x.shape)}" for x in (site.tables[name], wanted))
            require(held == right, f"hold {place} as {held}, not {right}.")
            require(site.tables[name].isfinite().all(), f"hold NaN or inf in {place}.")


def _try_tables(plan: Plan) -> None:
    for group, stage in calibrated_stages(plan):
        site = probe_site(plan, group, stage)
        try:
            stage.codec.round_trip(random_pages(site), site)
        except (LookupError, RuntimeError, ValueError) as error:
            raise InputError(
                f"lack a tensor that {codec_text(stage.codec)} needs for kind {group.kind} of layer "
                f"{group.layer.index}, or hold one of another shape ({type(error).__name__}: {error})."
            ) from error


def probe_site(plan: Plan, group: HeadGroup, stage: Stage, device: torch.device = _CPU) -> Site:
    """The site of a first unit, on which to try a codec. A very long one is cut short."""
    tokens = min(plan.of(group).schedule.unit, _LONGEST_PROBE)
    positions = torch.arange(tokens, device=device)[None] + plan.schedule.sink
    return plan.trial_site(group, stage, positions)


def save_policy(
    plan: Plan,
    path: Path,
    model_hash: str,
    text_hash: str,
    identity: Mapping[str, Any] | None = None,
    passages: Sequence[tuple[int, int]] = (),
) -> list[Path]:
    """Write an ordinary policy file, with its tables beside it if it has any. Returns the files."""
    beside = path.with_suffix(".safetensors")
    if plan.tables:
        save_tables(plan, beside, model_hash, text_hash, identity, passages)
    spec = policy_spec(replace(plan.policy, tables=Path(beside.name) if plan.tables else None))
    with atomic(path) as draft:
        draft.write_text(yaml.safe_dump(spec, sort_keys=False, default_flow_style=None, width=120), encoding="utf-8")
    return [path, beside] if plan.tables else [path]


def fit_key(plan: Plan) -> str:
    """A hash of all that the tables depend on, beside the model and the text."""
    ages = plan.policy.ages("K"), plan.policy.ages("V")
    trains = any(in_training(stage.codec) for _, stage in plan.stages())  # a table then makes up for the other codecs
    coupled = plan.stages() if trains or plan.sources else ()  # or it predicts from what they decode
    others = [(group.key(stage), group.heads, codec_spec(stage.codec)) for group, stage in coupled]
    return hash_json([_fitted_for(plan), others, plan.schedule, ages, plan.layout, user_hashes(plan.policy)])


def _fitted_for(plan: Plan) -> dict[str, dict[str, object]]:
    return {
        group.key(stage): {"heads": list(group.heads), "seed": plan.policy.seed, "codec": codec_spec(stage.codec)}
        for group, stage in calibrated_stages(plan)
    }


def agrees(saved: object, wanted: object) -> bool:
    """Equality, except that a codec may have gained options since it was saved, and a user's file may have moved."""
    if isinstance(saved, dict) and isinstance(wanted, dict):
        return all(key in wanted and agrees(value, wanted[key]) for key, value in saved.items())
    if isinstance(saved, list) and isinstance(wanted, list):
        return len(saved) == len(wanted) and all(map(agrees, saved, wanted))
    if isinstance(saved, str) and isinstance(wanted, str):
        return saved.rpartition(":")[2] == wanted.rpartition(":")[2]
    return saved == wanted
