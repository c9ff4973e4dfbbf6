import ml_dtypes
import numpy as np
import pytest
import torch

from kvlab import Site
from kvlab.codecs.specs import build_codec
from kvlab.numerics import floats
from kvlab.numerics.packing import pack_bytes, unpack_bytes


def probes(dtype, count):
    """Every finite value of `dtype`, every midpoint, and the float32 on either side of each."""
    values = np.arange(count, dtype=np.uint8).view(dtype).astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    middles = (values[1:] + values[:-1]) / 2
    return np.concatenate([values, middles, np.nextafter(middles, np.inf), np.nextafter(middles, -np.inf)])


def test_e2m1_agrees_with_ml_dtypes():
    x = np.append(probes(ml_dtypes.float4_e2m1fn, 16), np.float32([7, -1e30]))
    expected = x.astype(ml_dtypes.float4_e2m1fn)
    codes = floats.encode_e2m1(torch.from_numpy(x))
    np.testing.assert_array_equal(codes, expected.view(np.uint8))
    assert floats.decode_e2m1(codes).numpy().tobytes() == expected.astype(np.float32).tobytes()


def test_e8m0_agrees_with_ml_dtypes():
    codes = np.arange(256, dtype=np.uint8)
    values = floats.decode_e8m0(torch.from_numpy(codes))
    np.testing.assert_array_equal(values, codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32))
    np.testing.assert_array_equal(floats.floor_e8m0(values[:255] * 1.99), codes[:255])


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_fp8_agrees_with_ml_dtypes(name, dtype):
    x = torch.from_numpy(probes(dtype, 256))[None, None, None]
    codec, site = build_codec({"name": "fp8", "format": name}), Site.of(x)
    parts, expected = codec.encode(x, site), x.numpy().astype(dtype)
    np.testing.assert_array_equal(parts["payload"], expected.view(np.uint8))
    np.testing.assert_array_equal(codec.decode(parts, site), expected.astype(np.float32))


def test_only_ties_round_away_from_zero():
    ties = np.arange(-300, 300, dtype=np.float32) + 0.5
    x = np.concatenate([ties, ties + 0.5, np.nextafter(ties, 999), np.nextafter(ties, -999)])
    expected = np.trunc(x.astype(np.float64) + np.copysign(0.5, x))
    np.testing.assert_array_equal(floats.round_half_away_(torch.from_numpy(x)), expected)


def test_the_low_nibble_comes_first():
    codes = torch.tensor([1, 2, 15, 0], dtype=torch.uint8)
    assert pack_bytes(codes, 4).tolist() == [0x21, 0x0F]
    assert torch.equal(unpack_bytes(pack_bytes(codes, 4), 4, len(codes)), codes)
