"""CUDA against the CPU, from one layer to a whole run. Each codec alone is compared in codecs/test_contract.py."""

import pandas as pd
import pytest
import torch

import kvlab
from kvlab.models.loading.tiny import FAMILIES, tiny_model
from tests.devices import CASES, Layered
from tests.tiny import TINY

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_plots")]


@pytest.mark.parametrize("case", CASES)
def test_a_layer_agrees_with_the_cpu(case):
    """In float64 the last bits are too small to flip a rounding, so every figure must agree."""
    *expected, expected_pages = Layered(case, 1300, "cpu", torch.float64).run()
    *results, pages = Layered(case, 1300, "cuda", torch.float64).run()
    assert all(result.is_cuda for result in results)
    torch.testing.assert_close(results, expected, atol=1e-6, rtol=1e-6, check_device=False)
    pd.testing.assert_frame_equal(pages.frame(0), expected_pages.frame(0), rtol=1e-5)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("case", ["uniform", "kivi-sliding", "latent"])
def test_the_fused_kernels_agree_with_the_cpu(case, dtype, error):
    expected, results = (Layered(case, 1300, device, dtype).run()[:2] for device in ("cpu", "cuda"))
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.cpu().double() - theirs).norm() <= error * theirs.double().norm()


@pytest.mark.parametrize("case", CASES)
def test_a_layer_never_makes_the_host_wait(case, monkeypatch):
    """Except in M2's SVD, after which torch reads whether it converged. Of these cases only the ladders try M2."""
    layered = Layered(case, 1300, "cuda")
    layered.run()  # a codec may move its constants over once
    svd, excused = torch.linalg.svd, []

    def excused_svd(*args, **kwargs):
        excused.append(case)
        torch.cuda.set_sync_debug_mode("default")
        factors = svd(*args, **kwargs)
        torch.cuda.set_sync_debug_mode("error")
        return factors

    monkeypatch.setattr(torch.linalg, "svd", excused_svd)
    torch.cuda.set_sync_debug_mode("error")
    try:
        drift = layered.run()[2]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert drift.isfinite().all()
    assert len(excused) == (2 if case == "ladders" else 0)  # `run` stores the keys twice


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_agrees_with_the_cpu(tmp_path, family):
    options = *TINY, f"model.family={family}", "policy.page_size=8", "backend.batch_size=2"
    cpu, cuda = (
        kvlab.run(*options, f"backend={device}", f"out={tmp_path / device}").summary.iloc[0]
        for device in ("cpu", "cuda")
    )
    assert cuda["backend"].startswith("cuda")
    # TF32 would move the reference by more than this.
    assert cuda["ppl_ref"] == pytest.approx(cpu["ppl_ref"], rel=2e-5)
    assert cuda["bits_per_value"] == cpu["bits_per_value"]
    # In float32 a last bit can flip a rounding, so only the means agree.
    for column, share in (("quant_error", 0.01), ("attention_error", 0.02), ("kl", 0.1)):
        assert cuda[column] == pytest.approx(cpu[column], rel=share)


def test_a_search_agrees_with_the_cpu(tmp_path):
    options = "runner=search", "model=tiny", "data.window=136", "data.windows=2", "calibration.windows=8"
    options += "search.bits=4", "search.check_tasks=false", 'search.presets=["policy=kvquant"]'
    cpu, cuda = (
        kvlab.run(*options, f"backend={device}", f"out={tmp_path / device}").summary.set_index("role")
        for device in ("cpu", "cuda")
    )
    assert cuda.loc["found", "predicted_bits"] <= 4
    for column, share in (("bits_per_value", 0.03), ("kl", 0.3)):  # a near tie may go to another design
        assert cuda[column].to_dict() == pytest.approx(cpu[column].to_dict(), rel=share)


def test_the_bench_runs(tmp_path):
    options = "bench.parts=[codecs,stages,decoding]", "bench.repeats=1", "bench.values=65536", "backend=cuda"
    kvlab.run("runner=bench", *TINY, *options, f"out={tmp_path}")
    table = pd.read_parquet(tmp_path / "bench.parquet")
    assert (table["seconds"] > 0).all() and (table["peak_bytes"] > 0).all()


@pytest.mark.parametrize("policy", ["mode=m0 policy.sink=4 policy.recent=128", "mode=q4_0 policy.seal=token"])
@torch.no_grad()
def test_the_fast_backends_agree_with_the_plain_one_and_no_step_makes_the_host_wait(policy):
    model, logits = tiny_model("llama", dtype=torch.bfloat16).cuda(), {}
    ids = torch.randint(256, (8, 1300), generator=torch.Generator().manual_seed(0)).cuda()
    for attention in ("plain", "auto"):
        cache = kvlab.PagedCache(model, policy, attention=attention)
        for piece in (ids[:, :1200], ids[:, 1200:1201]):  # the checks wait, once
            model(piece, past_key_values=cache)
        torch.cuda.set_sync_debug_mode("error" if attention == "auto" else "default")
        try:
            steps = [model(token, past_key_values=cache).logits for token in ids[:, 1201:].split(1, 1)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        logits[attention] = torch.cat(steps, 1).float()
    # The last layer's keys differ in their last bits, which flips some of their 4-bit codes.
    assert (logits["auto"] - logits["plain"]).norm() <= 0.15 * logits["plain"].norm()
