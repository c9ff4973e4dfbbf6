from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import kvlab
from kvlab.results.migration import migrated
from kvlab.results.tables import read_table

ROOT = Path(__file__).parents[2]
FOLDERS = "results/*", "tests/fixtures/results/*", "tests/fixtures/releases/*/*"
STORED = sorted(path for folders in FOLDERS for path in ROOT.glob(f"{folders}/summary.parquet"))


@pytest.mark.parametrize(
    ("label", "runner", "overrides", "method"),
    [
        ("m0 bits=2 group_size=16 model=gpt2 data.window=512", "evaluate", "", "m0 group_size=16"),
        ("tasks q4_0 names=[a, b] snapkv keep=0.25", "tasks", "'tasks.names=[a, b]'", "q4_0 snapkv"),
        ("tasks turboquant seed=1 seed=2", "tasks", "policy.seed=1 tasks.seed=2", "turboquant"),
        ("SnapKV evict.budget=64 k_bits=2 inner.bits=3 tasks.samples=4", "tasks", "tasks.samples=4", "SnapKV"),
        ("search bits=2.5 menu=[q4_0]", "search", "search.bits=2.5 search.menu=[q4_0]", "search menu=[q4_0]"),
        ("prefix task_samples=14 bits=0.16 rivals=false", "prefix", "", "prefix"),
        ("policy=kivi policy.bits=4 (best preset for kl=0.01 space=vllm)", "search", "", "policy=kivi"),
        ("lossless (beside bits=0.22)", "prefix", "", "lossless"),
        ("TurboQuant 4-bit with QJL", "evaluate", "", "TurboQuant with QJL"),
        ("4-bit keys and 2-bit values", "evaluate", "", "4-bit keys and 2-bit values"),
        ("bits=2", "evaluate", "", "bits=2"),
    ],
)
def test_the_default_method_is_the_label_less_size_and_protocol(label, runner, overrides, method):
    summary = pa.table({"job": ["a"], "label": [label], "runner": [runner], "overrides": [overrides]})
    assert migrated(summary)["method"].to_pylist() == [method]


def test_results_that_were_stored_without_a_method_get_one():
    old = kvlab.load(ROOT / "tests/fixtures/results/methods")
    assert {"KIVI", "KVQuant"} < set(old.table("summary", ["method"])["method"])
    assert kvlab.load(ROOT / "tests/fixtures/results/v1").at_bits(8)["method"].str.len().min() > 0


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parent.name)
def test_a_stored_summary_gains_its_identity_once_and_loses_no_value(path):
    stored = read_table(path)
    once = migrated(stored)
    for before, after in zip(stored.to_pylist(), once.to_pylist(), strict=True):
        assert all(after[name] == value for name, value in before.items() if pd.notna(value) and value != "")
        assert after["method"]
        if before.get("label_parts"):  # it was written with its identity, in which a prefix fit has no policy
            assert after["policy_hash"] == before["policy_hash"]
        else:
            assert after["policy_hash"]
    assert migrated(once).to_pandas().equals(once.to_pandas())


def test_the_schedule_and_the_calibration_are_read_from_an_old_rows_text():
    row = {"job": "a", "label": "lossless (beside bits=0.22)", "overrides": "calibration.mix=false"}
    row["schedule"] = "sink=4 recent=K:8 V:0 page_size=16 evict=snapkv(keep=0.25, window=16)"
    (found,) = migrated(pa.Table.from_pylist([row])).to_pylist()
    assert (found["method"], found["calibration"]) == ("lossless", "calibration.mix=false")
    assert found["ages"].splitlines() == ["sink=4", "recent=K:8 V:0", "page_size=16"]
    assert found["eviction"] == "snapkv(keep, window=16)"
