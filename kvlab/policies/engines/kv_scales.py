"""The static FP8 scales that a checkpoint carries for its attention layers."""

import re
from dataclasses import dataclass

from kvlab.errors import require

# vLLM's spellings: `layers.3.self_attn.k_scale`, `...k_proj.k_scale`, `...k_cache.scale`, and the older `kv_scale`.
_NAME = re.compile(r"\.(?P<layer>\d+)\.(?:[a-z_]+\.)+(?P<role>q|k|v|kv)(?:_scale|_cache\.scale|\.scale)$")


@dataclass(frozen=True)
class LayerScales:
    """Each is one number, or one per head."""

    layer: int
    k: tuple[float, ...]
    v: tuple[float, ...]
    q: tuple[float, ...] = (1.0,)


def read_kv_scales(source: str) -> tuple[LayerScales, ...]:
    """The scales in a folder or file, by layer. Empty if it has none."""
    from kvlab.checkpoints import open_checkpoint

    checkpoint = open_checkpoint(source)
    found: dict[int, dict[str, tuple[float, ...]]] = {}
    for name in checkpoint.names:
        if match := _NAME.search(name):
            values, scales = tuple(checkpoint.read(name).flatten().tolist()), found.setdefault(int(match["layer"]), {})
            require(all(0 < value < float("inf") for value in values), f"{source}: {name} must be positive: {values}.")
            for role in match["role"]:
                require(role not in scales, f"{source} has two {role}_scale for the layer of {name}. Keep one.")
                scales[role] = values
    for layer, scales in found.items():
        require("k" in scales, f"{source} has no k_scale beside the other scales of layer {layer}. Export it again.")
    return tuple(
        LayerScales(layer, scales["k"], scales.get("v", scales["k"]), scales.get("q", (1.0,)))
        for layer, scales in sorted(found.items())
    )
