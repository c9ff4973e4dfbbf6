"""Next-token drift under a plan, in one forward pass a window."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kvlab.attention.readers import OnePassReader
from kvlab.cache.accounting import Ledger
from kvlab.data.tokenizer import decode
from kvlab.data.windows import Corpus, Window
from kvlab.files.progress import progress
from kvlab.hf.kept_tokens import choose_kept
from kvlab.hf.model import Model
from kvlab.metrics.logits import Head, drift_figures, token_drift
from kvlab.models.backend import is_out_of_memory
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
) -> tuple[pd.DataFrame, Ledger]:
    """The token table, and the bytes that the cache held, which are added to `ledger` if one is given.

    `reference` gives a window's unquantized hidden states by its number. `prompts` and `contexts` have a length for
    each window. The tokens of a prompt read no cache. Eviction acts on the context, which by default ends at the
    first scored query.
    """
    ledger = ledger or Ledger(plan)
    return measure_drifts(model, [ledger], corpus, reference, batch_size, prompts, contexts)[0], ledger


def measure_drifts(
    model: Model,
    ledgers: Sequence[Ledger],
    corpus: Corpus,
    reference: Callable[[int], Tensor],
    batch_size: int = 1,
    prompts: Sequence[int] | None = None,
    contexts: Sequence[int] | None = None,
) -> list[pd.DataFrame]:
    """The token table of each ledger's plan. The reference's logits are worked out once for all."""
    windows = corpus.windows
    for ledger in ledgers:
        model.check_rope(ledger.plan, (len(window.ids) for window in windows))
    prompts = prompts or [0] * len(windows)
    passes = [plan_passes(model, ledger, windows, batch_size, prompts, contexts) for ledger in ledgers]
    return drift_tables(windows, passes, reference, model.logits)


def drift_tables(
    windows: Sequence[Window],
    passes: Sequence[Iterable[Tensor]],
    reference: Callable[[int], Tensor],
    head: Head,
    reference_head: Head | None = None,
) -> list[pd.DataFrame]:
    """For each pass, a row for each scored token. `reference` and a pass give a window's states, `[tokens, width]`."""
    frames, steps = [], progress(windows, "comparing" if passes[1:] else "logits")
    for number, (window, *hidden) in enumerate(zip(steps, *passes, strict=True)):
        rows = window.scored
        exact, drifted = reference(number)[rows].to(hidden[0].device), [states[rows] for states in hidden]
        frames.append(drift_rows(rows, window.ids[rows + 1], exact, drifted, head, reference_head))
    return [by_window(of_one_pass) for of_one_pass in zip(*frames, strict=True)]


def drift_rows(
    positions: Tensor,
    targets: Tensor,
    reference: Tensor,
    hidden: Sequence[Tensor],
    head: Head,
    reference_head: Head | None = None,
) -> list[pd.DataFrame]:
    """One window's rows for each tensor of `hidden`, `[positions, width]`, whose states predict `targets`."""
    place = {"position": positions.numpy(), "token_id": targets.numpy()}
    figures = drift_figures(reference, hidden, targets, head, reference_head or head)
    return [pd.DataFrame(place | token_drift(of_one_pass)) for of_one_pass in figures]


def by_window(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(dict(enumerate(frames)), names=["window"]).reset_index("window").reset_index(drop=True)


def token_table(drift: pd.DataFrame, tokenizer: Any) -> pd.DataFrame:
    """A table of `drift_tables`, with the columns of tokens.parquet."""
    texts = {token: decode(tokenizer, [token]) for token in drift["token_id"].unique().tolist()}
    return drift.drop(columns=["top1", "top1_ref"]).assign(token_text=drift["token_id"].map(texts))


def plan_passes(
    model: Model,
    ledger: Ledger,
    windows: Sequence[Window],
    batch_size: int,
    prompts: Sequence[int],
    contexts: Sequence[int] | None,
) -> Iterator[Tensor]:
    """Each window's hidden states. Windows share a pass if their lengths, scored positions, prompts and contexts do."""
    contexts = contexts or [int(window.scored[0]) for window in windows]
    lengths = zip(windows, prompts, contexts, strict=True)
    shapes = [(len(window.ids), window.scored.tolist(), prompt, context) for window, prompt, context in lengths]
    done = 0
    while done < len(windows):
        count = sum(takewhile(bool, (shape == shapes[done] for shape in shapes[done : done + batch_size])))
        ids = torch.stack([window.ids for window in windows[done : done + count]])
        try:
            reader = OnePassReader(ledger.plan, prompts[done], ledger, context=contexts[done])
            reader.chosen = choose_kept(model.hf, ledger.plan, ids[:, : contexts[done]])
            hidden = model.hidden(ids, reader)
        except (RuntimeError, MemoryError) as error:
            if count == 1 or not is_out_of_memory(error):
                raise
            ledger.discard()
            batch_size = count // 2
            log.warning("Out of memory with %d windows at once; going on with %d.", count, batch_size)
        else:
            ledger.flush(windows[done].scored, count)
            done += count
            yield from hidden
