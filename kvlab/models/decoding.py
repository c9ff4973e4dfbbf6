"""Greedy decoding through the live cache."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kvlab.data.template import Template
from kvlab.errors import InputError, JobError
from kvlab.models.model import Model
from kvlab.models.paged import LiveCache
from kvlab.models.positions import RopeSwitch, forget_longer_sequences
from kvlab.models.router import route


def stop_tokens(model: Model, tokenizer: Any) -> set[int]:
    ends = model.hf.generation_config.eos_token_id
    stops = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
    with suppress(InputError):  # there is no chat template. A GGUF file may not name the token that ends its turns
        stops.add(tokenizer.get_added_vocab().get(Template(tokenizer).closer.strip()))
    return stops - {None}


def last_logits(model: Model, cache: Any, ids: Tensor) -> Tensor:
    """Feed `ids`, `[batch, tokens]`, and give the logits that follow them, `[batch, vocabulary]`."""
    return model.hf(input_ids=ids, logits_to_keep=1, use_cache=True, cache=cache).logits[:, -1]


def greedy(model: Model, cache: LiveCache, prompt: Tensor, most: int, stops: Container[int]) -> list[int]:
    """Up to `most` tokens after `prompt`, `[tokens]`, ending with one of `stops` if it comes sooner.

    This is not `generate`, where a checkpoint's own settings, such as a repetition penalty, would hide a loop.
    """
    route(model.hf)
    forget_longer_sequences(model.hf, model.device)
    ids, text, switch = prompt[None].to(model.device), [], RopeSwitch.of(model.hf.config)
    for _ in range(most):
        logits = last_logits(model, cache, ids)[0]
        if not logits.isfinite().all():
            raise JobError("The logits are not finite. If backend.dtype is float16, try bfloat16 or float32.")
        text.append(int(logits.argmax()))
        if text[-1] in stops:
            break
        ids = torch.tensor([text[-1:]], device=model.device)
        if switch and not switch.dynamic and cache.get_seq_length() == switch.length:  # as Phi's own generate does
            cache.reset()
            ids = torch.tensor([[*prompt.tolist(), *text]], device=model.device)
    return text
