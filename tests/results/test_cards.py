import json
import shutil

import pytest

import kvlab
from kvlab.remarks import Remark
from kvlab.results import publish
from kvlab.results.report.card import card_page
from kvlab.results.report.layout import WIDTH
from kvlab.results.report.terminal import summary_text
from kvlab.results.store import amend_summary, rebuild
from tests.results.suites import add_absent, add_line
from tests.results.synthetic import add_job


def loaded(out):
    rebuild(out)
    return kvlab.load(out)


def flat(text):
    return " ".join(text.split())


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    out = tmp_path_factory.mktemp("suite")
    remarks = [Remark("context_cap", "Raise tasks.max_contexts."), Remark("keys_only", "Values stay exact.")]
    add_line(out, "big", 8.5, 0.001, remarks=remarks)
    add_line(out, "small|<b>", 2.0, 0.01, lost=(0, 4), table_bytes=2_000_000)
    add_line(out, "broken", 1.0, 0.5, lost=(2, 4))
    add_absent(out, "odd", "Its heads are too narrow.")
    add_absent(out, "greedy", "Out of memory.", failed=True)
    rebuild(out)
    return out


def test_a_suite_shows_as_one_card_with_a_line_for_each_policy(suite):
    text = repr(kvlab.load(suite))
    assert text.startswith("The card of toy, in bfloat16") and "Best first" not in text
    assert max(map(len, text.splitlines())) <= WIDTH
    assert "big 9.50 0.0 keeps 8.50 0.0 unsettled 8.50 0.00100 0.00100 0.00200 7 40% small" in flat(text)
    assert "small|<b> 3.00 0.0 keeps 2.00 100.0 loses 2.00 0.0100 0.0100 0.0200 7 40% broken" in flat(text)
    assert "come on top: small|<b> 2.00 MB." in flat(text)
    assert "odd: Its heads are too narrow. greedy: It failed: Out of memory." in flat(text)
    assert "big: Values stay exact." in text and "tasks.max_contexts" not in text


def test_a_verdict_is_claimed_for_its_own_length_alone(suite):
    text = flat(repr(kvlab.load(suite)))
    assert "At 512 tokens, the smallest policy that keeps its lookups is small|<b>, at 3.00 bits" in text
    assert "At 2048 tokens, no policy is shown to keep its lookups (unsettled: 1, loses: 2)." in text
    assert "needs 59 prompts, not 6. Raise suite.long_contexts." in text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"task_score_ref": 0.1}, "No verdict can be settled, as the unquantized model scores only 10.0%"),
        ({"unread": "a quantized key"}, "idle 3.00 unread unsettled 2.00 unread unsettled 2.00 unread unread unread"),
        ({"declared": True}, "only policies whose bits were not counted keep their lookups"),
    ],
)
def test_a_policy_that_only_looks_good_is_not_recommended(tmp_path, changes, said):
    add_line(tmp_path, "idle", 2.0, 0.01, **changes)
    text = flat(repr(loaded(tmp_path)))
    assert said in text and "the smallest policy" not in text


def test_each_model_and_size_has_its_card_and_other_jobs_keep_their_ranking(tmp_path):
    quick = add_line(tmp_path, "a", 4.0, 0.01, contexts=(6, 2))
    add_line(tmp_path, "b", 3.0, 0.01, contexts=(6, 2))
    add_line(tmp_path, "a", 4.0, 0.01, contexts=(6, 2), long=4096)
    add_absent(tmp_path, "c", "Out of memory.", failed=True)
    add_absent(tmp_path, "a", "No such layer.", model="unfit")
    add_job(tmp_path, "plain", 4.5, 0.008)
    amend_summary(tmp_path, quick, lambda row: {"label": "renamed"})
    results = loaded(tmp_path)
    found = [
        (card.model, [line.name for line in card.lines], [row["name"] for row, _ in card.absent])
        for card in results.cards
    ]
    assert found == [("toy", ["renamed", "b"], ["c"]), ("toy", ["a"], []), ("unfit", [], ["a"])]
    assert repr(results).count("The card of") == 3 and repr(results).count("Best first") == 1
    one_run = summary_text(results.rankings, results.failures, {quick})
    assert one_run.count("The card of") == 1 and "plain" not in one_run


def test_a_lines_name_has_only_what_sets_its_policy_apart(tmp_path):
    parts = [("runner=suite", "suite"), ("", "aqua"), ("suite.long=2048", "long=2048")]
    add_line(tmp_path, "suite aqua long=2048", 5.0, 0.01, contexts=(2, 2), label_parts=json.dumps(parts))
    add_line(tmp_path, "a", 4.0, 0.01, contexts=(2, 2))
    add_line(tmp_path, "a", 3.0, 0.01, contexts=(2, 2), more="calibration.windows=16")
    assert [line.name for line in loaded(tmp_path).cards[0].lines] == ["aqua", "a", "a calibration.windows=16"]


def test_a_lines_name_leaves_out_the_model_so_that_cards_match(tmp_path):
    swept = json.dumps([("", "a"), ("model.name=toy", "model.name=toy")])
    add_line(tmp_path, "a model.name=toy", 4.0, 0.01, contexts=(2, 2), label_parts=swept)
    add_line(tmp_path, "b", 3.0, 0.01, contexts=(2, 2))
    assert [line.name for line in loaded(tmp_path).cards[0].lines] == ["a", "b"]


def test_a_failure_at_another_size_names_that_size(tmp_path):
    add_line(tmp_path, "a", 4.0, 0.01, contexts=(2, 2))
    add_absent(tmp_path, "a", "Out of memory.", failed=True, more="suite.long=8192")
    assert "a suite.long=8192: It failed: Out of memory." in card_page(loaded(tmp_path).cards[0]).text()


def test_a_job_that_was_killed_between_its_rows_gets_no_line(tmp_path):
    shutil.rmtree(tmp_path / "jobs" / add_line(tmp_path, "cut", 4.0, 0.01))
    assert "cut: Some of its rows are missing." in card_page(loaded(tmp_path).cards[0]).text()


def test_the_card_is_written_as_markdown_and_opens_the_report(suite, tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "draw_all", lambda rankings, format: [])
    (tmp_path / "card.md").write_text("my notes")
    for _ in range(2):
        card, report = publish.write_report([suite], tmp_path)
    assert [path.read_text() for path in tmp_path.glob("card-kept-*.md")] == ["my notes"]
    assert "| small\\|\\<b> | 3.00 | 0.0 | keeps |" in card.read_text()
    for html in report.read_text(), kvlab.load(suite)._repr_html_():
        assert "<h2>The card of toy" in html and "small|&lt;b&gt;" in html and "small|<b>" not in html
