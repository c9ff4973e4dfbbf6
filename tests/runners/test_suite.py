import logging

import pytest

import kvlab
from kvlab.config.compose import Composer
from kvlab.config.sweep import expand
from kvlab.data import mix, public
from kvlab.jobs.cost import Work
from kvlab.runners.generate import Generation
from kvlab.runners.search import Search

pytestmark = pytest.mark.usefixtures("no_plots")

TEXT = ("model=tiny", "data.window=128", "data.windows=2")
SIZE = ("suite.short=192", "suite.short_contexts=2", "suite.long=320", "suite.long_contexts=1", "suite.new_tokens=4")
SUITE = ("runner=suite", *TEXT, *SIZE)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parts(*overrides):
    return kvlab.run(*SUITE, *overrides).summary.set_index("part")


def test_each_part_is_what_its_own_runner_measures():
    rows, lookups = (
        parts("mode.bits=3", "policy.page_size=16"),
        ("runner=tasks", "model=tiny", "tasks.names=[key_value]"),
    )
    alone = {
        "prose": (*TEXT, "measures=[logits]"),
        "code": ("data=code", *TEXT, "measures=[logits]"),
        "short": (*lookups, "tasks.lengths=[192]", "tasks.samples=2", "tasks.questions=3"),
        "long": (*lookups, "tasks.lengths=[320]", "tasks.samples=1", "tasks.questions=5"),
    }
    assert sorted(rows.index) == sorted([*alone, "generation"])
    assert rows["kl"].is_unique
    assert len(rows[["label", "label_parts", "method"]].drop_duplicates()) == 1
    for part, command in alone.items():
        [row] = kvlab.run(*command, "mode.bits=3", "policy.page_size=16").summary.to_dict("records")
        for column in ("kl", "bits_per_value", "protocol"):
            assert rows.loc[part, column] == row[column], (part, column)
    assert rows.loc[["short", "long"], "task_limit"].tolist() == [0.05, 0.05]
    assert rows.loc["generation", "scored_tokens"] == 4  # of one text, although the data has two windows
    assert rows.loc["generation", ["reply_tokens", "reply_tokens_ref"]].tolist() == [4, 4]
    assert set(rows["dtype"]) == {"float32"} and rows.loc[["prose", "code"], "data"].tolist() == ["builtin", "code"]


def test_code_is_scored_with_tables_that_were_not_fitted_on_it():
    policy = ("policy=kvquant", "calibration.windows=1", "calibration.mix=false")
    fitted_on_code = kvlab.run("data=code", *TEXT, *policy, "measures=[logits]").summary.iloc[0]
    row = parts(*policy).loc["code"]
    assert row["protocol"] == fitted_on_code["protocol"]
    assert row["kl"] != fitted_on_code["kl"]
    assert set(public._MODULES).isdisjoint(mix._MODULES)


def test_a_failed_job_keeps_its_search_and_only_unfinished_jobs_are_priced(monkeypatch, caplog, tmp_path):
    command = (*SUITE, "policy=none", "suite.search_bits=3", "calibration.windows=2", "out=card")
    with monkeypatch.context() as patch, pytest.raises(kvlab.JobError):
        patch.setattr(Generation, "run", lambda *_: 1 / 0)
        kvlab.run(*command)
    monkeypatch.setattr(Search, "run", lambda *_: pytest.fail("The search ran again."))
    caplog.set_level(logging.INFO)
    caplog.clear()
    prose = kvlab.run(*command).summary.set_index("part").loc["prose"]
    assert prose["calibrated_on"].endswith("with the mix")
    assert caplog.text.index("That takes roughly") < caplog.text.index("[1/1]")
    caplog.clear()
    renamed = kvlab.run(*command, "label=mine", "method=found").summary
    assert renamed[["label", "method"]].to_numpy().tolist() == [["mine", "found"]] * 5
    assert "That takes roughly" not in caplog.text
    again = kvlab.run(*TEXT, "measures=[logits]", "policy=file", f"policy.path={tmp_path}/card/policy.yaml").summary
    assert prose["kl"] == again["kl"].item() > 0


def test_a_policy_that_cannot_hold_the_model_is_left_off_and_the_others_run():
    summary = kvlab.run("-m", *SUITE, "model.family=mistral", "policy=none", "evict=none,kvzip").summary
    [unfit] = summary[summary["part"].isna()].to_dict("records")
    assert (unfit["remark_codes"], len(summary)) == ("unfit_policy", 6)
    assert "sliding window" in unfit["remarks"]


def test_long_prompts_stop_at_the_models_context(monkeypatch):
    monkeypatch.setattr("kvlab.runners.suite.context_length", lambda config: 256)
    assert parts().loc["long", "task_length"] == 256


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("suite.long=192", "must be less than long"),
        ("suite.search_bits=2", "Add policy=none"),
        ("gate.kl=0.1", "needs a job that measures one thing"),
        ("data=code", "brings its own code"),
        ("suite.short=4", "suite.short"),
        ("data.window=100000000", "data.window"),
    ],
)
def test_bad_input_is_refused(override, message):
    with pytest.raises(kvlab.InputError, match=message):
        kvlab.run(*SUITE, override)


def test_the_full_size_has_the_same_policies_and_enough_contexts_for_keeps():
    quick, full = (expand(Composer(), [f"+experiment={name}", "model=tiny"], False) for name in ("suite", "suite_full"))
    assert [job.settings.policy for job in quick] == [job.settings.policy for job in full]
    assert all(job.runner.short_contexts >= kvlab.metrics.verdict.contexts_to_keep(job.runner.limit) for job in full)


def test_work_adds_up_and_scales_its_passes_alone():
    total = Work([(512, 2)], [(512, 4)], 10) * 3 + Work([(64, 1)], steps=5)
    assert total == Work([(512, 6), (64, 1)], [(512, 12)], 15)
