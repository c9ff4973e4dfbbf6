"""Greedy replies to a batch of questions that all go on from one live cache."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvlab.errors import JobError, require
from kvlab.models.linears import fast_linears
from kvlab.models.model import Model
from kvlab.models.paged import LiveCache
from kvlab.models.router import route
from kvlab.policies.registry import exact_plan

_CHUNK = 128  # tokens whose logits exist at once


@dataclass
class Reply:
    question: Sequence[int]
    draft: Sequence[int]  # a guess at the reply, checked in one pass. It changes no token
    is_whole: Callable[[list[int]], bool]
    text: list[int] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)  # for each token of `text`, the state that predicts it

    def add(self, token: int, hidden: Tensor) -> bool:
        """Whether the reply goes on."""
        self.text.append(token)
        self.hidden.append(hidden)
        return not self.is_whole(self.text)


def feed(model: Model, cache: LiveCache, rows: Sequence[Sequence[int]]) -> Tensor:
    """The final hidden states, `[batch, tokens, width]`, of new tokens for each sequence. Padding comes first."""
    longest, held = max(map(len, rows)), torch.from_numpy(cache.batch.real)
    ids = torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows], device=model.device)
    real = torch.arange(longest, 0, -1) <= torch.tensor([[len(row)] for row in rows])
    mask = torch.cat([held.reshape(len(rows), -1), real] if held.numel() else [real], 1).long().to(model.device)
    router, output = route(model.hf), None
    _, inputs = router.before(model.hf, (), {"input_ids": ids, "attention_mask": mask, "cache": cache})
    try:
        with fast_linears(model.hf):
            output = model.body(**inputs)
    finally:
        router.after(output)
    return output.last_hidden_state


def check_going_on(model: Model) -> None:
    """Refuse a model that drops its recurrent state when a later pass has several tokens, as Jamba does."""
    exact = exact_plan(model.layout)
    if (cache := LiveCache(model.hf, exact)).is_recurrent:
        whole = feed(model, LiveCache(model.hf, exact), [range(8)])[:, 4:].float()
        feed(model, cache, [range(4)])
        require(
            (feed(model, cache, [range(4, 8)]).float() - whole).norm() <= 0.05 * whole.norm(),
            f"This '{model.hf.config.model_type}' model forgets its recurrent state when several tokens follow a "
            "cache, so it can only be scored in one pass, as by runner=retrieval.",
        )


def fork(cache: LiveCache, sequences: int) -> LiveCache:
    """A batch of copies of a cache's one sequence. They share its pages."""
    constants = cache.plan, cache.layout, *cache.plan.all_groups(), *cache.plan.lane_groups()
    forked = copy.deepcopy(cache, {id(each): each for each in constants})
    forked.batch_repeat_interleave(sequences)
    return forked


def check_drafts(model: Model, batch: LiveCache, replies: Sequence[Reply]) -> list[Tensor]:
    """Start each reply in one pass, up to its first token that is not the draft's. `batch` is a `fork` for them.

    Gives the hidden states that predict each draft's tokens, `[tokens, width]`.
    """
    states = feed(model, batch, [[*reply.question, *reply.draft[:-1]] for reply in replies])
    along = [own[-max(len(reply.draft), 1) :].clone() for reply, own in zip(replies, states, strict=True)]
    likeliest = iter(_likeliest(model, torch.cat(along)))
    for reply, own in zip(replies, along, strict=True):
        for token, hidden, drafted in zip([next(likeliest) for _ in own], own, [*reply.draft, None], strict=False):
            if not reply.add(token, hidden) or token != drafted:
                break
    return along


def finish(model: Model, cache: LiveCache, replies: Sequence[Reply]) -> None:
    """Write the rest of the replies a token at a time. One that is whole leaves the batch."""
    going = [reply for reply in replies if not reply.is_whole(reply.text)]
    if not going:
        return
    batch, rows = fork(cache, len(going)), [[*reply.question, *reply.text] for reply in going]
    while True:
        states = feed(model, batch, rows)[:, -1].clone()
        steps = enumerate(zip(going, _likeliest(model, states), states, strict=True))
        kept = [number for number, (reply, token, hidden) in steps if reply.add(token, hidden)]
        if not kept:
            return
        if len(kept) < len(going):
            batch.reorder_cache(torch.tensor(kept))
        going = [going[number] for number in kept]
        rows = [reply.text[-1:] for reply in going]


def _likeliest(model: Model, hidden: Tensor) -> list[int]:
    best = [model.logits(chunk).max(-1) for chunk in hidden.split(_CHUNK)]
    if not all(own.values.isfinite().all() for own in best):
        raise JobError("The logits are not finite. If backend.dtype is float16, try bfloat16 or float32.")
    return torch.cat([own.indices for own in best]).tolist()
