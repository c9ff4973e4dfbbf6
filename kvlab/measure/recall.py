"""The lookups by which a search or a fit judges recall: some to choose on, and others to score the result."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from kvlab.cache.accounting import Ledger
from kvlab.errors import require
from kvlab.measure.context import Context
from kvlab.measure.tasks import answer
from kvlab.models.configs import context_length
from kvlab.policies.plan import Plan
from kvlab.policies.registry import exact_plan
from kvlab.results.answers import summarize_answers
from kvlab.results.verdict import contexts_to_keep
from kvlab.tasks import needles

_DEPTHS = (0.1, 0.5, 0.9)
_TOKENS_A_LOOKUP, _MOST_LOOKUPS = 128, 12  # at each depth
_FEWEST_FOUND = 0.3
_SHORTEST, MOST_SAMPLES = 512, 2000
_LONGER = "Raise search.task_length, or for a prefix data.window."
# Under a budget of task drop, half of the limit is left to the contexts that the check does not draw. The choice keeps
# back more than that half, so that a policy which is as good as it looked gets `keeps`.
_SPARE_CONTEXTS, DROP_MARGIN = 2, 0.7

Use = Literal["choosing", "scored"]


@dataclass(frozen=True)
class Recall:
    """`samples` key_value prompts of `length` tokens for each use, scored in one pass."""

    length: int
    samples: int

    @classmethod
    def usual(cls, context: Context, samples: int) -> "Recall":
        length = max(context.settings.data.window, _SHORTEST)
        return cls(min(length, context_length(context.config) or length), samples)

    def to_settle(self, limit: float | None) -> "Recall":
        """With enough prompts to show that a policy loses at most `limit`, if there is one."""
        needed = prompts_to_settle(limit) if limit else 0
        require(
            needed <= MOST_SAMPLES,
            f"A task_drop of {limit} takes {needed} prompts to check, and the limit is {MOST_SAMPLES}. Raise it.",
        )
        return replace(self, samples=max(self.samples, needed))

    def prompts(self, context: Context, use: Use) -> list[needles.Prompt]:
        lookups, seed = min(max(self.length // _TOKENS_A_LOOKUP, 1), _MOST_LOOKUPS), context.settings.calibration.seed
        seeds = (f"search {use} {seed} {sample}" for sample in range(self.samples))  # no runner's seed is like these
        make = partial(needles.key_value, context.tokenizer, self.length, _DEPTHS, lookups, fix=_LONGER)
        return context.shared.once((self, context.settings.model, use, seed), lambda: list(map(make, seeds)))

    def check_model(self, context: Context) -> None:
        """Refuse a model that finds too few lookups for a loss of them to show."""
        exact = exact_plan(context.layout)
        found = replace(self, samples=min(self.samples, 2))._table(context, exact, "choosing")[0]["score_ref"].mean()
        require(
            found >= _FEWEST_FOUND,
            f"The unquantized model finds only {found:.0%} of lookups at {self.length} tokens, too few to choose a "
            "policy by. Use shorter prompts, or a budget of KL.",
        )

    def held_out_drop(self, context: Context, plan: Plan) -> float:
        """NaN if a codec is unread."""
        table, ledger = self._table(context, plan, "choosing")
        return math.nan if ledger.unread else choosing_loss(table)

    def score(self, context: Context, plan: Plan) -> tuple[dict[str, Any], pd.DataFrame]:
        """The summary's task columns, and the tasks table."""
        table, ledger = self._table(context, plan, "scored")
        require(not ledger.unread, f"Lookups of {self.length} tokens leave a codec unread. {_LONGER}")
        return summarize_answers(table) | {"task_bits": ledger.bits_per_value}, table

    def _table(self, context: Context, plan: Plan, use: Use) -> tuple[pd.DataFrame, Ledger]:
        ledger = Ledger(plan)
        return answer(context, ledger, self.prompts(context, use))[0], ledger


def prompts_to_settle(limit: float) -> int:
    """How many prompts a check draws to show that a policy loses at most `limit`."""
    return _SPARE_CONTEXTS * contexts_to_keep(limit)


def choosing_loss(table: pd.DataFrame) -> float:
    """The drop in answers found, or in the right answers' mean probability if that is more.

    Choosing the smallest cache by a few hundred answers alone would choose the luckiest.
    """
    chances = np.exp(table["answer_logprob_ref"]) - np.exp(table["answer_logprob"])
    return float(max((table["score_ref"] - table["score"]).mean(), chances.mean(), 0))
