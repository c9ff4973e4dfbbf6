"""What a fit spends its bits on, groups of layers, and the offsets of spans."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import kvlab
from kvlab.layout import Layer
from kvlab.models.loading.tiny import tiny_config
from kvlab.prefix.fit import CalibrationPrefix, fit
from kvlab.prefix.offsets import SPAN
from kvlab.prefix.packer import Packer, Prefix
from kvlab.prefix.tables import Origin
from kvlab.reference.kept import SpillFile
from tests.hf.oracle import tokens
from tests.prefix.fitted import error, fit_codec, fitted, held, run

IDS = tokens(2 * SPAN + 20)
LAYERS, LENGTH = (Layer(0, 1, 8, 8),), 1000


def noise(keys=1, values=1):
    """A prefix of one layer, whose keys and values are random and of these sizes."""
    return Prefix(torch.zeros(LENGTH).long(), [tuple(size * torch.randn(1, LENGTH, 8) for size in (keys, values))])


def errors_after_fit(*samples):
    """Each token's squared errors in new keys and values. A sample is its gradients and its weight of copying."""
    torch.manual_seed(0)
    embeddings = torch.randn(1, 4)
    kept = [CalibrationPrefix.of(LAYERS, noise(), losses, SpillFile(), weight) for losses, weight in samples]
    packer, exact = Packer(fit(Origin(LAYERS, "embeddings"), embeddings, kept, 0.1), embeddings), noise()
    pairs = zip(packer.unpack(packer.pack(exact)).layers[0], exact.layers[0], strict=True)
    return [(ours - x)[0].square().mean(1) for ours, x in pairs]


def test_channels_that_only_a_few_copied_tokens_need_are_kept_finely():
    torch.manual_seed(1)
    copied = torch.arange(LENGTH)[:, None] % 20 == 0
    keys, values = errors_after_fit(([noise(keys=1, values=0), noise(keys=0, values=copied)], 1))
    assert values.mean() < 1.5 * keys.mean()  # the losses count alike, though one reaches only a token in 20


def test_copying_counts_for_more_where_it_has_more_weight():
    torch.manual_seed(1)
    keys, values = errors_after_fit(([noise(), noise(values=0)], 1), ([noise(), noise(keys=0)], 3))
    assert values.mean() < 0.5 * keys.mean()


def test_the_last_tokens_are_kept_more_finely_than_the_fit_alone_would():
    torch.manual_seed(1)
    keys, _ = errors_after_fit(([noise()], 1), ([noise()], 1))
    assert keys[-20:].mean() < 0.5 * keys[:-55].mean()


def test_layers_that_hold_the_same_tokens_are_coded_in_groups(tmp_path, monkeypatch):
    monkeypatch.setattr("kvlab.prefix.fit._TOKENS_A_CHANNEL", 1)
    monkeypatch.setattr("kvlab.prefix.fit._WIDEST_GROUP", 128)
    kinds = ["full_attention"] * 3 + ["sliding_attention"] * 2 + ["full_attention"]
    config = tiny_config("gemma2")
    config.update({"num_hidden_layers": 6, "layer_types": kinds, "head_dim": 16, "sliding_window": 200})
    torch.manual_seed(0)
    hf = AutoModelForCausalLM.from_config(config).eval()
    codec = kvlab.PrefixCodec.load(fit_codec(hf, tmp_path / "codec", 2e-5), hf)
    assert codec.packer.tables.members == [range(2), range(2, 3), range(3, 5), range(5, 6)]
    cache = codec.unpack(codec.pack(run(hf, IDS[:, :100])[1], IDS[:, :100]))[0]
    unpacked = codec.unpack(codec.pack(run(hf, IDS[:, 100:], cache)[1], IDS))[0]
    assert max(map(error, held(unpacked), held(run(hf, IDS)[1]))) < 0.05


def test_an_offset_takes_away_the_error_that_a_span_shares():
    hf, codec, _ = fitted()
    tables, exact = codec.packer.tables, run(hf, IDS)[1]
    held(exact)[-1][:, :, SPAN:] += 0.05 * held(exact)[-1].std()  # as a change of topic would
    packer = Packer(replace(tables, offsets=()), codec.packer.embeddings)
    with_offsets, without = (
        (held(own.unpack(own.pack(exact, IDS))[0])[-1] - held(exact)[-1]).split(SPAN, 2)
        for own in (codec, kvlab.PrefixCodec(packer, hf.config, {}))
    )
    assert with_offsets[1].mean(2).norm() < 0.7 * without[1].mean(2).norm()
    assert torch.equal(with_offsets[2], without[2])  # an unfinished span has none


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_an_offset_never_changes_a_token_that_keeps_its_codes(family):
    hf, codec, _ = fitted(family, 0.0056)
    known = SPAN + 100
    data = codec.pack(run(hf, IDS[:, :known])[1], IDS[:, :known])
    cache = run(hf, IDS[:, known:], codec.unpack(data)[0])[1]
    before, after = (held(codec.unpack(x)[0])[-1] for x in (data, codec.pack(cache, IDS, recode=False)))
    torch.testing.assert_close(after[:, :, :known], before, atol=1e-5, rtol=0)
