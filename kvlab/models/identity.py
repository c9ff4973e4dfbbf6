"""Telling one loaded model from another, without its files."""

import hashlib
from dataclasses import replace
from typing import Any

import torch

from kvlab.layout import Layout

_SAMPLE = 1024  # values of each weight


def fingerprint(model: Any) -> str:
    """A hash of the dtype, the shape and an even sample of each weight. An offloaded one gives no sample."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(f"{weight.dtype} {list(weight.shape)}".encode())
        if not weight.is_meta:
            sample = weight.detach().reshape(-1)[:: weight.numel() // _SAMPLE | 1]
            digest.update(sample.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def identity(model: Any, layout: Layout) -> dict[str, Any]:
    """What a saved cache must have in common with the model that it is loaded for."""
    config = model.config.get_text_config(decoder=True)
    layers = [list(vars(replace(layer, rope=None)).values()) for layer in layout.layers]
    return {"weights": fingerprint(model), "layers": layers, "rope": getattr(config, "rope_parameters", None)}


def layer_devices(model: Any, layout: Layout) -> dict[int, torch.device]:
    """Where each layer computes. An offloaded one does so on the model's main device."""
    found = dict.fromkeys(range(layout.depth), torch.device("cpu") if model.device.type == "meta" else model.device)
    for module in model.modules():
        weight = next(module.parameters(), None) if getattr(module, "layer_idx", None) in found else None
        if weight is not None and not weight.is_meta:
            found[module.layer_idx] = weight.device
    return found
