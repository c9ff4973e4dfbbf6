import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import kvlab
from kvlab.codecs.base import Sample, Site
from kvlab.codecs.transform.entropy import TransformEntropy
from kvlab.codecs.transform.fixed_rate import Transform
from kvlab.numerics.entropy import CLASSES, UNIT_CLASS, PageCoder
from kvlab.numerics.rope import Rope

PAGES, HEADS, TOKENS, CHANNELS = 128, 2, 32, 32
WIDTH = HEADS * CHANNELS


def source(seed, rope=None):
    """Correlated Gaussian pages with uneven gradients, their site, and the ideal coefficients' variances."""
    fixed, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    mix = torch.logspace(0, -1, WIDTH)[:, None] * torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=fixed))[0]
    sensitivity = torch.logspace(0.5, -0.5, WIDTH)
    x, g = torch.randn(2, PAGES, TOKENS, WIDTH, generator=own)
    x, g = (part.unflatten(-1, (HEADS, CHANNELS)).transpose(1, 2) for part in (x @ mix + 5, g * sensitivity))
    site = Site.of(x, rope=rope or Rope())
    x, g = (site.rope.apply(part, site.positions) for part in (x, g))
    return x, g, site, torch.linalg.svdvals(mix * sensitivity).square()


def measure(codec, make=source):
    """Bits and gradient-weighted squared error per value, on pages that the codec was not fitted to."""
    x, g, site, _ = make(1)
    site = replace(site, tables=codec.fit(Sample(x, g), site))
    x, g, _, _ = make(2)
    coded = codec.round_trip(x, site)
    bits = 8 * (coded.payload_bytes + coded.metadata_bytes).sum() / x.numel()
    return float(bits), float(((coded.values - x) * g).sum((1, 3)).square().mean() / WIDTH)


@pytest.mark.parametrize(
    "codec",
    [
        Transform(bits=2.5, joint=False, max_width=64, escape_every=0),
        TransformEntropy(joint=False, max_width=64, adaptive=False),
    ],
)
def test_other_options_keep_the_contract(codec):
    kvlab.check_codec(codec, cases=1)


def test_the_entropy_form_has_the_error_of_its_step_at_nearly_the_ideal_rate():
    step = 0.05
    bits, error = measure(TransformEntropy(step=step, adaptive=False))
    ideal = float((2 * math.pi * math.e * source(1)[3] / step**2).log2().mean() / 2)
    assert error == pytest.approx(step**2 / 12, rel=0.08)
    assert ideal < bits < ideal + 0.12


def test_the_fixed_form_takes_its_bits_and_nears_an_even_quantizer_of_ideal_coefficients():
    bits, error = measure(Transform(bits=4, escape_every=0))
    # Max's even 4-bit quantizer errs by 0.01154 of the variance; the gain's byte is lost to the codes.
    ideal = float(source(1)[3].log().mean().exp()) * 0.01154 * 4 ** (8 / WIDTH)
    assert bits == 4
    assert error == pytest.approx(ideal, rel=0.25)


def test_rotated_keys_cost_no_more_than_unrotated_ones():
    rope = Rope(tuple(0.7**i for i in range(CHANNELS // 2)))
    codec = TransformEntropy(step=0.05)
    turned, still = measure(codec, lambda seed: source(seed, rope)), measure(codec)
    assert turned[0] + math.log2(turned[1] / still[1]) / 2 < still[0] + 0.02  # the rate at equal error


def test_tokens_that_are_foreseeably_heeded_get_finer_steps():
    def uneven(seed):
        x, g, site, variances = source(seed)
        sensitive = torch.rand(PAGES, 1, TOKENS, 1, generator=torch.Generator().manual_seed(seed)) < 0.1
        return x + sensitive, g * (0.1 + 3 * sensitive), site, variances

    plain, adaptive = (measure(TransformEntropy(step=0.05, adaptive=on), uneven) for on in (False, True))
    assert adaptive[0] < plain[0] - 0.5
    assert adaptive[1] < 1.2 * plain[1]


def test_an_escape_restores_a_coefficient_far_outside_its_range():
    x, g, site, _ = source(1)
    errors = []
    for codec in (Transform(bits=3, escape_every=0), Transform(bits=3)):
        own = replace(site, tables=codec.fit(Sample(x, g), site))
        y = codec.analyse(x, own)
        y[..., -1] = 20 * own.tables["spread"][0, 0]
        errors.append((codec.analyse(codec.round_trip(codec.synthesise(y, own), own).values, own) - y)[..., -1])
    assert errors[1].abs().max() < errors[0].abs().min() / 100


def test_tables_of_a_large_model_grow_with_the_block_and_not_the_layer():
    site = Site(torch.zeros(1, 1), 256, tuple(range(8)), kind="KV")
    assert Transform().blocks(site) == (4, 512)
    assert Transform(max_width=100).blocks(site) == (8, 256)


def test_any_number_survives_in_any_class():
    numbers = np.tile(np.array([0, 1, -2047, 2047, 2048, -2048, 3e38, -(2**24), np.nan], np.float32), CLASSES)
    classes = np.arange(CLASSES, dtype=np.uint8).repeat(9)[::-1].copy()
    coder = PageCoder(16)
    stream, side = coder.open(coder.write(np.array([0, 15], np.int32), numbers, classes), 2)
    assert side.tolist() == [0, 15]
    np.testing.assert_array_equal(coder.read(stream, classes), numbers)


def test_a_stream_is_as_long_as_its_entropy():
    numbers = (np.random.default_rng(0).standard_t(8, 20000) * math.sqrt(6 / 8) * 4).round().astype(np.float32)
    shares = np.unique(numbers, return_counts=True)[1] / len(numbers)
    words = PageCoder(16).write(np.zeros(0, np.int32), numbers, np.full(len(numbers), UNIT_CLASS + 6, np.uint8))
    assert 32 * len(words) / len(numbers) == pytest.approx(-(shares * np.log2(shares)).sum(), abs=0.01)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Transform(bits=9), "at most 8"),
        (lambda: TransformEntropy(step=0), "step must be"),
        (lambda: Transform(bits=0.5).check(source(1)[2]), "no room for codes"),
        (lambda: Transform().check(replace(source(1)[2], rope=None)), "RoPE"),
        (lambda: Transform().fit(Sample(source(1)[0]), source(1)[2]), "gradients"),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises(kvlab.InputError, match=words):
        make()
