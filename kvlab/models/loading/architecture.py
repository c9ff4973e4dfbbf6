"""Which of transformers' classes a config stands for."""

from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
)

from kvlab.errors import InputError

_AUTO_CLASSES = {
    AutoModelForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForImageTextToText: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForMultimodalLM: MODEL_FOR_MULTIMODAL_LM_MAPPING,
}


def auto_class(config: Any) -> Any:
    """The first that knows the model. The causal one comes first, as it may leave out an image or audio encoder."""
    for auto, mapping in _AUTO_CLASSES.items():
        if type(config) in mapping or auto.__name__ in (getattr(config, "auto_map", None) or ()):
            return auto
    raise InputError(f"transformers has no causal language model of type '{config.model_type}'. Check model.name.")


def skeleton(config: Any, trust_remote_code: bool = False) -> Any:
    """The model without weights. Where it is only the language model of a composite config, so is its `config`."""
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=trust_remote_code)
