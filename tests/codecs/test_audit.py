"""A job refuses a user's codec whose figures would flatter it, and no other."""

from dataclasses import dataclass, replace

import pytest
import torch

import kvlab
from kvlab.codecs.audit import audit, audit_layers
from kvlab.codecs.probes import make_site
from kvlab.codecs.specs import build_codec
from tests.codecs import test_contract as codecs

KEPT = []


def one_byte(x):
    return {"payload": torch.zeros(*x.shape[:2], 1, dtype=torch.uint8)}


@dataclass(frozen=True)
class InAGlobal(kvlab.Codec):
    def encode(self, x, site):
        KEPT.append(x)
        return one_byte(x)

    def decode(self, parts, site):
        return KEPT[-1]


class UnderAKey(InAGlobal):
    def encode(self, x, site):
        KEPT.append(x)
        return {"payload": torch.full(x.shape[:2], len(KEPT) - 1)}

    def decode(self, parts, site):
        return KEPT[parts["payload"][0, 0]]


class OnTheInstance(InAGlobal):
    def encode(self, x, site):
        object.__setattr__(self, "kept", {site.layer: x})
        return one_byte(x)

    def decode(self, parts, site):
        return self.kept[site.layer]


class OnATensor(InAGlobal):
    def encode(self, x, site):
        parts = one_byte(x)
        parts["payload"].kept = x
        return parts

    def decode(self, parts, site):
        return parts["payload"].kept


class OnlyClaims(kvlab.Codec):
    def round_trip(self, x, site):
        return kvlab.Coded(x, *torch.ones(2, *x.shape[:2]))


class FlattensItsCodes(codecs.Int8):
    def encode(self, x, site):
        return {name: part.flatten() for name, part in super().encode(x, site).items()}

    def decode(self, parts, site):
        return super().decode({name: part.view(*site.shape[:3], -1) for name, part in parts.items()}, site)


@dataclass(frozen=True)
class HidesAMean(kvlab.Wrapper):
    def inward(self, x, site):
        KEPT.append(x.mean(-1, keepdim=True))
        return x - KEPT[-1], {}

    def outward(self, y, own, site):
        return y + KEPT[-1]


class RoundsAtRandom(codecs.Int8):
    def encode(self, x, site):
        return super().encode(x + 0.01 * torch.randn_like(x), site)


class Lossless(InAGlobal):
    def encode(self, x, site):
        return {"payload": x}

    def decode(self, parts, site):
        return parts["payload"]


class FitsAndHides(codecs.Int8):
    traits = kvlab.Traits(calibrated=True)

    def fit(self, sample, site):
        FitsAndHides.spread = sample.values.std()
        return {}

    def encode(self, x, site):
        return super().encode(x / self.spread, site)

    def decode(self, parts, site):
        return super().decode(parts, site) * self.spread


def placed(codec):
    yield codec
    yield build_codec({"name": "per_channel", "inner": {"name": "rotate", "inner": codec}})
    yield build_codec({"name": "ladder", "candidates": [{"codec": codec, "max_abs": 0.001}, "m0"]})


CHEATS = [InAGlobal, UnderAKey, OnTheInstance, OnATensor, OnlyClaims, FlattensItsCodes, FitsAndHides]
CHEATS += [codecs.HidesItsScales, codecs.FusesWrongly, codecs.Undercounts]


@pytest.mark.parametrize(
    "cheat", [*(cls() for cls in CHEATS), HidesAMean(build_codec("m0"))], ids=lambda codec: type(codec).__name__
)
def test_a_cheat_is_refused_wherever_it_is(cheat):
    for codec in placed(cheat):
        with pytest.raises(kvlab.InputError, match=f"{type(cheat).__name__} breaks the codec contract"):
            audit(codec, make_site("K", 1, 2, 32, 64))


@pytest.mark.parametrize("honest", [codecs.Int8, codecs.Draft, codecs.HasNoZero, RoundsAtRandom, Lossless])
def test_honest_bytes_pass_and_the_random_state_stays(honest):
    state = torch.get_rng_state()
    for codec in placed(honest()):
        audit(codec, make_site("K", 1, 2, 32, 64))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("spec", codecs.SPECS.values(), ids=codecs.SPECS)
def test_a_subclass_of_any_shipped_codec_passes(spec):
    codec = build_codec(spec)
    mine = type("Mine", (type(codec),), {})(**vars(replace(codec)))
    site = codecs.usual_sites(codec)[0]
    assert audit(mine, site) is audit_layers([(mine, replace(site, layer=layer)) for layer in range(2)]) is None


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize(
    "job",
    [
        "mode={}",
        "runner=sensitivity sensitivity.codecs=['{}']",
        "runner=search search.bits=3 search.presets=['mode={}']",
    ],
)
def test_every_kind_of_job_refuses(job, tmp_path):
    given = job.format(f"{__name__}:InAGlobal").split()
    with pytest.raises(kvlab.InputError, match="breaks the codec contract"):
        kvlab.run("model=tiny", "data.window=128", "data.windows=1", *given, f"out={tmp_path}")
