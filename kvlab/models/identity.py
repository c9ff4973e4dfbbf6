"""Telling one loaded model from another, and from its own files."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kvlab.errors import require
from kvlab.layout import Layout
from kvlab.models.loading.dequantized import stored_weights
from kvlab.models.loading.source import ModelSource
from kvlab.models.loading.tiny import tiny_model

_PREFIXES = re.compile(r"^((_orig_mod|model|transformer|language_model)\.)+")
_SAMPLE, _FEW = 1024, 16  # values of each weight


def plain_name(name: str) -> str:
    """A weight's name without the prefixes that transformers adds and moves as it loads, or torch.compile adds."""
    return _PREFIXES.sub("", name)


def weight_samples(weights: Mapping[str, Any]) -> dict[str, tuple[float, ...]]:
    """The first values of each matrix, loaded or stored. An offloaded one gives none."""
    samples = {}
    for name, weight in weights.items():
        if len(weight.shape) == 2 and not isinstance(weight, torch.Tensor):
            samples[plain_name(name)] = weight.checkpoint.read(weight.stored_name, (0, slice(_FEW)))
        elif len(weight.shape) == 2 and weight.is_floating_point() and not weight.is_meta:
            samples[plain_name(name)] = weight[0, :_FEW]
    return {name: tuple(values.float().tolist()) for name, values in samples.items()}


def require_samples(weights: Mapping[str, Any], samples: Mapping[str, Sequence[float]], needed: str, what: str) -> None:
    """Refuse `weights` that lack the one `needed`, or differ from `samples` by more than rounding to 16 bits."""
    own = weight_samples(weights)
    require(needed in map(plain_name, weights), f"{what} was fitted on another model: this one has no {needed}.")
    for name in own.keys() & samples.keys():
        alike = len(own[name]) == len(samples[name]) and np.allclose(own[name], samples[name], rtol=2**-7, atol=1e-7)
        require(alike, f"{what} was fitted on another model: this one's {name} differs. Fit one with runner=prefix.")


def fingerprint(model: Any) -> str:
    """A hash of the dtype, the shape and an even sample of each weight. An offloaded one gives no sample."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(f"{weight.dtype} {list(weight.shape)}".encode())
        if not weight.is_meta:
            sample = weight.detach().reshape(-1)[:: weight.numel() // _SAMPLE | 1]
            digest.update(sample.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def weights_hash(model: Any) -> str:
    """Changes with any value of any weight, as far as its row's sum does. It holds on one device only."""
    sums = [weight.detach().sum(-1).float().cpu() for weight in model.parameters() if not weight.is_meta]
    return fingerprint(model) + hashlib.sha256(b"".join(each.numpy().tobytes() for each in sums)).hexdigest()


def require_as_saved(model: Any, source: ModelSource) -> None:
    """Refuse a model whose weights differ from its files' by more than rounding to 16 bits."""
    if source.family:
        saved: Mapping[str, Any] = tiny_model(source.family, source.seed).state_dict()
    else:
        saved = stored_weights(source.files(), source.trust_remote_code)
    by_name = {plain_name(name): weight for name, weight in saved.items()}
    for name, weight in model.named_parameters():
        other = by_name.get(plain_name(name))
        if other is not None and other.shape == weight.shape and weight.is_floating_point() and not weight.is_meta:
            values = other if isinstance(other, torch.Tensor) else other.read(torch.float32)
            require(
                torch.allclose(weight.detach().float().cpu(), values, rtol=2**-7, atol=1e-7),
                f"The policy's tables are for the weights of {source.label}, and this model's {name} has changed since "
                "it was loaded. Save the model and search again, or use a policy that fits its tables.",
            )


def identity(model: Any, layout: Layout) -> dict[str, Any]:
    """What a saved cache must have in common with the model that it is loaded for."""
    config = model.config.get_text_config(decoder=True)
    layers = [
        [x.index, x.kv_heads, x.k_channels, x.v_channels, x.window, x.latent, x.reads, "chunked" if x.chunked else None]
        for x in layout.layers
    ]
    return {"weights": fingerprint(model), "layers": layers, "rope": getattr(config, "rope_parameters", None)}


def layer_devices(model: Any, layout: Layout) -> dict[int, torch.device]:
    """Where each layer computes. An offloaded one does so on the model's main device."""
    found = dict.fromkeys(range(layout.depth), torch.device("cpu") if model.device.type == "meta" else model.device)
    for module in model.modules():
        weight = next(module.parameters(), None) if getattr(module, "layer_idx", None) in found else None
        if weight is not None and not weight.is_meta:
            found[module.layer_idx] = weight.device
    return found
