"""What a curve joins, and what a paper's figure and table set side by side."""

import math
import re
from pathlib import Path

import pandas as pd
import pytest

import kvlab
from kvlab.results.report.plots.scores import kl_on_prose
from kvlab.results.store import rebuild, write_job
from tests.results.synthetic import add_answers, add_job, answers_table
from tests.results.test_curves import LARGE, curve
from tests.tiny import TINY

ROOT = Path(__file__).parents[2]
PAGES, TOKENS = "sink=0 recent=0 page_size=64", "sink=0 recent=0 seal=token"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """On text a is better than b, and along replies it is worse."""
    out = tmp_path_factory.mktemp("mixed")
    add_job(out, "a", 3, 0.01, 0)
    add_job(out, "b", 3, 0.02, 1)
    add_job(out, "text only", 3, 0.03, 2)
    add_answers(out, "tasks a", 3, 0.8, answers_table(range(48)), 3)
    add_answers(out, "tasks b", 3, 0.4, answers_table(range(24)), 4)
    add_answers(out, "tasks scores only", 3, 0.2, answers_table([]), 5)
    add_answers(out, "tasks a", 3, 0.7, answers_table([]), 6, **LARGE)
    write_job(out, "broken", {"status": "failed", "label": "broken", "model": "toy", "runner": "tasks"}, {}, {})
    rebuild(out)
    return kvlab.load(out)


def body(table):
    """The cells of the headings and of each method's row."""
    rows = [line.removesuffix(r" \\").split(" & ") for line in table.splitlines() if line.endswith(r"\\")]
    return {row[0]: row[1:] for row in rows[1:]}


def points(axes):
    return {line.get_label(): line.get_ydata()[0] for line in axes.lines if line.get_linestyle() == "None"}


def test_the_table_sets_the_kl_on_text_beside_the_task_score_with_a_dash_for_each_gap(mixed):
    assert body(mixed.latex_table(3)) == {
        "method": ["KL", r"task (\%)"] * 2,
        "a": ["0.0100", "50.0", "--", "100.0"],
        "b": ["0.0200", "75.0", "--", "--"],
        "broken": ["--"] * 4,
        "scores only": ["--", "100.0", "--", "--"],
        "text only": ["0.0300", "--", "--", "--"],
    }
    for column in ("kl", "task_drop"):
        assert list(body(mixed.latex_table(3, column))) == list(body(mixed.latex_table(3)))


def test_the_figure_sets_the_kl_on_text_above_the_task_score(mixed):
    kl, score, missing, _ = mixed.plot_curves().axes
    assert (kl.get_ylabel(), points(kl)) == ("KL (nats)", {"a": 0.01, "b": 0.02, "text only": 0.03})
    assert points(score) == {"a": 0.5, "b": 0.75, "scores only": 1}
    assert (points(missing), missing.texts[0].get_text()) == ({}, "not measured")


def test_a_kl_along_replies_is_named_so(mixed):
    rows = mixed.at_bits(3, methods="b")
    assert dict(zip(rows["measured_on"], rows["kl"], strict=True)) == {"text": 0.02, "replies": 0.4}
    table = body(mixed.latex_table(3, "kl", protocol="bbbb"))
    assert (table["method"], table["b"]) == (["KL along replies"], ["0.400"])
    assert mixed.plot_curves(y="kl", protocol="bbbb").axes[0].get_ylabel() == "KL along replies (nats)"


def test_one_text_stands_beside_each_of_several_sets_of_questions(mixed, tmp_path):
    logs = {"protocol": "dddd", "protocol_text": "toy on logs", "overrides": "mode=m0 tasks.path=logs"}
    add_answers(tmp_path, "tasks a", 3, 0.5, answers_table(range(72)), 7, **logs)
    rebuild(tmp_path)
    table = kvlab.load(mixed.folder, tmp_path).latex_table(3, protocol="toy on")
    assert re.findall(r"\{c\}\{(.*?)\}", table) == ["toy (tasks.path=logs)", "toy"]
    assert body(table)["a"] == ["0.0100", "25.0", "0.0100", "50.0"]


