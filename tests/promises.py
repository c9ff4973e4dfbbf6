"""What a program can see of kvlab, as plain values.

`python -m tests.promises tests/fixtures/api/VERSION.json` records it for a release.
"""

import dataclasses
import inspect
import json
import pkgutil
import sys
import tempfile
from pathlib import Path

import yaml

import kvlab
from kvlab.codecs.specs import builtin_codecs, plain
from kvlab.config.catalogue import GROUPS, options, shipped
from kvlab.config.jobs import runner_class
from kvlab.measure.settings import Settings
from kvlab.models.loading.tiny import tiny_model, tiny_tokenizer
from kvlab.policies.registry import policy_types
from kvlab.results.gate import Gate

# The paths that the manual shows or that a plug-in had to import, and the classes that public calls return.
PATHS = [
    "kvlab.codecs.wrapper.Wrapper",
    "kvlab.codecs.base.Coded",
    "kvlab.layout.Layer",
    "kvlab.layout.Layout",
    "kvlab.numerics.rope.Rope",
    "kvlab.policies.policy.Engine",
    "kvlab.checkpoints.Checkpoint",
    "kvlab.results.load.Results",
    "kvlab.results.paired.Comparison",
    "kvlab.results.paired.Difference",
]
# Its other members are transformers', or serve kvlab's hooks.
CACHE_MEMBERS = {"nbytes", "nbytes_16bit", "bits_per_value", "reset", "save", "load", "from_cache"}
TEXT = "data.window=96 data.windows=1"
RUNS = {
    "evaluate": f"model=tiny {TEXT}",
    "capture": f"model=tiny {TEXT}",
    "explain": "model=tiny",
    "sensitivity": f"model=tiny {TEXT} sensitivity.codecs=[q4_0] sensitivity.direct=true",
    "search": f"model=tiny {TEXT} calibration.windows=2 search.bits=7 search.space=llamacpp search.presets=[]",
    "generate": f"model=tiny {TEXT} generate.new_tokens=2",
    "retrieval": "model=tiny retrieval.tasks=[passkey] retrieval.lengths=[256] retrieval.depths=[0.5]",
    "shortlist": f"model=tiny {TEXT}",
    "weights": f"model=hf model.name=MODEL weights.reference=MODEL {TEXT}",
    "bench": "bench.parts=[codecs] bench.codecs=[q4_0] bench.values=1024 bench.repeats=1",
}


def parameters(function):
    """Each as `name`, `name=default`, `*name`, `**name`, or with `*, ` before it if it must be named."""
    marks = {"KEYWORD_ONLY": "*, ", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return [
        marks.get(each.kind.name, "") + each.name + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def names():
    """The parameters of each public function, class and method. An attribute has None."""
    found = {}
    modules = {f"kvlab.{name}": getattr(kvlab, name) for name in ("ggml", "mla")} | {"kvlab": kvlab}
    for path in [*(f"{home}.{name}" for home, module in modules.items() for name in module.__all__), *PATHS]:
        value = pkgutil.resolve_name(path)
        is_class = inspect.isclass(value) and not issubclass(value, Exception)
        found[path] = parameters(value) if is_class or inspect.isfunction(value) else None
        for name in dir(value) if is_class else ():
            if not name.startswith("_") and (value is not kvlab.PagedCache or name in CACHE_MEMBERS):
                member = getattr(value, name)
                found[f"{path}.{name}"] = (
                    parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
                )
    return found


def keys():
    """The default of each config key, by the choice that has it."""

    def of_class(cls):
        own = [each for each in dataclasses.fields(cls) if each.init]
        return {each.name: None if each.default is dataclasses.MISSING else plain(each.default) for each in own}

    def of_file(path):
        return flat({key: item for key, item in yaml.safe_load(path.read_text()).items() if key != "about"})

    def flat(mapping, prefix=""):
        found = {}
        for key, item in mapping.items():
            found |= flat(item, f"{prefix}{key}.") if isinstance(item, dict) else {f"{prefix}{key}": item}
        return found

    top = of_file(shipped() / "configs" / "config.yaml")
    found = {"config": {key: item for key, item in top.items() if key != "defaults"}, "gate": of_class(Gate)}
    found |= {f"{group}={name}": of_file(path) for group in GROUPS for name, path in options(group).items()}
    found |= {f"codec {name}": of_class(cls) for name, cls in builtin_codecs().items()}
    found |= {f"policy type {name}": of_class(cls) for name, cls in policy_types().items()}
    found |= {f"{name}.*": of_class(runner_class(name)) for name in options("runner")}
    hints = inspect.get_annotations(Settings, eval_str=True)
    sections = ("model", "data", "backend", "calibration", "sample", "cache")
    return json.loads(json.dumps(found | {f"{name}.*": of_class(hints[name]) for name in sections}))


def columns(runner, folder):
    """The type of each column of each table that a runner writes."""
    for part in (tiny_model(), tiny_tokenizer()) if runner == "weights" else ():
        part.save_pretrained(folder / "model")
    overrides = [word.replace("MODEL", str(folder / "model")) for word in RUNS[runner].split()]
    results = kvlab.run(f"runner={runner}", *overrides, f"out={folder / runner}")
    tables = {name: results.table(name) for name in results.table_names}
    return {
        name: {column: table[column].dtype.kind for column in table} for name, table in tables.items() if len(table)
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        written = {runner: columns(runner, Path(scratch)) for runner in RUNS}
    sections = {"names": names(), "keys": keys(), "columns": written}
    lines = {
        section: ",\n".join(f" {json.dumps(name)}: {json.dumps(item)}" for name, item in items.items())
        for section, items in sections.items()
    }
    Path(sys.argv[1]).write_text("{" + ",\n".join(f'"{name}": {{\n{text}\n}}' for name, text in lines.items()) + "}\n")
