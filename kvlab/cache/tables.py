"""Calibrated tables: fitting them, and the files that hold them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import yaml
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvlab.cache.storing import to_pages
from kvlab.codecs.base import Sample
from kvlab.codecs.specs import codec_spec
from kvlab.errors import InputError, require
from kvlab.files.disk import atomic, hash_json
from kvlab.numerics.casts import working_dtype
from kvlab.policies.plan import HeadGroup, Plan, Stage
from kvlab.policies.registry import policy_spec

FORMAT_VERSION = "1"


@dataclass(frozen=True)
class LayerSample:
    """What a layer cached for one calibration window, `[1, heads, tokens, channels]`, and the gradients of that."""

    k: Tensor
    v: Tensor
    k_gradient: Tensor | None = None
    v_gradient: Tensor | None = None


def calibrated_stages(plan: Plan) -> list[tuple[HeadGroup, Stage]]:
    return [(group, stage) for group, stage in plan.stages() if stage.codec.traits.calibrated]


def group_sample(plan: Plan, group: HeadGroup, windows: Sequence[LayerSample]) -> tuple[Sample, Tensor]:
    """The full units of `windows` as pages, and their positions."""
    schedule = plan.schedule
    values, gradients, positions = [], [], []
    for window in windows:
        count = schedule.units(window.k.shape[2])
        if count:
            span = slice(schedule.sink, schedule.start(count))
            values.append(to_pages(group.gather(window.k, window.v)[:, :, span], schedule.unit))
            positions.append(plan.unit_positions(0, count, window.k.device))
            if window.k_gradient is not None and window.v_gradient is not None:
                gradients.append(
                    to_pages(group.gather(window.k_gradient, window.v_gradient)[:, :, span], schedule.unit)
                )
    require(values, "No calibration window fills a page. Raise calibration.window or lower policy.page_size.")
    dtype = working_dtype(values[0].dtype)
    return Sample(torch.cat(values).to(dtype), torch.cat(gradients).to(dtype) if gradients else None), torch.cat(
        positions
    )


def fit_tables(plan: Plan, samples: Sequence[Mapping[int, LayerSample]]) -> Plan:
    """`plan` with its tables fitted. `samples` has each calibration window's layers."""
    tables = {}
    for group, stage in calibrated_stages(plan):
        sample, positions = group_sample(plan, group, [layers[group.layer.index] for layers in samples])
        fitted = stage.codec.fit(sample, plan.site(group, stage, positions, sample.values.dtype))
        tables[group.key(stage)] = {name: table.detach().cpu().contiguous().clone() for name, table in fitted.items()}
    return replace(plan, tables=tables)


def save_tables(plan: Plan, path: Path, model_hash: str, text_hash: str) -> None:
    """Write the tables with the hashes of the model and the calibration text, and the codecs that they are for."""
    first: dict[int, str] = {}
    owners = {key: first.setdefault(id(tables), key) for key, tables in plan.tables.items()}
    tensors = {f"{key}/{name}": table.cpu() for key in first.values() for name, table in plan.tables[key].items()}
    metadata = {
        "format_version": FORMAT_VERSION,
        "model": model_hash,
        "text": text_hash,
        "codecs": yaml.safe_dump(_fitted_for(plan)),
        "shared": yaml.safe_dump({key: owner for key, owner in owners.items() if key != owner}),
    }
    with atomic(path) as draft:
        save_file(tensors, draft, metadata)


def load_tables(plan: Plan, path: Path, model_hash: str | None, scored_hash: str | None = None) -> Plan:
    """`plan` with the tables in `path`, which must be those of its codecs and, if it is known, of this model.

    `scored_hash` is that of the text to be scored, on which they must not have been fitted.
    """
    refit = "Remove `tables` from the policy to fit new ones."
    tables: dict[str, dict[str, Tensor]] = defaultdict(dict)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            for name in file.keys():  # noqa: SIM118
                key, _, table = name.partition("/")
                tables[key][table] = file.get_tensor(name)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the policy's tables {path}: {error}. {refit}") from None
    version = metadata.get("format_version")
    require(
        version == FORMAT_VERSION and {"model", "text", "codecs"} <= metadata.keys(),
        f"{path} is not a file of tables that this kvlab reads (version {version}). {refit}",
    )
    require(model_hash in (None, metadata["model"]), f"The tables in {path} were fitted on another model. {refit}")
    require(
        scored_hash != metadata["text"],
        f"The tables in {path} were fitted on the text to be scored, which would flatter the policy. Score other text.",
    )
    saved = yaml.safe_load(metadata["codecs"])
    for key, wanted in _fitted_for(plan).items():
        require(agrees(saved.get(key), wanted), f"The tables in {path} were fitted for other codecs or heads. {refit}")
    owners = yaml.safe_load(metadata.get("shared", "{}"))
    return replace(plan, tables={key: tables[owners.get(key, key)] for key in _fitted_for(plan)})


def save_policy(plan: Plan, path: Path, model_hash: str, text_hash: str) -> list[Path]:
    """Write an ordinary policy file, with its tables beside it if it has any. Returns the files."""
    beside = path.with_suffix(".safetensors")
    if plan.tables:
        save_tables(plan, beside, model_hash, text_hash)
    spec = policy_spec(replace(plan.policy, tables=Path(beside.name) if plan.tables else None))
    with atomic(path) as draft:
        draft.write_text(yaml.safe_dump(spec, sort_keys=False, default_flow_style=None, width=120), encoding="utf-8")
    return [path, beside] if plan.tables else [path]


def fit_key(plan: Plan) -> str:
    """A hash of all that the tables depend on, beside the model and the text."""
    return hash_json([_fitted_for(plan), plan.schedule, plan.policy.ages("K"), plan.policy.ages("V")])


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
