"""The one verdict: what it says, and how often it is wrong."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kvlab
from kvlab.metrics.answers import summarize_answers
from kvlab.metrics.intervals import drop_interval
from kvlab.metrics.verdict import contexts_to_keep, judge
from kvlab.results.report.verdict import verdict
from kvlab.search.budget import Target

JUST_PAST, TRIALS = 0.0201, 150


def figures(drops, windows):
    low, high = drop_interval(drops, windows)
    return {"task_drop": np.mean(drops), "task_drop_low": low, "task_drop_high": high} | {
        "task_contexts": len(set(windows)),
        "task_score_ref": 0.9,
        "task_cut_off": 0,
    }


def clean(contexts, **columns):
    table = pd.DataFrame({"window": range(contexts), "task": "lookup", "length": 512, "score": 1.0, "score_ref": 1.0})
    return summarize_answers(table.assign(**columns))


@pytest.mark.parametrize("limit", [0.02, 0.1])
def test_a_policy_that_changes_nothing_keeps_from_the_stated_number_of_contexts_on(limit):
    needed = {0.02: 149, 0.1: 29}[limit]
    assert contexts_to_keep(limit) == needed
    assert [judge(clean(count), limit).name for count in (5, needed - 1, needed)] == ["unsettled"] * 2 + ["keeps"]
    assert f"takes {needed} contexts or more, not 8" in judge(clean(8) | {"task_limit": limit}).reason


def test_a_clear_loss_loses_and_one_near_the_limit_is_unsettled():
    assert judge(clean(8, score=0.5)).name == "loses"
    assert judge(clean(300, score=np.arange(300) % 50 > 0)).name == "unsettled"
    assert judge(clean(300, score=0.97), 0.05).name == "keeps"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (clean(200, score=0.19, score_ref=0.19), "scores only 19.0%"),
        (clean(200, score=0.3, score_ref=0.3, chance=0.25), "guessing scores 25.0%"),
        (clean(200, score=[np.nan] + [1] * 199), "not every answer has a score"),
        (clean(200) | {"unread": "K as m0"}, "no answer read K as m0"),
        (clean(200, cut_off=np.arange(200) < 3), "cut off 3 of the replies"),
        (clean(200) | {"task_cut_off": None, "arguments_agreement": 0.9}, "changed tool calls"),
        (clean(200) | {"task_cut_off": None}, "may be too narrow"),
    ],
)
def test_flawed_evidence_settles_nothing(row, reason):
    assert judge(row).name == "unsettled" and reason in judge(row).reason


@pytest.mark.parametrize("gain", [0, 0.05])
@pytest.mark.parametrize("contexts", [6, 30, 100, 148, 149, 150, 180, 235, 236, 300])
def test_the_exact_chance_of_a_false_keeps_is_at_most_5_percent_where_whole_contexts_are_lost(contexts, gain):
    """The other contexts `gain` a little, which hides the lost ones from a plain bootstrap."""
    windows, share, chance = np.arange(contexts), (JUST_PAST + gain) / (1 + gain), 0
    for lost in range(min(contexts, 25)):
        if judge(figures(np.where(windows < lost, 1, -gain), windows)).name == "keeps":
            chance += math.comb(contexts, lost) * share**lost * (1 - share) ** (contexts - lost)
    assert chance <= 0.05 and (chance > 0 or contexts < 149)


def single_answers(rng, windows, loss):
    return 1.0 * (rng.random(len(windows)) < loss)


def whole_contexts(rng, windows, loss):
    return 1.0 * (rng.random(windows[-1] + 1) < loss)[windows]


def flips_both_ways(rng, windows, loss):
    return single_answers(rng, windows, 0.03 + loss) - single_answers(rng, windows, 0.03)


def partial_scores(rng, windows, loss):
    return rng.beta(0.05, 0.05 * (1 - loss) / loss, windows[-1] + 1)[windows]


def share_of(name, draw, contexts, loss, uneven=False):
    rng = np.random.default_rng(contexts)
    windows = np.arange(contexts).repeat(rng.integers(1, 9, contexts) if uneven else 4)
    return np.mean([judge(figures(draw(rng, windows, loss), windows)).name == name for _ in range(TRIALS)])


@pytest.mark.parametrize("contexts", [6, 40, 180, 300])
@pytest.mark.parametrize(
    ("draw", "uneven"),
    [
        *((draw, False) for draw in (single_answers, flips_both_ways, partial_scores)),
        (whole_contexts, False),
        (whole_contexts, True),
    ],
)
def test_a_loss_just_past_the_limit_keeps_in_at_most_5_percent_of_trials(draw, uneven, contexts):
    assert share_of("keeps", draw, contexts, JUST_PAST, uneven) <= 0.05


def test_enough_contexts_settle_a_loss_that_is_far_from_the_limit():
    assert share_of("keeps", single_answers, 300, 0.002) >= 0.9
    assert share_of("loses", single_answers, 60, 0.15) >= 0.9


def test_the_report_names_no_policy_where_a_published_study_shows_none_to_keep_its_answers():
    (ranking,) = kvlab.load(Path(__file__).parents[2] / "results/agent_log").rankings
    assert {row["verdict"] for row in ranking.rows} == {"unsettled", "loses"}
    assert verdict(ranking).startswith("No policy here is shown to keep its answers.")


def test_contexts_of_unequal_sizes_are_told_how_many_they_take():
    def unchanged(contexts):
        windows = np.arange(contexts).repeat(np.resize([1, 8, 8], contexts))
        return judge(figures(np.zeros(len(windows)), windows))

    assert "takes 209 contexts or more, not 150" in unchanged(150).reason
    assert unchanged(210).name == "keeps"


@pytest.mark.parametrize("target", [Target(bits=16), Target(kl=0.01)])
def test_a_result_with_an_unread_codec_meets_no_budget(target):
    assert target.miss({"kl": 0.0, "unread": "K as m0"}, 16, fixed_rate=True) == "no query read K as m0"
