"""No codec or runner needs float64 on the device."""

from contextlib import suppress

import pytest
import torch

import kvlab
from kvlab.codecs.probes import fitted, random_pages, usual_sites
from kvlab.codecs.specs import build_codec
from kvlab.jobs.job import Runner
from kvlab.models.backend import Backend
from kvlab.models.loading.source import ModelSource
from kvlab.plugins import named_classes
from tests.codecs.test_contract import SPECS, on
from tests.formats.checkpoints.models import save_fp8, tiny
from tests.mps import MPS, PretendMPS
from tests.runners.test_weights import saved

TINY = "model=tiny data.window=64 data.windows=1"
SUITE = "suite.short=192 suite.short_contexts=1 suite.long=320 suite.long_contexts=1 suite.new_tokens=2"
RUNNERS = {
    "evaluate": f"{TINY} policy=kvquant calibration.windows=1",
    "capture": TINY,
    "explain": "model=tiny policy=turboquant",
    "plan": f"{TINY} plan.gpu=apple plan.engines=[llamacpp] plan.options=[q8_0] plan.measure=kl",
    "sensitivity": f"{TINY} sensitivity.codecs=[turboquant] sensitivity.direct=true",
    "search": f"{TINY} search.bits=4 search.ages=1 search.presets=[] calibration.windows=2 search.task_samples=1",
    "tasks": "model=tiny tasks.names=[niah_multikey_2] tasks.lengths=[384] tasks.samples=1 tasks.questions=2",
    "prefix": f"{TINY} prefix.bits=2 prefix.task_samples=1 prefix.presets=[]",
    "suite": f"{TINY} {SUITE}",
    "shortlist": f"{TINY} shortlist.recent=8",
    "generate": f"{TINY} generate.new_tokens=3 mode=transform_entropy policy.page_size=16 calibration.windows=1",
    "retrieval": "model=tiny retrieval.lengths=[384] retrieval.depths=[0.5] retrieval.tasks=[passkey]",
    "bench": f"{TINY} bench.parts=[codecs,stages] bench.repeats=1 bench.codecs=[q4_0] bench.values=4096",
    "weights": "model=hf model.name=rounded weights.reference=original data.window=64 data.windows=1",
}


def test_the_stand_in_tells_the_device_from_the_cpu():
    with PretendMPS():
        x = torch.ones(2).to(MPS) + 1
        assert (x.device, x.cpu().double().device.type) == (MPS, "cpu")
        for widen in (x.double, lambda: x.sum(dtype=torch.float64), lambda: x.cpu().double().to(x.device)):
            with pytest.raises(TypeError, match="MPS has no"):
                widen()


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_codec_gives_the_cpus_error(spec):
    codec = build_codec(spec)
    site = usual_sites(codec)[0]
    x = random_pages(site)
    expected = (codec.round_trip(x, fitted(codec, site)).values - x).norm().item()
    with PretendMPS():
        site = fitted(codec, on(MPS, site))
        for y in (codec.round_trip(x.to(MPS), site).values, codec.decode(codec.encode(x.to(MPS), site), site)):
            assert y.device == MPS
            assert (y.cpu() - x).norm().item() == pytest.approx(expected, rel=0.01)


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("runner", sorted(named_classes("kvlab.runners", Runner).keys() - {"report"}))
def test_a_runner_finishes(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**33)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    if runner == "weights":
        saved(tiny("llama"), tmp_path / "original")
        save_fp8(tiny("llama"), saved(tiny("llama"), tmp_path / "rounded"))
        load = ModelSource.load  # transformers would ask the real device for its memory
        monkeypatch.setattr(ModelSource, "load", lambda self, _, length: load(self, Backend("cpu"), length).to(MPS))
    with PretendMPS() as device, suppress(kvlab.JobError):  # so little text may miss a budget
        kvlab.run(f"runner={runner}", *RUNNERS[runner].split(), "backend=mps", "out=out")
    assert set(kvlab.load("out").summary["status"]) == {"ok"}
    assert device.made or runner == "explain"
