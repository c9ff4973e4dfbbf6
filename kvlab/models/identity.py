"""One identity for a model: all that decides its cache. Every stored file asks `require_same_model`.

An identity has these keys:

    weights  checksums of each weight and active adapter, rounded to bfloat16 and to float16. Either must match
    config   each field that is neither at its default nor known to be harmless
    modules  the epsilons, scales, windows, activations and RoPE frequencies in use, and a hash of any remote code
    dtype    only in a saved cache, whose weights must match in every bit
"""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kvlab.cache.tables import REFIT, load_tables
from kvlab.errors import require
from kvlab.files.disk import hash_json
from kvlab.formats.checkpoints.names import ENCODER
from kvlab.layout import Layout
from kvlab.models.adapters import unwrap
from kvlab.models.backend import Backend, input_device
from kvlab.models.digests import SUM_MODULUS, Digest, stored_digests, weight_digests, weight_stamps
from kvlab.models.loading.architecture import skeleton
from kvlab.models.loading.source import ModelSource
from kvlab.models.loading.tiny import tiny_model
from kvlab.models.settings import config_fields, module_settings, with_defaults
from kvlab.policies.plan import Plan

log = logging.getLogger(__name__)
Identity = dict[str, Any]  # JSON

_OUTPUT_LAYER = re.compile(r"(lm_head|embed_out)\.")
_NAMED = 3  # differences in a refusal
_FLOAT32, _BFLOAT16 = 1e-6, 2**-7  # relative tolerances


def identify(model: Any, exact: bool = False) -> Identity:
    """The identity of a loaded model as it is now, or of the model that a `ModelSource` would load.

    Weights count as the same if they agree once both are rounded to bfloat16, or both to float16. An `exact` identity,
    which only a loaded model has, holds for its own dtype alone and for every bit of its weights.
    """
    if not isinstance(model, ModelSource):
        model = unwrap(model)
        weights = weight_digests(model, exact)
    elif model.family:
        return identify(tiny_model(model.family.lower(), model.seed))
    elif model.name and (model.files(weights=False) / "adapter_config.json").exists():
        return identify(model.load(Backend("cpu", "auto")))  # transformers applies the adapter if PEFT is installed
    else:
        seeded = {"seeded": [[int(model.content_hash()[:8], 16)] * 2] * 2} if model.shape else None
        weights, model = seeded or stored_digests(model), skeleton(model.config(), model.trust_remote_code)
    identity: Identity = {"config": config_fields(model.config), "modules": module_settings(model), "weights": weights}
    return identity | ({"dtype": str(model.dtype)} if exact else {})


def require_same_model(identity: Mapping[str, Any], model: Any, what: str, remedy: str = "") -> None:
    """Refuse `model`, loaded or as a `ModelSource`, unless it gives the caches of the model with this `identity`.

    `what` names the stored file in the refusal.
    """
    current = identify(model, exact="dtype" in identity)
    require(
        current.get("dtype") == identity.get("dtype"),
        f"{what} belongs to another model: the dtype is {current.get('dtype')} here, and was {identity.get('dtype')}.",
    )
    found = [
        *_config_differences(identity["config"], current["config"]),
        *_weight_differences(identity["weights"], current["weights"]),
    ] or list(_module_differences(identity["modules"], current["modules"]))
    more = f"; and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
    require(not found, f"{what} belongs to another model: {'; '.join(found[:_NAMED])}{more}. {remedy}".strip())


def load_model_tables(plan: Plan, model: Any, scored_hash: str | None = None) -> Plan:
    """`plan` with its policy's saved tables, which must belong to `model`, loaded or as a `ModelSource`."""
    path = plan.policy.tables
    assert path is not None

    def check(identity: Mapping[str, Any] | None, files_hash: str) -> bool:
        if identity is None:  # format 1 has only a hash of the model's files
            source = model if isinstance(model, ModelSource) else ModelSource.of(model)
            if source is None:
                log.warning("This model came from no file, so the format 1 tables %s are checked by shape alone.", path)
                return False
            require(source.content_hash() == files_hash, f"The tables in {path} were fitted on another model. {REFIT}")
            if source is model:
                return True
            identity = identify(source)
        require_same_model(identity, model, f"The file of tables {path}", REFIT)
        return True

    return load_tables(plan, path, check, scored_hash)


