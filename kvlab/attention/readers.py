"""Readers answer a model's attention calls: exactly, under a plan in one pass, or from packed pages."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from kvlab.attention.attend import bounds
from kvlab.attention.backends import joined
from kvlab.attention.choice import Attention, resolved, takes
from kvlab.attention.flex import attend_by
from kvlab.attention.packed import attend_packed, check_packed, layer_packings
from kvlab.attention.scoring import Scoring
from kvlab.attention.views import View, assemble, exact_view, view_query
from kvlab.cache.accounting import Ledger
from kvlab.cache.batch import BatchCache
from kvlab.cache.store import Indices
from kvlab.cache.storing import DecodedGroup, TokenSpan, store
from kvlab.codecs.base import Coded
from kvlab.errors import require
from kvlab.layout import Layer
from kvlab.policies.plan import HeadGroup, Plan

Reader = Callable[[Layer, Tensor, Tensor, Tensor, Scoring], Tensor]
"""Takes a layer and the queries, cached keys and cached values of new tokens, and gives their attention output.

All are `[batch, heads, tokens, channels]`.
"""
_Taken = tuple[list[View], int | Indices]


def read_exact(
    layer: Layer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, attention: Attention | None = None
) -> Tensor:
    """The reader of a whole sequence with nothing stored."""
    return attend_by(resolved(attention), [q], 0, [exact_view(k, v, layer.reach)], scoring)


def store_layer(
    plan: Plan, index: int, k: Tensor, v: Tensor, ledger: Ledger | None
) -> tuple[list[View], list[tuple[HeadGroup, list[Coded]]]]:
    """The views of whole sequences in a layer, and what each of its groups stored."""
    decoded, groups = [], []
    for group in plan.groups[index]:
        x = group.gather(k, v)
        stored = store(plan, group, x)
        if ledger is not None:
            ledger.record(group, x, stored)
        decoded.append(
            DecodedGroup(group, [TokenSpan(0, x), *(TokenSpan(plan.schedule.sink, c.values) for c in stored)])
        )
        groups.append((group, stored))
    return assemble(plan.schedule, decoded, 1, k.shape[2]), groups


def padding_last(x: Tensor, real: Tensor) -> Tensor:
    """`x`, `[batch, heads, tokens, channels]`, with each sequence's `real` tokens first and then zeros."""
    kept, order = (each[:, None, :, None] for each in real.to(x.device).byte().sort(descending=True, stable=True))
    return x.take_along_dim(order, 2).masked_fill(kept == 0, 0)


def read_padded(
    reader: Reader, real: Tensor, layer: Layer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> Tensor:
    """Attention among the `real` tokens, `[batch, tokens]`. Padding goes last, where no real query sees it."""
    q, k, v = (padding_last(x, real) for x in (q, k, v))
    output, real = reader(layer, q, k, v, scoring), real.to(q.device)[:, None, :, None]
    return output.take_along_dim((real.cumsum(2) - 1).clamp_min(0), 2).masked_fill(~real, 0)


class PlanReader:
    """Attention under a plan. The first `exact_queries` queries, a prompt, read nothing that is stored."""

    def __init__(self, plan: Plan, exact_queries: int = 0, attention: Attention | None = None) -> None:
        self.plan, self.exact_queries, self.attention = plan, exact_queries, resolved(attention)
        self._last_reader = {layer.reads: layer.index for layer in plan.layout.layers if layer.reads is not None}
        self._shared: dict[int, _Taken] = {}

    def take(self, layer: Layer, k: Tensor, v: Tensor) -> _Taken:
        """Store a layer's new tokens. Returns the views that their queries read, and the first one's position."""
        raise NotImplementedError

    def __call__(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if layer.reads is None:
            views, position = self.take(layer, k, v)
            if layer.index in self._last_reader:
                self._shared[layer.index] = views, position
        else:
            views, position = self._shared[layer.reads]
            if self._last_reader[layer.reads] == layer.index:
                del self._shared[layer.reads]
        prompt = 0 if bounds(position)[1] else min(self.exact_queries, q.shape[2])
        outputs = []
        if prompt:
            outputs.append(
                read_exact(layer, q[:, :, :prompt], k[:, :, :prompt], v[:, :, :prompt], scoring, self.attention)
            )
        if prompt < q.shape[2]:
            rest, positions = q[:, :, prompt:] if prompt else q, np.add.outer(position, np.arange(prompt, q.shape[2]))
            with nullcontext() if torch.is_grad_enabled() else torch.inference_mode():  # for its lower overhead
                queries = [view_query(self.plan, view, rest, positions) for view in views]
            outputs.append(attend_by(self.attention, queries, position + prompt, views, scoring))
        return joined(outputs, 2)


class OnePassReader(PlanReader):
    """Gives for whole sequences at once what decoding them token by token would, and keeps nothing."""

    def __init__(
        self, plan: Plan, exact_queries: int = 0, ledger: Ledger | None = None, attention: Attention | None = None
    ) -> None:
        super().__init__(plan, exact_queries, attention)
        self._ledger = ledger
        self._done: set[int] = set()

    def take(self, layer: Layer, k: Tensor, v: Tensor) -> _Taken:
        require(
            layer.index not in self._done, "This pass kept no cache to go on from. Call the model with use_cache=True."
        )
        self._done.add(layer.index)
        return store_layer(self.plan, layer.index, k, v, self._ledger)[0], 0


class LiveReader(PlanReader):
    """Feeds a batch's cache, whose pass has begun."""

    def __init__(self, cache: BatchCache, exact_queries: int = 0, attention: Attention | None = None) -> None:
        super().__init__(cache.plan, exact_queries, attention)
        self._cache = cache
        # Other layers read a shared cache through its views, so it is always decoded.
        own = [layer for layer in cache.plan.layout.cached if layer.index not in self._last_reader]
        self._packings = {layer.index: layer_packings(cache.plan, layer) for layer in own}
        require(
            self.attention != "triton" or (any(self._packings.values()) and not cache.keep_decoded),
            "attention=triton would serve no layer. It reads M0 at 2, 4 or 8 bits, q4_0, q8_0 and FP8, and not under "
            "keep_decoded, which runners use. Use attention=auto.",
        )

    def __call__(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        cache, layouts = self._cache, self._packings.get(layer.index)
        steps = k.shape[2] == 1 and cache.step.before.any()
        if not (layouts and steps and cache.can_append(layer.index, k) and takes("triton", self.attention, q, k, v)):
            return super().__call__(layer, q, k, v, scoring)
        check_packed(self.plan, layer, layouts, q, scoring)
        return attend_packed(self.plan, cache.append(layer.index, k, v), layouts, cache.step, q, scoring)

    def take(self, layer: Layer, k: Tensor, v: Tensor) -> _Taken:
        before, decoded = self._cache.step.before, self._cache.feed(layer.index, k, v)
        earliest, latest = bounds(before)
        return assemble(self.plan.schedule, decoded, earliest + 1, latest + k.shape[2]), before
