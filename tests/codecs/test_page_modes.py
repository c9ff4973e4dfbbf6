"""The six modes against plain NumPy versions of their definitions."""

import numpy as np
import pytest
import torch

from kvlab import Sample, Site, decode_page, encode_page
from kvlab.codecs.specs import build_codec
from kvlab.errors import InputError


def page(tokens=22, channels=80, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(tokens, channels)) * rng.uniform(0.5, 2, channels) + 1).astype(np.float32)


def groups_of(x, size):
    return np.pad(x, ((0, 0), (0, -x.shape[1] % size))).reshape(len(x), -1, size)


def half(x):
    return x.astype(np.float16).astype(np.float32)


def nmse(x, y):
    return np.square(x - y).sum() / np.square(x).sum()


def sylvester(size):
    return np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]) / size**0.5


def segments_of(tokens, segments):
    return [np.arange(tokens) * segments // tokens == i for i in range(segments)]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("scheme", "layout"), [("affine", "group_major"), ("symmetric", "token_major")])
def test_m0_writes_the_words_and_scales_of_its_definition(bits, scheme, layout):
    x = page()
    groups = groups_of(x, 24)
    zero = 0 if scheme == "affine" else 2 ** (bits - 1) - 1
    bias = groups.min(-1, keepdims=True) * (scheme == "affine")
    scales = np.abs(groups - bias).max(-1, keepdims=True) / np.float32(zero or 2**bits - 1)
    codes = np.rint((groups - bias) / scales).astype(np.uint8) + zero
    stream = np.unpackbits(codes[..., None], axis=-1, bitorder="little")[..., :bits].reshape(22, 4, -1)
    words = np.packbits(np.pad(stream, ((0, 0), (0, 0), (0, -24 * bits % 32))), -1, bitorder="little").view("<u4")

    encoded = encode_page(x, "m0", bits=bits, scheme=scheme, layout=layout, group_size=24)
    np.testing.assert_array_equal(encoded.payload, words if layout == "token_major" else words.swapaxes(0, 1))
    np.testing.assert_array_equal(encoded.scales, half(scales[..., 0]))
    assert (encoded.bias is None) == (scheme == "symmetric")
    decoded = (codes.astype(np.float32) - zero) * half(scales) + half(bias)
    np.testing.assert_array_equal(decode_page(encoded), decoded.reshape(22, -1)[:, :80])


def test_m0_rounds_half_to_even():
    encoded = encode_page([[0, 0.5, 1.5, 2.5, 3]], "m0", bits=2, group_size=5)
    assert decode_page(encoded).tolist() == [[0, 0, 2, 2, 3]]


@pytest.mark.parametrize("spec", ["M0/affine/3", "M0/symmetric/8"])
def test_m0_codes_a_batch_larger_than_the_cpus_cache_like_any_other(spec):
    x = torch.randn(70, 2, 64, 80, generator=torch.Generator().manual_seed(0))
    codec, site = build_codec(spec), Site.of(x)
    assert torch.equal(codec.decode(codec.encode(x, site), site), codec.round_trip(x, site).values)


def plain_m1(values, count, steps, strength):
    mean, width = values.mean(), values.std() * (strength or 1)
    fit = np.tanh((values - mean) / width) if strength else values
    levels = np.quantile(fit, np.linspace(0, 1, count))
    for _ in range(steps):
        codes = np.abs(fit[..., None] - levels).argmin(-1)
        levels = np.array([fit[codes == i].mean() if (codes == i).any() else levels[i] for i in range(count)])
    codes = np.abs(fit[..., None] - levels).argmin(-1)
    return half(np.arctanh(levels.clip(-0.999, 0.999)) * width + mean if strength else levels)[codes]


@pytest.mark.parametrize(("bits", "segments", "steps", "strength"), [(4, 1, 6, None), (3, 4, 2, 0.5), (6, 3, 0, None)])
def test_m1_fits_each_group_and_segment_without_the_padding(bits, segments, steps, strength):
    x = page() + 10
    expected = np.empty_like(x)
    for rows in segments_of(22, segments):
        for start in (0, 32, 64):
            block = x[rows, start : start + 32].astype(np.float64)
            expected[rows, start : start + 32] = plain_m1(block, 2**bits, steps, strength)
    tanh = {"preconditioner": "tanh", "strength": strength} if strength else {}
    encoded = encode_page(x, "m1", bits=bits, segments=segments, steps=steps, **tanh)
    assert encoded.codebooks.shape == (3, segments, 2**bits)
    assert encoded.lut_segment_count == segments
    np.testing.assert_allclose(decode_page(encoded), expected, rtol=1e-3)


def test_m1_gives_a_tie_to_the_lower_level_and_keeps_an_empty_cell():
    assert decode_page(encode_page([[0, 1, 2]], "m1", bits=1, steps=1)).tolist() == [[0.5, 0.5, 2]]
    assert encode_page([[0, 3]], "m1", bits=2).codebooks.tolist() == [[[0, 1, 2, 3]]]


def projected(x, basis_of, segments=1, center=True):
    groups = groups_of(x, 32).astype(np.float64)
    for rows in segments_of(len(x), segments):
        for group in range(groups.shape[1]):
            mean = groups[rows, group].mean(0) * center
            basis = basis_of(groups[rows, group] - mean)
            groups[rows, group] = (groups[rows, group] - mean) @ basis.T @ basis + mean
    return groups.reshape(len(x), -1)[:, : x.shape[1]]


def leading_axes(rows):
    return np.linalg.svd(rows)[2][:3]


@pytest.mark.parametrize(("segments", "center"), [(1, True), (3, True), (2, False)])
def test_m2_is_a_truncated_svd(segments, center):
    x = page()
    encoded = encode_page(x, "m2", rank=3, segments=segments, center=center)
    np.testing.assert_allclose(decode_page(encoded), projected(x, leading_axes, segments, center), atol=0.01)
    assert sum(part.nbytes for part in encoded.parts.values()) == 2 * 3 * (22 * 3 + segments * 32 * (3 + center))


def test_adaptive_m2_pays_for_segments_only_where_they_help():
    rng = np.random.default_rng(0)

    def lines(count):
        return np.concatenate([rng.normal(size=(256 // count, 1)) * rng.normal(size=32) for _ in range(count)])

    x = torch.tensor(np.stack([lines(count) for count in (1, 4, 2)]) + 0.05 * rng.normal(size=(3, 256, 32)))[:, None]
    codec = build_codec({"name": "m2", "rank": 1, "segments": 4, "adaptive": True})
    assert codec.encode(x, Site.of(x))["m2_segments"].flatten().tolist() == [1, 4, 2]
    coded = codec.round_trip(x, Site.of(x))
    assert coded.metadata_bytes.flatten().tolist() == [512 + 128 * count + 1 for count in (1, 4, 2)]
    assert (coded.values - x).abs().mean() < 0.05
    assert len(encode_page(x[2, 0], codec).m2_basis) == 2


@pytest.mark.parametrize("basis", ["hadamard", "dct", "svd"])
def test_m4_projects_on_its_basis(basis):
    # The DCT-II is the real part of a zero-padded Fourier transform, turned by half a sample.
    dct = (np.fft.fft(np.eye(32), 64, axis=0)[:32] * np.exp(-1j * np.pi * np.arange(32) / 64)[:, None]).real / 4
    basis_of = {"hadamard": lambda _: sylvester(32)[1:4], "dct": lambda _: dct[1:4], "svd": leading_axes}[basis]
    x = page()
    np.testing.assert_allclose(
        decode_page(encode_page(x, "m4", rank=3, basis=basis)), projected(x, basis_of), atol=0.01
    )


def test_shared_basis_learns_each_heads_subspace_and_is_not_in_the_page():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(9, 2, 16, 2, generator=generator) @ torch.randn(2, 2, 64, generator=generator)
    x += torch.randn(9, 2, 1, 64, generator=generator)
    codec = build_codec({"name": "m4", "basis": "svd_shared", "rank": 2})
    tables = codec.fit(Sample(x[:8]), Site.of(x[:8]))
    coded = codec.round_trip(x[8:], Site.of(x[8:], tables=tables))
    torch.testing.assert_close(coded.values, x[8:], atol=0.02, rtol=0)
    assert coded.metadata_bytes.tolist() == [[2 * (16 * 2 * 2 + 64)] * 2]
    with pytest.raises(InputError, match="m4_basis"):
        codec.encode(x, Site.of(x))


def test_m3_holds_the_values_as_they_are():
    x = page()
    np.testing.assert_array_equal(decode_page(encode_page(x, "m3", dtype="float32")), x)
    np.testing.assert_array_equal(decode_page(encode_page(x, "m3")), half(x))
    np.testing.assert_array_equal(
        decode_page(encode_page(x, "m3", dtype="bfloat16")), torch.tensor(x).bfloat16().float()
    )
    scales = np.abs(x).max(1, keepdims=True) / np.float32(127)
    np.testing.assert_array_equal(decode_page(encode_page(x, "m3", dtype="int8")), np.rint(x / scales) * half(scales))
    assert decode_page(encode_page([[1e6, -1e6]], "m3")).tolist() == [[65504, -65504]]


def test_t3_rounds_the_rotated_group_and_restores_its_norm():
    x = page(channels=64)
    encoded = encode_page(x, "t3")
    published = np.array([-2.152, -1.344, -0.756, -0.2451, 0.2451, 0.756, 1.344, 2.152])
    np.testing.assert_allclose(encoded.levels, published, atol=1e-3)
    rotated = groups_of(x, 32) @ sylvester(32)
    norms = np.linalg.norm(rotated, axis=-1, keepdims=True)
    chosen = encoded.levels[np.abs((rotated / norms * 32**0.5)[..., None] - encoded.levels).argmin(-1)]
    expected = chosen * norms / np.linalg.norm(chosen, axis=-1, keepdims=True) @ sylvester(32)
    np.testing.assert_allclose(decode_page(encoded), expected.reshape(x.shape), rtol=1e-3, atol=1e-5)


def test_t3_error_on_gaussian_data_with_and_without_a_loud_channel():
    x = np.random.default_rng(0).normal(size=(2048, 64))
    assert nmse(x, decode_page(encode_page(x, "t3"))) == pytest.approx(0.031, abs=0.001)
    x[:, 5] *= 20
    assert nmse(x, decode_page(encode_page(x, "t3"))) < 0.04


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "m0", "bits": 1}, "bits must be 2 to 8"),
        ({"name": "m0", "group_size": 0}, "group_size"),
        ({"name": "m1", "segments": 0}, "segments"),
        ({"name": "m1", "strength": 3}, "no effect"),
        ({"name": "m2", "rank": 33}, "rank must be 1 to 32"),
        ({"name": "m2", "adaptive": True}, "no effect"),
        ({"name": "m4", "rank": 32}, "rank must be 1 to 31"),
        ({"name": "m4", "group_size": 24}, "power of two"),
        ({"name": "t3", "group_size": 24}, "power of two"),
    ],
)
def test_a_bad_option_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        build_codec(spec)
