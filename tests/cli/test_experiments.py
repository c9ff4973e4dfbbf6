import pytest

import kvlab
from kvlab.config.catalogue import options
from kvlab.config.compose import Composer
from kvlab.config.sweep import expand

TEXT = ("model=tiny", "data.window=256", "data.windows=1")
# What keeps an experiment small, where that is not TEXT.
SMALL = {
    "retrieval": ("model=tiny", "retrieval.lengths=[400]"),
    "generate": (*TEXT, "generate.new_tokens=4"),
    "eviction": ("model=tiny", "tasks.samples=1", "tasks.questions=1", "tasks.lengths=[400]"),
    "matched_schedule": (
        "model=tiny",
        "data.window=320",
        "data.windows=1",
        "calibration.windows=1",
        "measures=[logits]",
    ),
    "mla": TEXT[1:],
    "suite": (
        *TEXT,
        *("calibration.window=128", "calibration.windows=2", "suite.new_tokens=2"),
        *("suite.short=192", "suite.short_contexts=1", "suite.long=256", "suite.long_contexts=1"),
    ),
    "gpu_bench": (*TEXT[:2], "backend=cpu", "bench.parts=[stages]", "bench.repeats=1", "cache.tensors=device"),
}


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("name", [name for name in options("experiment") if name != "suite_full"])  # the suite, larger
def test_an_experiment_composes_as_it_is_and_runs_on_a_tiny_model(cli, name):
    jobs = expand(Composer(), [f"+experiment={name}"], multirun=False)
    shallow = ["select.dense_layers=1"] * any(job.settings.policy.select for job in jobs)  # the model has two layers
    code, printed = cli(f"+experiment={name}", *SMALL.get(name, TEXT), *shallow, "out=run")
    assert code == 0, printed
    summary = kvlab.load("run").summary
    assert len(summary) >= len(jobs)
    assert not summary.duplicated(["label", "part"]).any()
    assert set(summary["status"]) == {"ok"}
    measured = summary[summary["runner"] == "evaluate"]
    assert (measured["kl"] > 0).all()
