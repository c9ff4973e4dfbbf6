"""Files as each released format version wrote them. Add to them; never write them again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import kvlab
from kvlab.models.loading.tiny import tiny_model

FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = [pytest.mark.usefixtures("no_plots"), pytest.mark.parametrize("version", ["v1"])]


def whole_number_model(family):
    """Weights from integer arithmetic, as random floats may differ in their last bit between processors."""
    hf = tiny_model(family).requires_grad_(False)
    for number, weight in enumerate(hf.parameters()):
        codes = (torch.arange(weight.numel()) + number).square() * 7919 % 251 - 125
        weight.copy_(codes.view_as(weight) / 512)
    return hf


def assert_whole(results, folder):
    for name in ("summary", "pages", "attention", "tokens"):
        stored = pd.read_parquet(folder / f"{name}.parquet")
        opened = results.table(name)
        opened = opened[opened["job"].isin(stored["job"])].reset_index(drop=True)
        assert len(stored) > 0
        pd.testing.assert_frame_equal(opened[stored.columns], stored, check_dtype=False, check_categorical=False)


def test_results_open_whole(version):
    results = kvlab.load(FIXTURES / "results" / version)
    assert_whole(results, FIXTURES / "results" / version)
    assert results.config("rules")["policy"]["seed"] == 7


def test_a_result_folder_takes_new_jobs_and_loses_nothing(version, tmp_path):
    out = shutil.copytree(FIXTURES / "results" / version, tmp_path / "out")
    results = kvlab.run(f"trace={FIXTURES / 'traces' / version}", "mode=t3", "policy.page_size=8", f"out={out}")
    assert len(results.summary) == 4
    assert_whole(results, FIXTURES / "results" / version)


@pytest.mark.parametrize("name", ["rules", "calibrated"])
def test_a_trace_a_policy_and_its_tables_give_what_they_gave(version, name, tmp_path):
    files = f"trace={FIXTURES / 'traces' / version}", f"policy.path={FIXTURES / 'policies' / version / name}.yaml"
    (now,) = kvlab.run("policy=file", *files, f"out={tmp_path}").summary.to_dict("records")
    then = kvlab.load(FIXTURES / "results" / version).summary.set_index("label").loc[name]
    assert now["table_bytes"] == then["table_bytes"]
    # Another processor may flip a rounding.
    for column in ("bits_per_value", "quant_error", "attention_error"):
        assert now[column] == pytest.approx(then[column], rel=0.02)


@pytest.mark.parametrize("name", ["transform", "transform_keys", "transform_entropy", "transform_entropy_even"])
def test_transform_and_entropy_coded_bytes_decode_as_they_did(version, name):
    path = FIXTURES / "codecs" / version / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        about, tensors = json.loads(file.metadata()["fixture"]), load_file(path)
    parts, tables = (
        {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
        for prefix in ("parts/", "tables/")
    )
    site = kvlab.Site(
        tensors["positions"], **about["site"], tables=tables, rope=kvlab.Rope(tuple(about["frequencies"]))
    )
    # Another processor may add up in another order.
    torch.testing.assert_close(
        kvlab.Codec.from_spec(about["codec"]).decode(parts, site), tensors["decoded"], atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
@torch.no_grad()
def test_a_saved_cache_goes_on_as_it_did(version, family):
    hf, folder = whole_number_model(family), FIXTURES / "caches" / version
    cache = kvlab.PagedCache.load(folder / f"{family}.safetensors", hf)
    then = load_file(folder / "next.safetensors")
    logits = hf(then["ids"][:, -1:], attention_mask=then["ids"] != 256, cache=cache).logits
    torch.testing.assert_close(logits, then[family], atol=1e-3, rtol=0)
