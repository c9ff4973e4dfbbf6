"""The FP8, microscaling and vLLM codecs against plain NumPy, one token or block at a time."""

import math

import numpy as np
import pytest
import torch
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e5m2

import kvlab
from kvlab import InputError, Sample, Site
from kvlab.codecs.specs import build_codec

F = np.float32


def pages(channels=64):
    torch.manual_seed(0)
    return torch.randn(3, 2, 5, channels) * torch.randn(3, 2, 5, 1).exp() * torch.tensor([1.0, 20.0])[:, None, None]


def coded(spec, x, **known):
    return build_codec(spec).round_trip(x, Site.of(x, **known))


def each(oracle, x, width):
    return np.stack([oracle(row) for row in x.numpy().reshape(-1, width)]).reshape(x.shape)


def cast(x, dtype, top):
    return np.clip(x, -top, top).astype(dtype).astype(F)


def sylvester(size):
    return np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)], float)


def fp8_token(row):
    scale = max(np.abs(row).max() / F(448), F(1e-6))
    return cast(row * (F(1) / scale), float8_e4m3fn, 448) * scale


def int8_token(row):
    scale = max(np.abs(row).max() / F(127), F(1e-6))
    return np.trunc(row * (F(1) / scale) + np.copysign(0.5, row)).astype(F) * scale


def microscaled(dtype, top, exponent):
    def oracle(block):
        scale = F(2.0 ** (math.floor(math.log2(np.abs(block).max())) - exponent))
        return cast(block / scale, dtype, top) * scale

    return oracle


def nvfp4(block, peak=6):
    scale = cast(np.abs(block).max() / F(peak), float8_e4m3fn, 448)
    return cast(block / scale, float4_e2m1fn, 6) * scale


def four_over_six(block):
    return min((nvfp4(block, peak) for peak in (6, 4)), key=lambda y: np.square(y - block).sum())


@pytest.mark.parametrize(
    ("spec", "oracle", "width", "bits"),
    [
        ({"name": "fp8", "scale": 0.3}, lambda row: cast(row / F(0.3), float8_e4m3fn, 448) * F(0.3), 64, 8),
        ("fp8_per_token", fp8_token, 64, 8.5),
        ("int8", int8_token, 64, 8.5),
        ("mxfp8", microscaled(float8_e4m3fn, 448, 8), 32, 8.25),
        ({"name": "mxfp8", "format": "e5m2"}, microscaled(float8_e5m2, 57344, 15), 32, 8.25),
        ("mxfp4", microscaled(float4_e2m1fn, 6, 2), 32, 4.25),
        ("nvfp4", nvfp4, 16, 4.5),
        ({"name": "nvfp4", "scale": 0.3}, lambda block: nvfp4(block / F(0.3)) * F(0.3), 16, 4.5),
        ({"name": "nvfp4", "four_over_six": True}, four_over_six, 16, 4.5),
    ],
)
def test_values_and_bits_follow_the_definition(spec, oracle, width, bits):
    x = pages()
    result = coded(spec, x)
    np.testing.assert_array_equal(result.values, each(oracle, x, width))
    assert (result.payload_bytes + result.metadata_bytes).sum() * 8 / x.numel() == bits


