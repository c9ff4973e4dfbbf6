import pytest
import torch

from kvlab.attention.readers import read_exact
from kvlab.models.linears import fast_linears, fixed_weights
from kvlab.models.loading.tiny import FAMILIES, tiny_model
from kvlab.models.model import Model
from kvlab.numerics import matmul
from kvlab.numerics.matmul import linear


@pytest.mark.parametrize("openblas", [False, True])
@pytest.mark.parametrize("layout", ["rows", "columns", "gaps"])
def test_linear_is_a_float32_product_for_any_strides(layout, openblas, monkeypatch):
    if openblas:
        for name, value in {"_USABLE": False, "AVX2": True, "_FEWEST_WEIGHTS": 0, "_THREAD_PRODUCTS": 0}.items():
            monkeypatch.setattr(f"kvlab.numerics.matmul.{name}", value)
    generator = torch.Generator().manual_seed(0)
    x, wide, bias = (torch.randn(shape, generator=generator) for shape in ((70, 3, 256), (256, 256), (400,)))
    weight = {"rows": wide[:200, :128].clone(), "columns": wide[:128, :200].clone().T, "gaps": wide[:200, :128]}[layout]
    x, bias = x.transpose(0, 1)[..., ::2], bias[::2]
    expected = x.double() @ weight.double().T + bias
    torch.testing.assert_close(linear(x, weight, bias).double(), expected, atol=1e-4, rtol=0)


def test_gradients_still_flow():
    x, weight = torch.ones(256, 128, requires_grad=True), torch.ones(128, 128)
    linear(x, weight).sum().backward()
    assert (x.grad == 128).all()


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_model_gives_its_stock_logits_and_is_left_as_it_was(family):
    hf = tiny_model(family).requires_grad_(False)
    model, ids = Model(hf), torch.randint(256, (1, 600), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(model.logits(model.hidden(ids, read_exact)), hf(ids).logits, atol=1e-3, rtol=0)
    with pytest.raises(KeyError), fast_linears(hf), fast_linears(hf):
        raise KeyError
    assert not any("forward" in vars(module) for module in hf.modules())


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "deepseek_v3"])
def test_fixed_weights_change_no_logit_and_may_be_edited_afterwards(family):
    hf = tiny_model(family).requires_grad_(False)
    model, ids = Model(hf), torch.randint(256, (1, 600), generator=torch.Generator().manual_seed(0))

    def logits():
        with model.in_bfloat16():
            rounded = model.hidden(ids, read_exact)
        return model.logits(model.hidden(ids, read_exact)), rounded

    before = logits()
    with fixed_weights(hf):
        torch.testing.assert_close(logits(), before)
    for weight in hf.parameters():
        weight.data.mul_(0.5)
    torch.testing.assert_close(logits()[0], hf(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.skipif(not matmul._USABLE, reason="oneDNN serves only with AVX-512")
def test_only_weights_within_the_room_are_read_from_copies(monkeypatch):
    x, large, first, second = torch.ones(256, 128), torch.ones(256, 128), torch.ones(128, 128), torch.ones(128, 128)
    monkeypatch.setattr(matmul, "_LAID_OUT_BYTES", first.nbytes)
    with matmul.unchanging([large, first, second]):
        assert [float(linear(x, weight.zero_()).max()) for weight in (large, first, second)] == [0, 128, 0]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 3e-3)])
def test_a_product_in_blocks_of_outputs_is_the_product(dtype, error, monkeypatch):
    monkeypatch.setattr("kvlab.models.linears.AVX2", True)
    monkeypatch.setattr("kvlab.numerics.matmul.AVX2", False)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(24, 16500, dtype=dtype).requires_grad_(False), torch.randn(2, 20, 24, dtype=dtype)
    with fast_linears(layer):
        y = layer(x)
    expected = layer.double()(x.double())
    assert y.dtype == dtype
    assert (y - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_leaving_out_the_first_tokens_after_the_last_attention_changes_no_other(family):
    model = Model(tiny_model(family).requires_grad_(False))
    ids = torch.randint(256, (2, 200), generator=torch.Generator().manual_seed(0))
    whole, later = (model.hidden(ids, read_exact, first) for first in (0, 130))
    torch.testing.assert_close(later[:, 130:], whole[:, 130:])
    assert later.isfinite().all()
    assert torch.equal(later, whole) == (family == "lfm2")  # whose convolutions mix tokens too
