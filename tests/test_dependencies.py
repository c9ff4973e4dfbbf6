"""pyproject.toml allows no version older than one that has been run."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [text for extra, texts in PROJECT["optional-dependencies"].items() if extra != "dev" for text in texts]
REQUIREMENTS = {canonicalize_name(own.name): own for own in map(Requirement, PROJECT["dependencies"] + EXTRAS)}


def pins(file):
    lines = [line.partition("#")[0].strip().partition("==") for line in (ROOT / file).read_text().splitlines()]
    return {canonicalize_name(name): Version(version) for name, _, version in lines if name}


@pytest.mark.parametrize("name", REQUIREMENTS)
def test_a_lower_bound_is_the_lowest_version_that_is_run(name):
    lowest = (pins("constraints.txt") | pins("constraints-lowest.txt"))[name]
    assert [Version(bound.version) for bound in REQUIREMENTS[name].specifier if bound.operator == ">="] == [lowest]


@pytest.mark.parametrize(("name", "first"), [("transformers", "5.24"), ("gguf", "0.18"), ("jinja2", "3.1.6")])
def test_versions_that_lack_a_feature_in_use_are_left_out(name, first):
    """These are the first with the argument `cache=`, with MXFP4, and that transformers renders chat templates with."""
    assert pins("constraints-lowest.txt")[name] >= Version(first)
