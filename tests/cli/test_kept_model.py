import weakref
from itertools import count

import pytest
import torch

import kvlab
from kvlab.models.loading.source import ModelSource
from tests.models.test_dtype import saved


@pytest.mark.usefixtures("no_plots")
def test_run_keeps_one_model_and_never_a_stale_one(tmp_path, monkeypatch):
    loaded, load, calls = [], ModelSource.load, count()

    def watched(*arguments):
        assert all(each() is None for each in loaded)
        loaded.append(weakref.ref(model := load(*arguments)))
        return model

    def run(*words):
        small = "data.window=64", "data.windows=1", "measures=[logits]", "yardstick=false"
        results = kvlab.run("model=hf", f"model.name={folder}", *small, *words, f"out={tmp_path / str(next(calls))}")
        return results.summary["ppl_ref"].item()

    monkeypatch.setattr(ModelSource, "load", watched)
    folder = saved(tmp_path / "model", torch.float32)
    first = run()
    with pytest.raises(kvlab.InputError):
        run("mode.bits=99")
    assert run("mode=q8_0") == first and len(loaded) == 1
    saved(tmp_path / "model", torch.float32, seed=1)
    assert run() != first and len(loaded) == 2
    run("backend.dtype=bfloat16")
    assert len(loaded) == 3 and loaded[-1]() is not None
    kvlab.free_model()
    assert loaded[-1]() is None
