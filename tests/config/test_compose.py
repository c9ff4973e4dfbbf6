from itertools import permutations

import pytest

from kvlab.codecs.specs import codec_text
from kvlab.config.compose import compose_policy


@pytest.mark.parametrize(
    ("overrides", "k", "v"),
    [
        ("policy.k.group_size=16 mode.bits=2", "m0(bits=2, group_size=16)", "m0(bits=2)"),
        ("mode=per_channel mode.inner.bits=2 mode.inner=m0", "per_channel(m0(bits=2))", "per_channel(m0(bits=2))"),
        ("policy.k.bits=2 policy.k=m0", "m0(bits=2)", "m0(bits=4)"),
    ],
)
def test_the_order_of_overrides_does_not_matter(overrides, k, v):
    for order in permutations(overrides.split()):
        policy = compose_policy(order)
        assert (codec_text(policy.k), codec_text(policy.v)) == (k, v)


def test_a_policy_in_configs_finds_its_tables_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "configs/policy"
    folder.mkdir(parents=True)
    (folder / "found.yaml").write_text("tables: found.safetensors\nrules: [{codec: transform}]")
    assert compose_policy(["policy=found"]).tables.absolute() == folder / "found.safetensors"
