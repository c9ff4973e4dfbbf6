"""Models inside PEFT's and torch.compile's wrappers, and the adapters that are in effect. PEFT is never imported."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from kvlab.errors import InputError, require
from kvlab.models.private import adapters_by_sequence

_WRAPPED = ("base_layer", "original_module")  # where PEFT keeps the module that it has replaced


def unwrap(model: Any) -> Any:
    """The transformers model that computes for `model`. An adapter's layers are part of it."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
        require(
            not any(config.is_prompt_learning for config in getattr(module, "peft_config", {}).values()),
            "This PEFT model puts learned tokens before each prompt, and kvlab cannot follow those in a cache. "
            "Use an adapter that changes weights, such as LoRA.",
        )
    raise InputError(f"Pass a transformers causal language model, not a {type(model).__name__}.")


def adapter_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _holds_adapters(module)]


def adapter_settings(layer: Any) -> dict[str, Any]:
    """The scale and other numbers of each adapter in effect, keyed by its place among them rather than its name."""
    settings = {
        f"{name}.{place}": by_adapter[adapter]
        for place, adapter in enumerate(adapters_in_effect(layer))
        for name in layer.other_param_names
        if isinstance(by_adapter := getattr(layer, name, None), dict)
        and isinstance(by_adapter.get(adapter), int | float)
    }
    if chosen := adapters_by_sequence(layer):
        settings["adapter_names"] = " ".join(chosen)
    # PEFT takes a merged adapter out of the weights only in the next pass after it is disabled.
    return settings | ({"merged_but_disabled": True} if layer.merged_adapters and layer.disable_adapters else {})


def adapters_in_effect(layer: Any) -> list[str]:
    """A merged adapter is not among them, since it shows in the layer's own weights."""
    return [] if layer.disable_adapters or layer.merged_adapters else list(layer.active_adapters)


def parts_in_effect(part: Any, name: str = "") -> Iterator[tuple[str, nn.Module | Tensor]]:
    """Each module under the name that it has without PEFT, and the modules and tensors of the adapters in effect."""
    yield name, part
    if isinstance(part, Tensor):
        return
    adapted = _holds_adapters(part)
    for key, child in part.named_children():
        path = f"{name}.{key}" if name else key
        if adapted and key in _WRAPPED:
            yield from parts_in_effect(child, name)
        elif adapted and hasattr(child, "keys"):  # a container with an entry for each adapter
            for place, adapter in enumerate(adapters_in_effect(part)):
                if adapter in child:
                    yield from parts_in_effect(child[adapter], f"{path}.{place}")
        else:
            yield from parts_in_effect(child, path)


def _holds_adapters(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")
