"""Readers answer a model's attention calls: exactly, under a plan in one pass, or from packed pages."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kvlab.attention.attend import attend
from kvlab.attention.scoring import Scoring
from kvlab.attention.views import DecodedGroup, View, assemble, exact_view, view_query
from kvlab.cache.accounting import Ledger
from kvlab.cache.shelves import Shelves
from kvlab.cache.storing import TokenSpan, store
from kvlab.codecs.base import Coded
from kvlab.errors import require
from kvlab.layout import Layer
from kvlab.policies.plan import HeadGroup, Plan

Reader = Callable[[Layer, Tensor, Tensor, Tensor, Scoring], Tensor]
"""Takes a layer and the queries, cached keys and cached values of new tokens, and gives their attention output.

All are `[batch, heads, tokens, channels]`.
"""


def read_exact(layer: Layer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """The reader of a whole sequence with nothing stored."""
    return attend([q], 0, [exact_view(k, v, layer.window)], scoring)


def store_layer(
    plan: Plan, index: int, k: Tensor, v: Tensor, ledger: Ledger | None
) -> tuple[list[View], list[tuple[HeadGroup, list[Coded]]]]:
    """The views of whole sequences in a layer, and what each of its groups stored."""
    held, groups = [], []
    for group in plan.groups[index]:
        x = group.gather(k, v)
        stored = store(plan, group, x)
        if ledger is not None:
            ledger.record(group, x, stored)
        held.append(
            DecodedGroup(
                group,
                TokenSpan(0, x),
                [TokenSpan(0, x), *(TokenSpan(plan.schedule.sink, coded.values) for coded in stored)],
            )
        )
        groups.append((group, stored))
    return assemble(plan.schedule, held, 1, k.shape[2]), groups


class PlanReader:
    """Attention under a plan. The first `exact_queries` queries, a prompt, read nothing that is stored."""

    def __init__(self, plan: Plan, exact_queries: int = 0) -> None:
        self.plan, self.exact_queries = plan, exact_queries
        self._last_reader = {layer.reads: layer.index for layer in plan.layout.layers if layer.reads is not None}
        self._shared: dict[int, tuple[list[View], int]] = {}

    def take(self, layer: Layer, k: Tensor, v: Tensor) -> tuple[list[View], int]:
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
        prompt = 0 if position else min(self.exact_queries, q.shape[2])
        outputs = [read_exact(layer, q[:, :, :prompt], k[:, :, :prompt], v[:, :, :prompt], scoring)] if prompt else []
        if prompt < q.shape[2]:
            positions = torch.arange(position + prompt, position + q.shape[2], device=q.device)
            rest = q[:, :, prompt:]
            queries = [view_query(self.plan, view, rest, positions) for view in views]
            outputs.append(attend(queries, position + prompt, views, scoring))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)


class OnePassReader(PlanReader):
    """Gives for whole sequences at once what decoding them token by token would, and keeps nothing."""

    def __init__(self, plan: Plan, exact_queries: int = 0, ledger: Ledger | None = None) -> None:
        super().__init__(plan, exact_queries)
        self._ledger = ledger
        self._done: set[int] = set()

    def take(self, layer: Layer, k: Tensor, v: Tensor) -> tuple[list[View], int]:
        require(
            layer.index not in self._done, "This pass kept no cache to go on from. Call the model with use_cache=True."
        )
        self._done.add(layer.index)
        return store_layer(self.plan, layer.index, k, v, self._ledger)[0], 0


class LiveReader(PlanReader):
    """Holds one sequence as packed pages, and decodes a layer at a time."""

    def __init__(self, plan: Plan, exact_queries: int = 0) -> None:
        super().__init__(plan, exact_queries)
        self._layers: dict[int, list[Shelves]] = {}

    def shelves(self) -> Iterator[Shelves]:
        return (shelves for layer in self._layers.values() for shelves in layer)

    def take(self, layer: Layer, k: Tensor, v: Tensor) -> tuple[list[View], int]:
        groups = self.plan.groups[layer.index]
        new = [group.gather(k, v).detach() for group in groups]
        if layer.index not in self._layers:
            self._layers[layer.index] = [Shelves(self.plan, group, x) for group, x in zip(groups, new, strict=True)]
        shelves = self._layers[layer.index]
        position = shelves[0].length
        held = [DecodedGroup(group, *own.feed(x)) for group, own, x in zip(groups, shelves, new, strict=True)]
        return assemble(self.plan.schedule, held, position + 1, position + k.shape[2]), position
