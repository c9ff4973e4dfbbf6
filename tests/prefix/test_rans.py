import importlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import kvlab
from kvlab.prefix import rans
from kvlab.prefix.fit import _prior
from tests.devices import KERNEL_DEVICE

TOKENS = 300


def example(seed, held=(TOKENS, 40, 0, TOKENS), outliers=True):
    rng = np.random.default_rng(seed)
    sides = rans.whole_shares(*[np.tile(np.arange(rans.SYMBOLS) < rans.LEVELS, (2 * len(held), 1))] * 2)
    bases = [np.sort(rng.integers(-30, 0, 50))[::-1].astype(np.int16) for _ in held]
    coder, blocks = rans.Coder(np.concatenate([rans.frequencies(_prior()), sides]), bases), []
    for base, count in zip(bases, held, strict=True):
        levels, gains = rng.integers(rans.LEVELS if outliers else 8, size=(2, count)).astype(np.int8)
        rows = rans.classes(base, levels, gains)
        codes = (rng.standard_t(8, rows.shape) * 0.75**0.5 * 2 ** ((rows - 12) / 4)).round()
        codes[rng.random(rows.shape) < 0.01 * outliers] = rng.choice([-32767, -128, -127, 60, 127, 128, 32767])
        blocks.append(rans.Block(*map(torch.from_numpy, (levels, gains, (codes * (rows >= 0)).astype(np.int16)))))
    return coder, blocks


def assert_same(ours, theirs, tokens=None):
    for a, b in zip(ours, theirs, strict=True):
        for name, x in vars(a).items():
            np.testing.assert_array_equal(x.cpu(), getattr(b, name)[..., :tokens])


@pytest.mark.parametrize("seed", range(4))
def test_symbols_come_back_exactly(seed):
    coder, blocks = example(seed)
    streams = coder.encode(blocks, TOKENS)
    assert len(streams.escapes)
    assert_same(coder.decode(streams, [len(block.levels) for block in blocks]), blocks)


def test_the_first_tokens_decode_alone():
    coder, blocks = example(0, [TOKENS] * 3)
    streams = coder.encode(blocks, TOKENS)
    assert_same(coder.decode(replace(streams, lengths=streams.lengths[:70]), [70] * 3), blocks, 70)


def test_a_stream_takes_its_code_length_and_at_most_32_bits_more():
    coder, blocks = example(1, [TOKENS] * 4, outliers=False)
    ideal = 0
    for base, block in zip(coder.bases, blocks, strict=True):
        levels, gains, codes = block.arrays()
        rows = rans.classes(base, levels, gains)
        counts = coder.counts[rows, rans.symbols(codes)][rows >= 0]
        ideal += 8 * TOKENS - np.log2(counts.clip(1) / 4096).sum()
    assert ideal < 16 * len(coder.encode(blocks, TOKENS).words) < ideal + 32 * TOKENS


def test_a_changed_word_is_found_out():
    coder, blocks = example(2)
    streams = coder.encode(blocks, TOKENS)
    streams.words[100] ^= 0x5555
    with pytest.raises(kvlab.InputError, match="do not decode"):
        coder.decode(streams, [len(block.levels) for block in blocks])


@pytest.mark.triton
@pytest.mark.parametrize("device", [KERNEL_DEVICE])
def test_the_triton_decoder_gives_the_same_symbols(device):
    decode, held = importlib.import_module("kvlab.prefix.rans_triton").decode, [40, 7, 0, 40]
    coder, blocks = example(3, held)
    streams = coder.encode(blocks, 40)
    assert_same(decode(coder, streams, held, torch.device(device)), blocks)
    streams.words[30] ^= 0x5555
    with pytest.raises(kvlab.InputError, match="do not decode"):
        decode(coder, streams, held, torch.device(device))
