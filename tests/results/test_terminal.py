import re

import pandas as pd
import pytest

import kvlab
from kvlab.results.report.cells import number
from kvlab.results.report.terminal import summary_text
from kvlab.results.store import rebuild, write_job
from tests.results.synthetic import add_job


def text_of(out):
    rebuild(out)
    return repr(kvlab.load(out))


def test_the_table_is_best_first_with_its_marks(study):
    text = repr(kvlab.load(study))
    rows = re.findall(r"^\d (.) (\S+)", text, re.MULTILINE)
    assert rows == [("d", "claimed"), ("*", "four"), ("=", "twin"), (" ", "beaten"), ("*", "_naïve")]
    assert "broken: Out of <memory>" in text
    assert text.count("Values stay exact.") == text.count("Bytes match.") == 1


def test_without_kl_jobs_rank_by_attention_error_and_then_by_page_error(tmp_path):
    for protocol, attention in (("with q", (0.2, 0.1)), ("without q", (None, None))):
        for name, bits, error, page_error in zip("ab", (2.0, 3.0), attention, (0.1, 0.2), strict=True):
            changes = {"attention_error": error, "quant_error": page_error, "protocol_text": protocol}
            add_job(tmp_path, name, bits, 1, job=protocol + name, tables={}, protocol=protocol, **changes)
    first, second = text_of(tmp_path).split("\n\n")
    assert re.findall(r"^\d . (\w)", first, re.MULTILINE) == ["b", "a"]
    assert re.findall(r"^\d . (\w)", second, re.MULTILINE) == ["a", "b"]
    assert "by attention error" in first
    assert "by page error" in second


def test_long_text_wraps_within_120_columns_and_keeps_the_label_whole(tmp_path):
    words = [f"policy.option_{index}=1234567" for index in range(9)]
    long = {"runs_on": "llama.cpp, vLLM, SGLang, others", "remarks": "word " * 90, "protocol_text": "x" * 300}
    add_job(tmp_path, " ".join(words), 4.0, 1.234e-4, table_bytes=12_345_678, **long)
    add_job(tmp_path, "\x1b[31mred", 2.0, 9.0, **long)
    text = text_of(tmp_path)
    assert max(map(len, text.splitlines())) <= 120
    assert all(word in text.split("Remarks")[0] for word in words)
    assert "\x1b" not in text


def test_a_run_shows_earlier_jobs_only_where_they_rank_beside_its_own(tmp_path):
    for name, protocol in (("mine", "a"), ("rival", "a"), ("stranger", "b")):
        add_job(tmp_path, name, 4.0, 0.1, job=name, tables={}, protocol=protocol)
    write_job(tmp_path, "broken", {"status": "failed", "label": "broken"}, {}, {})
    rebuild(tmp_path)
    results = kvlab.load(tmp_path)
    text = summary_text(results.rankings, results.failures, {"mine"})
    assert re.findall("mine|rival|stranger|broken|2 jobs", text) == ["mine", "rival", "2 jobs"]


def test_generated_code_keeps_its_lines_and_indents(tmp_path):
    start = "\n" * 20 + "def f():\n\treturn "
    pair = {"window": 0, "same_text": False, "first_difference": 3, "prompt": "", "text_ref": start + "1"}
    add_job(tmp_path, "a", 4.0, 0.1, tables={"generations": pd.DataFrame([pair | {"text": start + "2"}])})
    assert re.search(r"\ndef f\(\): +\| def f\(\):\n    return 1 +\|     return 2$", text_of(tmp_path))


def test_jobs_that_measure_no_error_are_listed_unranked(tmp_path):
    write_job(tmp_path, "a", {"status": "ok", "label": "speed", "runner": "bench"}, {}, {})
    assert text_of(tmp_path).split() == ["label", "runner", "speed", "bench"]


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.0, "0"), (0.0082249, "0.00822"), (0.09996, "0.100"), (1234.5, "1234"), (3.21e-6, "3.21e-6"), (None, "")],
)
def test_numbers_have_three_figures(value, text):
    assert number(value) == text


def test_an_engines_flags_are_listed_below_the_table(tmp_path):
    add_job(tmp_path, "long " * 40, 8.5, 0.001, job="a", runs_on="llama.cpp", engine_flags="-ctk q8_0 -ctv q8_0")
    add_job(tmp_path, "plain", 6.0, 0.01)
    add_job(tmp_path, "last", 4.0, 0.1, runs_on="vLLM", engine_flags="--kv-cache-dtype <nvfp4>")
    text = text_of(tmp_path)
    table, flags = text.split("\n\nEngine flags:\n")
    assert "-ctk" not in table
    assert re.match(r"  long .*long: -ctk q8_0 -ctv q8_0\n  last: --kv-cache-dtype <nvfp4>", flags, re.DOTALL)
    assert re.search(r">last<small><code>--kv-cache-dtype &lt;nvfp4&gt;", kvlab.load(tmp_path)._repr_html_())


def test_a_searchs_many_columns_leave_room_for_its_labels(tmp_path):
    found = {"schedule": "sink=1 recent=2 page_size=8", "table_bytes": 17_800_000}
    add_job(tmp_path, "search bits=1.25", 1.2, 0.00449, task_score=0.943, task_score_ref=0.964, **found)
    add_job(tmp_path, "llamacpp q4_0/q4_0", 4.5, 0.0479, schedule="sink=0 recent=0 seal=token", runs_on="llama.cpp")
    assert re.search(r"^1 \* search bits=1\.25 ", text_of(tmp_path), re.MULTILINE)
