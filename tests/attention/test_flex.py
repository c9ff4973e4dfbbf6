"""FlexAttention equals the plain path. Uncompiled it ignores the lists of blocks, so those are checked apart."""

import random

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import kvlab
from kvlab.attention import choice, flex
from kvlab.attention.readers import OnePassReader, read_exact
from kvlab.attention.visibility import AgeRange
from kvlab.errors import JobError
from kvlab.layout import Reach
from kvlab.models.backend import Backend
from kvlab.models.loading.tiny import tiny_model
from kvlab.policies.schedule import Schedule
from tests.devices import CASES, Layered

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
PAGED = "mode=m0 mode.bits=8 policy.sink=4 policy.recent=16 policy.page_size=8"


@pytest.fixture
def calls(monkeypatch):
    shapes, kernel = [], flex._kernel
    monkeypatch.setattr(flex, "_kernel", lambda kind: lambda q, *rest: shapes.append(q.shape) or kernel(kind)(q, *rest))
    return shapes


def listed(counts, blocks):
    """`[batch, query blocks, column blocks]`"""
    named = torch.arange(blocks.shape[-1]) < counts[..., None]
    return torch.zeros_like(named).scatter(-1, blocks.long(), named)[:, 0]


@pytest.mark.parametrize("seed", range(12))
def test_the_mask_and_its_lists_of_blocks_are_the_visibility_rule(seed):
    rng = random.Random(seed)
    schedule = Schedule(rng.choice([0, 4, 130]), rng.choice([16, 64, 200]), rng.choice(["page", "token"]))
    reach = rng.choice([Reach(), Reach(), Reach(50), Reach(400), Reach(300, chunked=True)])
    count, positions, young = rng.randrange(100, 900), (rng.choice([0, 333]), rng.randrange(200)), rng.randrange(150)
    ranges = [AgeRange(schedule, reach, *ages) for ages in ((young + 300, None), (young, young + 300), (None, young))]
    spans = [
        (ages, ages.span(min(positions) + 1)[0], ages.span(max(positions) + count)[1])
        for ages in (AgeRange(schedule, reach, sinks=True), *ranges)
    ]
    columns = tuple(own for own in spans if own[1] < own[2])
    mask = flex.block_mask(columns, positions, count, torch.device("cpu"))

    lengths, (rows, width) = torch.tensor(positions)[:, None] + torch.arange(1, count + 1), mask.seq_lengths
    dense = torch.cat([ages.mask(lengths, start, stop) for ages, start, stop in columns], -1)
    dense = torch.nn.functional.pad(dense, (0, width - dense.shape[2], 0, rows - count))
    assert torch.equal(create_mask(mask.mask_mod, 2, 1, rows, width, "cpu")[:, 0], dense)
    blocks = dense.view(2, -1, flex.BLOCK, width // flex.BLOCK, flex.BLOCK)
    some, every = blocks.any(4).any(2), blocks.all(4).all(2)
    assert torch.equal(listed(mask.full_kv_num_blocks, mask.full_kv_indices), every)
    assert torch.equal(listed(mask.kv_num_blocks, mask.kv_indices), some & ~every)


@pytest.mark.parametrize("case", ["uniform", "ages", "kivi-sliding", "llamacpp", "quarot-capped", "latent"])
def test_a_layer_equals_the_plain_path(case, calls, monkeypatch):
    monkeypatch.setattr(flex, "check_once", lambda *_: None)
    own = Layered(case, 400, "cpu")
    ours, theirs = (
        OnePassReader(own.plan, 0, None, way)(own.layer, *own.qkv, own.scoring) for way in ("flex", "plain")
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    assert len(calls) == 1


def test_a_latent_layer_in_bfloat16_passes_the_check(calls, monkeypatch):
    monkeypatch.setattr(choice, "_passed", set())
    own = Layered("latent", 100, "cpu", torch.bfloat16)
    assert read_exact(own.layer, *own.qkv, own.scoring, "flex").shape == (1, 4, 100, 32) and len(calls) == 2


def test_a_transformed_query_takes_a_call_of_its_own(calls, monkeypatch):
    monkeypatch.setitem(CASES, "split", ("policy=llamacpp policy.type_k=q4_0 policy.recent=40 policy.sink=3", "capped"))
    own = Layered("split", 400, "cpu")
    ours, theirs = (
        OnePassReader(own.plan, 0, None, way)(own.layer, *own.qkv, own.scoring) for way in ("flex", "plain")
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    calls.clear()
    OnePassReader(own.plan, attention="flex")(own.layer, *own.qkv, own.scoring)
    assert len(calls) == 2  # the check is not repeated


@torch.no_grad()
def test_a_padded_batch_goes_on_through_a_live_cache_with_one_mask_for_all_layers(calls):
    model, logits = tiny_model("llama"), {}
    ids = torch.randint(256, (2, 90), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(90) >= torch.tensor([[0], [17]])).long()
    for attention in ("plain", "flex"):
        with kvlab.apply(model, PAGED, attention=attention):
            cache = model(ids[:, :60], attention_mask=mask[:, :60], use_cache=True).past_key_values
            flex.block_mask.cache_clear()
            calls.clear()
            logits[attention] = model(ids[:, 60:], attention_mask=mask, past_key_values=cache).logits
        assert len(calls) == 2 * (attention == "flex") == 2 * flex.block_mask.cache_info().misses
    # A last bit may flip the rounding of a later layer's key.
    torch.testing.assert_close(logits["flex"], logits["plain"], atol=2e-2, rtol=0)


def test_a_job_chooses_and_a_wrong_kernel_is_an_error_that_names_the_switch(calls, monkeypatch):
    own = Layered("uniform", 200, "cpu")
    read_exact(own.layer, *own.qkv, own.scoring)
    assert not calls
    monkeypatch.setattr(choice, "_passed", set())
    monkeypatch.setattr(
        flex, "_kernel", lambda _: lambda q, k, v, mask, scale, *rest: flex._flex(q, k, v, None, scale, *rest)
    )
    with Backend(attention="flex").configured(), pytest.raises(JobError, match=r"differs.*backend\.attention=plain"):
        read_exact(own.layer, *own.qkv, own.scoring)


def test_what_a_named_backend_cannot_do_is_refused_and_auto_leaves_it_to_the_plain_one(calls):
    for dtype, learns, message in ((torch.float64, False, "no float64"), (torch.bfloat16, True, "no gradients")):
        own = Layered("quarot-capped", 1100, "meta", dtype)
        own.qkv[0].requires_grad_(learns)
        with pytest.raises(kvlab.InputError, match=message):
            read_exact(own.layer, *own.qkv, own.scoring, "flex")
        assert read_exact(own.layer, *own.qkv, own.scoring).requires_grad == learns and not calls
    with pytest.raises(kvlab.InputError, match="Did you mean 'flex'"):
        kvlab.PagedCache(tiny_model(), "kivi", attention="flexx")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("case", ["uniform", "kivi-sliding", "quarot-capped", "latent"])
def test_the_compiled_kernel_equals_the_plain_path(case, dtype, error):
    own = Layered(case, 1300, "cuda", dtype)
    ours, theirs = (
        OnePassReader(own.plan, 0, None, way)(own.layer, *own.qkv, own.scoring) for way in ("flex", "plain")
    )
    assert (ours - theirs).float().norm() <= error * theirs.float().norm()
