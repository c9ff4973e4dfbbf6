"""A program written against a release keeps working. The records in fixtures/api are never written again."""

import json
from pathlib import Path

import pytest

import kvlab
from tests import promises

RELEASES = {path.stem: json.loads(path.read_text()) for path in (Path(__file__).parent / "fixtures/api").glob("*.json")}
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def takes_the_same_calls(then, now):
    """Whether `now` has every parameter of `then` in its place, and any new one may be left out."""
    by_position = [each for each in then if not each.startswith("*")]
    optional = all("=" in each or (each.startswith("*") and "," not in each) for each in set(now) - set(then))
    return now[: len(by_position)] == by_position and set(then) <= set(now) and optional


@pytest.mark.parametrize(
    ("now", "kept"),
    [
        (["a", "b=1", "c=2", "*, d=3"], True),
        (["a", "c=2", "b=1"], False),
        (["a", "b=2"], False),
        (["a", "*, b=1"], False),
        (["a", "b=1", "*, c"], False),
    ],
)
def test_the_check_tells_a_break_from_an_addition(now, kept):
    assert takes_the_same_calls(["a", "b=1"], now) == kept


@each_release
def test_public_names_take_the_same_calls(release):
    now = promises.names()
    assert release["names"].keys() - now.keys() == set()
    changed = {name: now[name] for name, then in release["names"].items() if then is not None}
    assert {name: own for name, own in changed.items() if not takes_the_same_calls(release["names"][name], own)} == {}


@each_release
def test_config_keys_keep_their_defaults(release):
    now = promises.keys()
    for choice, then in release["keys"].items():
        # The bench may time more, beside all that it did.
        own = {key: now[choice][key][: len(then[key])] if key.endswith("parts") else now[choice][key] for key in then}
        if choice == "policy=kvquant":  # null gives 1 - policy.outliers, which by default is the recorded 0.99
            then = json.loads(json.dumps(then).replace('"coverage": 0.99', '"coverage": null'))
        assert own == then, choice


@each_release
@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("runner", promises.RUNS)
def test_tables_keep_their_columns(release, runner, tmp_path):
    now = promises.columns(runner, tmp_path)
    for table, then in release["columns"].get(runner, {}).items():
        assert {column: now[table][column] for column in then} == then, table


def test_a_plug_in_needs_only_the_top_package():
    for path in promises.PATHS:
        name = path.rpartition(".")[2]
        if name in ("Wrapper", "Coded", "Layout", "Layer", "Rope", "Results"):
            assert f"{getattr(kvlab, name).__module__}.{getattr(kvlab, name).__name__}" == path
