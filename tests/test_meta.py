"""The GPU path without a GPU. A `meta` tensor has no values, so whatever would wait for one fails."""

import pytest
import torch

from kvlab.attention.readers import OnePassReader
from kvlab.cache.accounting import Ledger
from kvlab.config.compose import compose_policy
from kvlab.measure.logits import drift_figures
from kvlab.models.loading.tiny import tiny_model
from kvlab.models.model import Model
from kvlab.policies.plan import make_plan
from tests.devices import CASES, Layered, Watch


@pytest.mark.parametrize("case", CASES)
def test_a_layer_stays_on_its_device_and_more_pages_take_no_more_operations(case):
    counts = []
    for tokens in (640, 1024):
        layered = Layered(case, tokens, "meta")
        layered.run()  # a codec may move its constants over once
        with Watch() as watch:
            *results, _ = layered.run()
        assert {result.device.type for result in results} == {"meta"}
        assert (watch.mixed, watch.waits) == ([], [])
        counts.append(watch.count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_goes_from_ids_to_drift_on_the_device(dtype):
    model = Model(tiny_model("llama", dtype=dtype).requires_grad_(False))
    model.hf.to("meta")
    plan = make_plan(compose_policy(["policy=kivi"]), model.layout)
    ids = torch.zeros(2, 300, dtype=torch.long, device="meta")
    with Watch() as watch:
        with model.reading(OnePassReader(plan, ledger=Ledger(plan))) as arguments:
            hidden = model.hf.base_model(input_ids=ids, **arguments).last_hidden_state
        figures = drift_figures(hidden[0], hidden[1], torch.zeros(300, dtype=torch.long), model.logits, model.logits)
    assert (figures.device.type, figures.shape, figures.dtype) == ("meta", (5, 300), torch.float32)
    assert (watch.mixed, watch.waits) == ([], [])


def test_the_watch_sees_a_stray_tensor_and_a_blocking_copy():
    x = torch.empty(4, device="meta")
    with Watch() as watch:
        x[torch.arange(2)] + torch.ones(2).to("meta")
    assert (watch.mixed, watch.waits) == ([torch.ops.aten.index.Tensor], [(2,)])
