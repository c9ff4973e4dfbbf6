"""The sentences that a report on task scores opens with."""

import math

from kvlab.results.answers import LOWEST_TELLING_SCORE
from kvlab.results.intervals import FEWEST_WINDOWS
from kvlab.results.ranking import BITS, Ranking, Row
from kvlab.results.report.cells import count

# A few contexts that lose every answer give an interval that reaches zero. That is no ground to recommend a policy.
_LARGEST_DROP = 0.1


def smallest_without_loss(ranking: Ranking) -> Row | None:
    """The job with the fewest bits among those whose drop in task score is small, and could be zero or less."""
    fit = [row for row in _judged(ranking) if row["task_drop_low"] <= 0 and row["task_drop"] <= _LARGEST_DROP]
    return min(fit, key=lambda row: round(row[ranking.bits], 9), default=None)


def verdict(ranking: Ranking) -> str:
    """Which policy to take, or why none can be named. Empty unless the jobs are ranked by task score."""
    if not ranking.by_tasks:
        return ""
    if row := smallest_without_loss(ranking):
        allowed = "rules out a loss"
        if row["task_drop_high"] > 0:
            allowed = f"still allows a loss of {100 * row['task_drop_high']:.1f} points"
        return (
            f"The smallest policy that loses no answers that can be measured is {row['name']}, at "
            f"{row[ranking.bits]:.2f} {BITS[ranking.bits]}. It scores {row['task_score']:.1%} against the unquantized "
            f"model's {row['task_score_ref']:.1%}, on {count(int(row['task_answers']), 'answer')} in "
            f"{count(int(row['task_contexts']), 'context')}. Its 95% interval {allowed}."
        )
    best, judged = ranking.rows[0], _judged(ranking)
    if judged:
        which = "Every policy here" if len(judged) == len(ranking.rows) else "Every policy that can be judged here"
        return (
            f"{which} loses answers. The least loss is {100 * judged[0]['task_drop']:.1f} points, by "
            f"{judged[0]['name']} at {judged[0][ranking.bits]:.2f} {BITS[ranking.bits]}."
        )
    reason = "each has a codec that no answer read, or bits that were not counted"
    if best["task_score_ref"] < LOWEST_TELLING_SCORE:
        reason = f"the unquantized model itself scores only {best['task_score_ref']:.1%}"
    elif math.isnan(best["task_drop_low"]):
        reason = f"an interval takes {FEWEST_WINDOWS} contexts or more"
    return f"No policy can be said to keep its answers: {reason}."


def _judged(ranking: Ranking) -> list[Row]:
    return [
        row
        for row in ranking.rows
        if not (row["unread"] or row["declared"] or math.isnan(row["task_drop_low"] + row[ranking.bits]))
        and row["task_score_ref"] >= LOWEST_TELLING_SCORE
    ]
