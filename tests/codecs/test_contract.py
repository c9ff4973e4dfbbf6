"""Every shipped mode keeps the contract, and `check_codec` catches codecs that do not."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import yaml

from kvlab import Codec, Sketch, Traits, check_codec
from kvlab.codecs.base import Coded
from kvlab.codecs.probes import fitted, random_pages, usual_sites
from kvlab.codecs.specs import build_codec, codec_spec
from kvlab.errors import InputError
from kvlab.numerics.casts import saturate

MODES = Path(__file__).parents[2] / "configs" / "mode"
SPECS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(MODES.glob("*.yaml"))} | {
    "m0-2": "M0/affine/2",
    "m0-8": "M0/affine/8",
    "m0-symmetric": "M0/symmetric/5",
    "m0-straddling": {"name": "m0", "bits": 3, "group_size": 20, "layout": "token_major"},
    "m1-tanh": {"name": "m1", "bits": 2, "segments": 3, "preconditioner": "tanh", "layout": "token_major"},
    "m1-wide": {"name": "m1", "bits": 7, "steps": 1, "group_size": 24},
    "m2-uncentred": {"name": "m2", "center": False, "segments": 2, "rank": 3},
    "m2-adaptive": {"name": "m2", "segments": 3, "adaptive": True, "rank": 2},
    **{f"m3-{dtype}": {"name": "m3", "dtype": dtype} for dtype in ("bfloat16", "float32", "int8")},
    **{f"m4-{basis}": {"name": "m4", "basis": basis} for basis in ("dct", "svd", "svd_shared")},
    "t3-wide": {"name": "t3", "group_size": 64, "layout": "token_major"},
    "ladder": {"name": "ladder", "candidates": ["M0/affine/3", "M1/lut/4", "M3/affine/4/int8"]},
    "ladder-wrapped": {
        "name": "ladder",
        "candidates": [
            {"codec": {"name": "m4", "basis": "svd_shared"}, "max_abs": 6},
            {"codec": {"name": "rotate", "inner": "M0/affine/3"}, "max_abs": 20, "max_quant_error": 0.2},
            "t3",
        ],
    },
}
every_mode = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


def on(device, site):
    tables = {name: table.to(device) for name, table in site.tables.items()}
    return replace(site, positions=site.positions.to(device), tables=tables)


@every_mode
def test_mode_keeps_the_contract(spec):
    check_codec(spec)
    assert build_codec(codec_spec(build_codec(spec))) == build_codec(spec)


@every_mode
def test_mode_needs_no_host_unless_its_sizes_vary(spec):
    codec = build_codec(spec)
    site = on("meta", fitted(codec, usual_sites(codec)[0]))
    x = torch.empty(site.shape, device="meta")
    results = []
    if codec.traits.fixed_rate or codec.name == "ladder":
        coded = codec.round_trip(x, site)
        results += [coded.values, coded.payload_bytes, coded.metadata_bytes, *coded.notes.values()]
    if codec.traits.fixed_rate and not codec.traits.declared:
        parts = codec.encode(x, site)
        results += [*parts.values(), codec.decode(parts, site)]
    results.append(codec.query(x[..., : site.key_channels or site.channels], site))
    assert {result.device.type for result in results} == {"meta"}


@pytest.mark.gpu
@every_mode
def test_cuda_agrees_with_the_cpu(spec):
    codec = build_codec(spec)
    site = fitted(codec, usual_sites(codec)[0])
    x = random_pages(site)
    cpu, cuda = codec.round_trip(x, site), codec.round_trip(x.cuda(), on("cuda", site))
    assert cuda.values.is_cuda
    # A sum taken in another order may flip a rounding, so only the error has to agree.
    assert (cuda.values.cpu() - x).norm().item() == pytest.approx((cpu.values - x).norm().item(), rel=0.01)
    sizes = [(coded.payload_bytes + coded.metadata_bytes).cpu() for coded in (cpu, cuda)]
    torch.testing.assert_close(*sizes, rtol=0 if codec.traits.fixed_rate else 0.01, atol=0)
    if codec.name in ("m0", "m3"):
        parts = codec.encode(x.cuda(), on("cuda", site))
        assert all(torch.equal(part, parts[name].cpu()) for name, part in codec.encode(x, site).items())


@dataclass(frozen=True)
class Int8(Codec):
    """Sound. Each subclass below has one fault."""

    axes = (3,)

    def scales(self, x):
        return saturate(x.abs().amax(self.axes, keepdim=True) / 127).expand(*x.shape[:3], 1)

    def encode(self, x, site):
        scales = self.scales(x)
        codes = (x / scales.to(x.dtype).clamp_min(1e-8)).round().clamp(-127, 127)
        return {"payload": codes.to(torch.int8), "scales": scales.clone()}

    def decode(self, parts, site):
        return parts["payload"].to(site.dtype) * parts["scales"].to(site.dtype)


class ScalesByPage(Int8):
    axes = (2, 3)


class ScalesAcrossHeads(Int8):
    axes = (1, 3)


class ScalesAcrossPages(Int8):
    axes = (0, 3)


class Overflows(Int8):
    def scales(self, x):
        return x.abs().amax(3, keepdim=True).half()


class HidesItsScales(Int8):
    def encode(self, x, site):
        parts = super().encode(x, site)
        HidesItsScales.hidden = parts.pop("scales")
        return parts

    def decode(self, parts, site):
        return super().decode({**parts, "scales": self.hidden}, site)


class ChangesItsInput(Int8):
    def encode(self, x, site):
        return super().encode(x.mul_(2), site)


class ChangesItsParts(Int8):
    def decode(self, parts, site):
        parts["scales"].mul_(2)
        return super().decode(parts, site)


class KeepsAView(Int8):
    def encode(self, x, site):
        return {**super().encode(x, site), "first": x[..., :1]}


class FlattensItsParts(Int8):
    def encode(self, x, site):
        return {**super().encode(x, site), "table": torch.zeros(16)}


class Undercounts(Int8):
    def round_trip(self, x, site):
        coded = super().round_trip(x, site)
        return replace(coded, metadata_bytes=0 * coded.metadata_bytes)


class FusesWrongly(Int8):
    def round_trip(self, x, site):
        return replace(super().round_trip(x, site), values=x.clone())


class IgnoresFloat64(Int8):
    def decode(self, parts, site):
        return super().decode(parts, site).float()


class HasNoZero(Int8):
    def decode(self, parts, site):
        return super().decode(parts, site) + 0.01


class NeedsWholeBlocks(Int8):
    def encode(self, x, site):
        return super().encode(x.unflatten(-1, (-1, 32)).flatten(-2), site)


class ChangesTheQuery(Int8):
    def query(self, q, site):
        return q.round()


class VariesInSize(Int8):
    def encode(self, x, site):
        parts = super().encode(x, site)
        return {**parts, "peaks": x[parts["payload"] == 127]}

    def ragged_rows(self, parts, site):
        return {"peaks": (parts["payload"] == 127).sum((2, 3))}


class MiscountsItsRows(VariesInSize):
    def ragged_rows(self, parts, site):
        return {"peaks": (parts["payload"] == 127).sum((2, 3)) // 2}


class NotesTheWrongShape(Int8):
    def round_trip(self, x, site):
        coded = super().round_trip(x, site)
        return Coded(coded.values, coded.payload_bytes, coded.metadata_bytes, {"clipped": x.mean()})


@dataclass(frozen=True)
class Draft(Sketch):
    def approximate(self, x, site):
        return x.round()

    def declared_bits(self, site):
        return 4.0


class DraftAcrossPages(Draft):
    def approximate(self, x, site):
        return x - x.mean()


FAULTS = {
    ScalesByPage: "Set spans_tokens=True",
    ScalesAcrossHeads: "Set spans_heads=True",
    ScalesAcrossPages: "a page alone differs",
    Overflows: "past 65504.*NaN or inf",
    HidesItsScales: "decoding the parts alone",
    ChangesItsInput: "changed its input",
    ChangesItsParts: "decode changed the parts",
    KeepsAView: "'first' is a view",
    FlattensItsParts: "'table' starts with",
    Undercounts: "but the parts hold",
    FusesWrongly: "differs from round_trip",
    IgnoresFloat64: "float64.*not site.dtype",
    HasNoZero: "zeros must decode to zeros",
    NeedsWholeBlocks: r"`check` accepts.*80\].*RuntimeError",
    ChangesTheQuery: "Set transforms_query=True",
    VariesInSize: "Set fixed_rate=False",
    MiscountsItsRows: "ragged_rows counts",
    NotesTheWrongShape: "clipped is",
    DraftAcrossPages: "a page alone differs",
}


@pytest.mark.parametrize("faulty", FAULTS, ids=lambda cls: cls.__name__)
def test_a_fault_is_caught_and_named(faulty):
    with pytest.raises(AssertionError, match=FAULTS[faulty]):
        check_codec(faulty())


def test_sound_codecs_pass_and_so_do_those_that_declare_their_ways():
    class Honest(VariesInSize):
        axes = (1, 2, 3)
        traits = Traits(spans_tokens=True, spans_heads=True, fixed_rate=False)

    for codec in (Int8(), Draft(), Honest()):
        assert check_codec(codec) is None


def test_a_codec_of_one_odd_width_is_checked_at_that_width():
    class Narrow(NeedsWholeBlocks):
        def check(self, site):
            if site.channels != 96:
                raise InputError("Only 96 channels will do.")

    with pytest.raises(AssertionError, match=r"Only 96 channels.*head_dim="):
        check_codec(Narrow())
    check_codec(Narrow(), head_dim=96)