def test_a_policy_and_a_mode_of_one_name_are_two_curves(tmp_path, no_plots):
    job = (*TINY, "measures=[logits]", "yardstick=false", f"out={tmp_path}")
    kvlab.run(*job, "policy=turboquant", "policy.bits=2")
    results = kvlab.run(*job, "mode=turboquant", "mode.bits=2")
    rows = results.at_bits(results.summary["bits_per_value"].mean(), methods="turboquant")
    assert list(rows["method"]) == ["turboquant (mode, page_size=64)", "turboquant (policy, seal=token)"]
    assert rows["kl"].isna().all()


def test_stored_results_under_two_schedules_are_two_curves():
    apart = [kvlab.load(ROOT / folder) for folder in ("tests/fixtures/results/methods", "results/baselines")]
    asked = {"x": "stored_bits_per_value", "methods": "TurboQuant", "protocol": "SmolLM2"}
    together = kvlab.load(*(each.folder for each in apart)).at_bits(3, **asked).sort_values("method")
    assert list(together["method"]) == [
        "TurboQuant (sink=0, recent=0, seal=token)",
        "TurboQuant (sink=4, recent=96, page_size=32)",
    ]
    alone = pd.concat(each.at_bits(3, **asked) for each in apart)
    pd.testing.assert_series_equal(together["kl"], alone["kl"], check_index=False)


def by_label(policy, overrides=""):
    return {"method": None, "label": "one", "policy": policy, "overrides": overrides}


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        ({"schedule": PAGES}, {"schedule": TOKENS}, False),
        ({"schedule": PAGES}, {"schedule": f"{PAGES} delay=5000"}, False),
        ({"schedule": f"{PAGES} evict=h2o(keep=0.1)"}, {"schedule": f"{PAGES} evict=h2o(budget=64)"}, False),
        ({"schedule": f"{PAGES} evict=h2o(keep=0.1)"}, {"schedule": f"{PAGES} evict=h2o(keep=0.5)"}, True),
        ({"schedule": f"{PAGES} evict=h2o(keep=0.1)"}, {"schedule": PAGES}, True),
        ({"schedule": PAGES, "policy": "searched"}, {"schedule": TOKENS, "policy": "searched"}, True),
        (by_label("uniform"), by_label("one"), False),
        (by_label("uniform"), by_label("uniform", "calibration.mix=false"), False),
        (by_label("uniform", "method=one"), by_label("one", "method=one calibration.mix=false"), True),
    ],
)
def test_a_curve_is_one_method_under_one_schedule(tmp_path, first, second, joined):
    kls = curve(tmp_path, (1, 0.4, first), (3, 0.1, second)).at_bits(2)["kl"]
    assert list(kls) == pytest.approx([0.2] if joined else [math.nan] * 2, nan_ok=True)


def test_a_task_drop_is_not_set_against_the_kl_of_a_namesake(tmp_path):
    add_job(tmp_path, "turboquant", 5, 0.01, 0, policy="uniform", schedule=PAGES)
    add_job(tmp_path, "turboquant", 3, 0.02, 1, policy="turboquant", schedule=TOKENS)
    add_answers(tmp_path, "tasks turboquant", 3, 0.5, answers_table([]), 2, policy="turboquant", schedule=TOKENS)
    rebuild(tmp_path)
    (ranking,) = (each for each in kvlab.load(tmp_path).rankings if each.by_tasks)
    assert list(kl_on_prose(ranking)[0]) == [0.02]


@pytest.mark.parametrize(
    "unread",
    [{"unread": "K as m0"}, {"remarks": "No scored query read a stored token, so this shows nothing of the codec."}],
)
def test_a_job_whose_codec_was_never_read_is_on_no_curve_and_no_front(tmp_path, unread):
    results = curve(tmp_path, (1, 0.4), (3, 1e-3, unread), (4, 0.05))
    assert body(results.latex_table(3))["one"] == ["0.100"]
    assert list(results.plot_curves().axes[0].lines[-1].get_xdata()) == [1, 4]
    marked = {line.get_label(): list(line.get_xdata()) for line in results.plot("kl_vs_bits").axes[0].lines}
    assert (marked["on the front"], marked["a part never acted"]) == ([4, 1], [3])
