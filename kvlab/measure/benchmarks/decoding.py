"""Decoding steps of a batch: through transformers' DynamicCache, and through the live cache."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from kvlab.measure.benchmarks.timing import Row, Task, measure, tensor_bytes
from kvlab.measure.context import Context
from kvlab.models.decoding import last_logits
from kvlab.models.paged import LiveCache
from kvlab.models.router import route
from kvlab.models.stock import filled_cache
from kvlab.policies.plan import Plan
from kvlab.results.report import speed

_STEPS = 32  # so that a policy with pages of 32 tokens pays for sealing one


def time_decoding(context: Context, plans: Sequence[Plan], batch: int, repeats: int) -> list[Row]:
    """Each sequence is the first window, rotated. Its first half is the prompt, and each round starts from that."""
    model, window = context.model, context.corpus.windows[0].ids
    ids, half = torch.stack([window.roll(row) for row in range(batch)]).to(model.device), len(window) // 2
    caches, steps = {speed.PLAIN_STEP: filled_cache(model, ids[:, :half])}, ids[:, half:].split(1, 1)[:_STEPS]
    route(model.hf)
    for plan, keep in ((plan, keep) for plan in plans for keep in (True, False)):
        cache = caches[speed.step_name(plan.policy.name, keep)] = LiveCache(model.hf, plan, keep_decoded=keep)
        cache.adopt(caches[speed.PLAIN_STEP], None)

    def task(name: str) -> Task:
        fresh: list[Any] = []

        def run(count: int | None = None) -> None:
            cache = fresh.pop() if fresh else copy.deepcopy(caches[name])
            for step in steps[:count]:
                last_logits(model, cache, step)

        peaks[name] = tensor_bytes(lambda: run(1), context.device)
        return Task(
            "decoding", name, "step", len(steps), run, lambda: run(1), lambda: fresh.append(copy.deepcopy(caches[name]))
        )

    peaks: dict[str, int] = {}
    rows = measure(list(map(task, caches)), repeats, context.device)
    return [{**row, "tensor_bytes": peaks[row["name"]]} for row in rows]