def int4_token(row):
    block = len(row) & -len(row)
    signs = 2 * torch.bernoulli(torch.full((block,), 0.5), generator=torch.Generator().manual_seed(0x9E3779B9)) - 1
    rotation = np.kron(np.eye(len(row) // block), sylvester(block) * signs.numpy())
    y = rotation @ row
    scale = (y.max() - y.min()) / 15
    zero = np.clip(round(-y.min() / scale), 0, 15)
    return np.linalg.solve(rotation, (np.clip(np.round(y / scale + zero), 0, 15) - zero) * scale)


def turboquant_key(row):
    half = np.array([0.24509, 0.75601, 1.34391, 2.15195])  # Max, 1960
    levels, rotation, norm = np.r_[-half, half] / 8, sylvester(64) / 8, np.linalg.norm(row)
    chosen = levels[np.abs((rotation @ row / norm)[:, None] - levels).argmin(1)]
    return rotation @ chosen / np.linalg.norm(chosen) * float(np.float16(norm))


def turboquant_value(row):
    scale = (row.max() - row.min()) / 7
    return np.floor((row - row.min()) / scale + 0.5) * float(np.float16(scale)) + float(np.float16(row.min()))


@pytest.mark.parametrize(
    ("spec", "oracle", "channels"),
    [
        ("int4", int4_token, 64),
        ("int4", int4_token, 96),
        ({"name": "vllm_turboquant_keys", "bits": 3}, turboquant_key, 64),
        ({"name": "vllm_turboquant_values", "bits": 3}, turboquant_value, 80),
    ],
)
def test_vllm_formats_follow_the_definition(spec, oracle, channels):
    x = pages(channels).double()
    error = (coded(spec, x).values - torch.from_numpy(each(oracle, x, channels))).norm(dim=-1)
    assert (error < 1e-4 * x.norm(dim=-1)).all()


@pytest.mark.parametrize(
    "spec",
    [
        "f32",
        {"name": "vllm_turboquant_keys", "bits": 3},
        {"name": "vllm_turboquant_values", "bits": 3},
        {"name": "nvfp4", "four_over_six": True, "scale": "calibrated_layer"},
        {"name": "interleave", "inner": {"name": "quantized_query", "inner": "q4_0", "queries": "q8_0"}},
    ],
    ids=str,
)
def test_codecs_without_a_mode_file_keep_the_contract(spec):
    kvlab.check_codec(spec)


@pytest.mark.parametrize(("spec", "top"), [("fp8", 448), ({"name": "fp8", "format": "e5m2"}, 57344), ("nvfp4", 2688)])
def test_a_static_scale_saturates_and_reports_the_share_clipped(spec, top):
    x = torch.ones(1, 2, 2, 16)
    x[0, 1, 0, :4] = torch.tensor([1e30, -2.0 * top, top, -top])
    result = coded(spec, x)
    assert result.values[0, 1, 0, :4].tolist() == [top, -top, top, -top]
    assert result.notes["clipped"].tolist() == [[0, 2 / 32]]


def test_a_scale_per_head_goes_by_the_number_of_the_head():
    x, spec = torch.full((1, 2, 1, 8), 1e6), {"name": "fp8", "scale": [1, 2, 4]}
    assert coded(spec, x, heads=(0, 2)).values[0, :, 0, 0].tolist() == [448, 4 * 448]
    with pytest.raises(InputError, match="one scale for each"):
        coded(spec, x, heads=(0, 3))


@pytest.mark.parametrize("scale", ["calibrated_head", "calibrated_layer"])
def test_calibration_just_covers_its_text(scale):
    x, spec = pages() * 1000, {"name": "fp8", "scale": scale}
    tables = build_codec(spec).fit(Sample(x), Site.of(x))
    size = x.abs().amax((0, 2, 3)) if scale == "calibrated_head" else x.abs().max()[None]
    torch.testing.assert_close(tables["scales"], size / 448)
    assert not coded(spec, x, tables=tables).notes["clipped"].any()
    assert coded(spec, 1.01 * x, tables=tables).notes["clipped"].any()
    with pytest.raises(InputError, match="calibration text"):
        coded(spec, x)


def test_a_padded_block_is_paid_for():
    result = coded("mxfp4", pages(80))
    assert (result.payload_bytes + result.metadata_bytes == 5 * 3 * 17).all()


@pytest.mark.parametrize("scale", [0, -1, [], [1, 0]])
def test_a_scale_must_be_positive(scale):
    with pytest.raises(InputError, match="positive"):
        build_codec({"name": "fp8", "scale": scale})
