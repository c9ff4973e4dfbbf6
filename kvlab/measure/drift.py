"""Next-token drift under a plan, in one forward pass a window."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kvlab.attention.readers import OnePassReader
from kvlab.cache.accounting import Ledger
from kvlab.data.windows import Corpus, Window
from kvlab.measure.logits import Head, drift_figures, token_drift
from kvlab.measure.progress import progress
from kvlab.models.backend import is_out_of_memory
from kvlab.models.choosing import choose_kept
from kvlab.models.model import Model
from kvlab.policies.plan import Plan

log = logging.getLogger(__name__)


def measure_drift(
    model: Model,
    plan: Plan,
    corpus: Corpus,
    reference: Callable[[int], Tensor],
    batch_size: int = 1,
    prompts: Sequence[int] | None = None,
    ledger: Ledger | None = None,
    contexts: Sequence[int] | None = None,
    meanwhile: Iterable[object] = (),
) -> tuple[pd.DataFrame, Ledger]:
    """The token table and the bytes held, in `ledger` if given. Each window's first `prompts` tokens read no cache.

    Eviction acts on its first `contexts` tokens, by default those before its first scored query. A step of
    `meanwhile` is taken for each window, while a GPU is still at work on its pass.
    """
    ledger = ledger or Ledger(plan)
    return measure_drifts(model, [ledger], corpus, reference, batch_size, prompts, contexts, meanwhile)[0], ledger


def measure_drifts(
    model: Model,
    ledgers: Sequence[Ledger],
    corpus: Corpus,
    reference: Callable[[int], Tensor],
    batch_size: int = 1,
    prompts: Sequence[int] | None = None,
    contexts: Sequence[int] | None = None,
    meanwhile: Iterable[object] = (),
) -> list[pd.DataFrame]:
    """The token table of each ledger's plan. The reference's logits are worked out once for all."""
    windows = corpus.windows
    for ledger in ledgers:
        model.check_rope(ledger.plan, (len(window.ids) for window in windows))
    prompts, steps = prompts or [0] * len(windows), iter(meanwhile)
    passes = [_passes(model, own, windows, batch_size, prompts, contexts, steps) for own in ledgers]
    return drift_tables(windows, passes, reference, model.logits)


def drift_tables(
    windows: Sequence[Window],
    passes: Sequence[Iterable[Tensor]],
    reference: Callable[[int], Tensor],
    head: Head,
    reference_head: Head | None = None,
) -> list[pd.DataFrame]:
    """A row for each scored token. `reference` and each of `passes` give a window's states, `[tokens, width]`."""
    frames, steps = [], progress(windows, "comparing" if passes[1:] else "logits")
    for number, (window, *hidden) in enumerate(zip(steps, *passes, strict=True)):
        rows = window.scored
        theirs, ours = reference(number)[rows].to(hidden[0].device), [own[rows] for own in hidden]
        frames.append(drift_rows(rows, window.ids[rows + 1], theirs, ours, head, reference_head))
    return [by_window(own) for own in zip(*frames, strict=True)]


def drift_rows(
    positions: Tensor,
    targets: Tensor,
    reference: Tensor,
    hidden: Sequence[Tensor],
    head: Head,
    reference_head: Head | None = None,
) -> list[pd.DataFrame]:
    """One window's rows for each of `hidden`, the states at `positions`, which predict `targets`."""
    place = {"position": positions.numpy(), "token_id": targets.numpy()}
    figures = drift_figures(reference, hidden, targets, head, reference_head or head)
    return [pd.DataFrame(place | token_drift(own)) for own in figures]


def by_window(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(dict(enumerate(frames)), names=["window"]).reset_index("window").reset_index(drop=True)


def token_table(drift: pd.DataFrame, tokenizer: Any) -> pd.DataFrame:
    """One of `drift_tables` with the columns of tokens.parquet."""
    texts = {token: tokenizer.decode([token]) for token in drift["token_id"].unique().tolist()}
    return drift.drop(columns=["top1", "top1_ref"]).assign(token_text=drift["token_id"].map(texts))


def _passes(
    model: Model,
    ledger: Ledger,
    windows: Sequence[Window],
    batch_size: int,
    prompts: Sequence[int],
    contexts: Sequence[int] | None,
    meanwhile: Iterator[object],
) -> Iterator[Tensor]:
    """Windows of one length, with the same scored positions, prompt and context, share a pass."""
    contexts = contexts or [int(window.scored[0]) for window in windows]
    shapes = [(len(own.ids), own.scored.tolist(), *rest) for own, *rest in zip(windows, prompts, contexts, strict=True)]
    done = 0
    while done < len(windows):
        count = sum(takewhile(bool, (shape == shapes[done] for shape in shapes[done : done + batch_size])))
        ids = torch.stack([window.ids for window in windows[done : done + count]])
        try:
            reader = OnePassReader(ledger.plan, prompts[done], ledger, context=contexts[done])
            reader.chosen = choose_kept(model.hf, ledger.plan, ids[:, : contexts[done]])
            hidden = model.hidden(ids, reader, int(windows[done].scored[0]))
        except (RuntimeError, MemoryError) as error:
            if count == 1 or not is_out_of_memory(error):
                raise
            ledger.discard()
            batch_size = count // 2
            log.warning("Out of memory with %d windows at once; going on with %d.", count, batch_size)
        else:
            list(islice(meanwhile, count))  # before `settle` waits for the device
            ledger.settle(windows[done].scored, count)
            done += count
            yield from hidden
