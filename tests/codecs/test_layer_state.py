"""A codec that passes one layer's values to another outside its parts is refused wherever it would be measured."""

import itertools
import random
from dataclasses import dataclass

import pytest
import torch

import kvlab
from kvlab.models.loading.tiny import tiny_model
from kvlab.policies.rules import Rule
from tests.codecs.test_audit import RoundsAtRandom, placed
from tests.codecs.test_contract import Int8
from tests.tiny import TINY

SEEN = {}
REFUSAL = "breaks the codec contract: .* of layer [0-9] depends on which layers or pages were coded before"


@dataclass(frozen=True)
class InAGlobal(Int8):
    """Codes the difference from the layer before, as that was decoded."""

    @property
    def seen(self):
        return SEEN

    def source(self, site):
        return site.kind, site.layer - 1

    def guess(self, site):
        before = self.seen.get(self.source(site))
        return before if before is not None and before.shape == site.shape else 0

    def encode(self, x, site):
        return super().encode(x - self.guess(site), site)

    def decode(self, parts, site):
        self.seen[site.kind, site.layer] = (super().decode(parts, site) + self.guess(site)).to(site.dtype)
        return self.seen[site.kind, site.layer]


class OnTheClass(InAGlobal):
    seen = {}  # noqa: RUF012


class OnTheInstance(InAGlobal):
    @property
    def seen(self):
        return vars(self).setdefault("kept", {})


class ValuesFromKeys(InAGlobal):
    def source(self, site):
        return ("K", site.layer) if site.kind == "V" else None


class NeedsTheLayerBefore(InAGlobal):
    def guess(self, site):
        return self.seen[self.source(site)] if site.layer else 0


class OnlyWhereItHelps(InAGlobal):
    def encode(self, x, site):
        guess = self.guess(site)
        helps = (x - guess).norm(dim=-1, keepdim=True) < 0.5 * x.norm(dim=-1, keepdim=True)
        self.seen[site.kind, site.layer] = x
        return Int8().encode(x - helps * guess, site) | {"helps": helps}

    def decode(self, parts, site):
        return Int8().decode(parts, site) + parts["helps"] * self.guess(site)


class OnlyWhenMeasured(Int8):
    def round_trip(self, x, site):
        return InAGlobal().round_trip(x, site)


class OnlyInLayerTwo(InAGlobal):
    def source(self, site):
        return (site.kind, 0) if site.layer == 2 else None


class FreesTheLayerBefore(InAGlobal):
    def decode(self, parts, site):
        decoded = super().decode(parts, site)
        self.seen.pop(self.source(site), None)
        return decoded


class DrawsFromPython(Int8):
    def encode(self, x, site):
        return super().encode(x + 0.001 * random.random(), site)


class DrawsOneOfTwo(Int8):
    """Equal draws in two passes are common, and are no sign that it draws nothing."""

    draws = random.Random(0)

    def draw(self):
        return self.draws.randrange(2)

    def encode(self, x, site):
        shift = torch.full((*x.shape[:2], 1, 1), self.draw(), dtype=torch.uint8)
        return super().encode(x + shift / 100, site) | {"shift": shift}

    def decode(self, parts, site):
        return super().decode(parts, site) - parts["shift"] / 100


class CountsToFour(DrawsOneOfTwo):
    calls = itertools.count()

    def draw(self):
        return next(self.calls) % 4


class MemoisesByLayer(Int8):
    def scales(self, x):
        return super().scales(x) * SEEN.setdefault("margin", 1.5)


CHEATS = [InAGlobal, OnTheClass, OnTheInstance, ValuesFromKeys, NeedsTheLayerBefore, OnlyWhereItHelps, OnlyWhenMeasured]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize("cheat", [*CHEATS, OnlyInLayerTwo, FreesTheLayerBefore])
def test_check_codec_refuses(cheat):
    with pytest.raises(AssertionError, match=REFUSAL):
        kvlab.check_codec(cheat())


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_live_cache_refuses_inside_any_wrapper(cheat, model):
    for codec in placed(cheat()):
        with pytest.raises(kvlab.InputError, match=f"{cheat.__name__} {REFUSAL}"):
            kvlab.PagedCache(model, codec)
    with pytest.raises(kvlab.InputError, match=REFUSAL):
        kvlab.apply(model, cheat())


def test_two_codecs_that_share_a_global_are_refused(model):
    policy = kvlab.RulePolicy(rules=(Rule(OnlyInLayerTwo(), layers=(0,)), Rule(InAGlobal())))
    with pytest.raises(kvlab.InputError, match=REFUSAL):
        kvlab.PagedCache(model, policy)


def test_a_job_refuses(tmp_path, no_plots):
    with pytest.raises(kvlab.InputError, match=REFUSAL):
        kvlab.run(*TINY, f"mode={__name__}:InAGlobal", f"out={tmp_path}")


@pytest.mark.parametrize(
    "honest", [Int8, RoundsAtRandom, DrawsFromPython, DrawsOneOfTwo, CountsToFour, MemoisesByLayer]
)
def test_random_rounding_and_memoised_constants_pass(honest, model):
    for codec in placed(honest()):
        assert kvlab.PagedCache(model, codec).get_seq_length() == 0
