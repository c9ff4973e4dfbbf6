"""The prefix codec whose step just keeps a budget, on text that it was not fitted to."""

from collections.abc import Sequence

from kvlab.measure.context import Context
from kvlab.measure.prefixes import Prefixes, Trial
from kvlab.measure.recall import DROP_MARGIN, Recall, choosing_loss
from kvlab.models.prefixes import origin_of
from kvlab.prefix.codec import Tables
from kvlab.prefix.fit import Sample, fit
from kvlab.search.steps import find_step

_FIRST_STEP, _ROUGH_SAMPLES = 0.5, 3
# For a budget: the share kept back for other text, how it moves with the step, and how near to it is near enough.
# With the 3% by which a variable rate may pass its bits, other text may take 8% more, as in a search.
BUDGETS = {"bits": (0.05, -1.0, 0.02), "kl": (0.1, 1.7, 0.1), "task_drop": (DROP_MARGIN, 1.7, 0.3)}


def fit_to_budget(
    context: Context, samples: Sequence[Sample], checking: Sequence[Trial], recall: Recall, name: str, limit: float
) -> Tables:
    """A rough fit on a few windows finds about the right step, and the whole fit is made at that."""
    (margin, slope, close), step, prefixes = BUDGETS[name], _FIRST_STEP, Prefixes(context)
    origin = origin_of(context.model, context.settings.model)

    def measure(step: float) -> float:
        method = prefixes.method(tables.with_step(step))
        if name == "task_drop":
            return choosing_loss(prefixes.lookups(method, recall.prompts(context, "choosing"))[1])
        return prefixes.bits(method, checking) if name == "bits" else prefixes.measure(method, checking)[1]["kl"].mean()

    for part, near in ((samples[::-1][:: -(-len(samples) // _ROUGH_SAMPLES)], 0.3), (samples, close)):
        tables = fit(origin, prefixes.embeddings, part, step, context.scratch)
        step = find_step(measure, (1 - margin) * limit, step, slope, near, rounds=6)
    return tables.with_step(step)