def settings_hash(model: Any) -> str:
    """A hash of a loaded model's config and of its modules' settings, which takes no reading of weights."""
    return hash_json([config_fields(model.config), module_settings(model)])


def state_hash(model: Any) -> str:
    """A hash that changes whenever a loaded model's exact identity does. It costs about one decoding step."""
    return hash_json([settings_hash(model), weight_stamps(model)])


def _config_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    """A language model is the same with or without the model around it that reads images."""
    for part in sorted(saved.keys() & current.keys(), reverse=True):
        if saved[part] != current[part]:
            before, now = with_defaults(saved[part]), with_defaults(current[part])
            for name in sorted(before.keys() | now.keys()):
                if not _close(before.get(name), now.get(name), _FLOAT32):
                    yield f"{name} is {_shown(now.get(name))} here, and was {_shown(before.get(name))}"


def _module_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    """Releases of transformers differ in which attributes a module has, so only those on both sides count."""
    for name, value in current.items():
        if isinstance(value, list):  # `model.to(dtype)` rounds buffers too
            if not _close(saved.get(name, value), value, _BFLOAT16, 1e-7):
                yield f"{name} differs"
        elif name.endswith("merged_but_disabled") and name not in saved:
            yield f"the adapter in {name.rpartition('.')[0]} is disabled but still merged"
        elif not _close(saved.get(name, value), value, _FLOAT32):
            yield f"{name} is {value} here, and was {saved[name]}"


def _weight_differences(saved: Mapping[str, Digest], current: Mapping[str, Digest]) -> Iterator[str]:
    for key, digest in current.items():
        if key in saved and not any(a == b for a, b in zip(saved[key], digest, strict=True)):
            yield f"{key.partition(' ')[0]} has other values"
    # transformers renames, fuses and transposes some weights as it loads them, so those are compared as one unordered
    # set of values. A tied output layer or an image encoder may be missing on either side.
    lacking, added = (
        {key: x for key, x in side.items() if key not in other and not (_OUTPUT_LAYER.match(key) or ENCODER.match(key))}
        for side, other in ((saved, current), (current, saved))
    )
    roundings = range(len(next(iter(current.values()))))
    if not any(_total(lacking, rounding) == _total(added, rounding) for rounding in roundings):
        if lacking and added:
            yield f"its weights such as {next(iter(added))} differ from those such as {next(iter(lacking))}"
        else:
            yield f"this model {'has the further weight' if added else 'lacks'} {next(iter(added or lacking))}"


def _total(digests: Mapping[str, Digest], rounding: int) -> int:
    return sum(digest[rounding][1] for digest in digests.values()) % SUM_MODULUS


def _close(a: Any, b: Any, relative: float, absolute: float = 0) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return all(_close(a.get(key), b.get(key), relative, absolute) for key in a.keys() | b.keys())
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_close(x, y, relative, absolute) for x, y in zip(a, b, strict=True))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=relative, abs_tol=absolute)
    return bool(a == b)


def _shown(value: Any) -> str:
    return text if len(text := repr(value)) <= 160 else f"{text[:160]}..."


def layer_devices(model: Any, layout: Layout) -> dict[int, torch.device]:
    """Where each layer computes. An offloaded one does so on the model's main device."""
    found = dict.fromkeys(range(layout.depth), input_device(model))
    for module in model.modules():
        weight = next(module.parameters(), None) if getattr(module, "layer_idx", None) in found else None
        if weight is not None and not weight.is_meta:
            found[module.layer_idx] = weight.device
    return found
