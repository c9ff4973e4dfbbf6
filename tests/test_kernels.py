"""Each Triton kernel compiles for an A100 and an H100, with the arguments that kvlab gives it."""

import os
import pickle
import subprocess
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest
import torch

import kvlab
from kvlab.attention import packed
from kvlab.attention.scoring import Scoring
from kvlab.layout import Layer, Layout
from kvlab.policies.plan import make_plan
from tests.attention.test_packed import decode, m0, uniform
from tests.prefix.test_rans import example

RANS = "kvlab.prefix.rans_triton"
LEAST_SHARED_MEMORY = 99 * 1024  # of any card from sm_80 on


@pytest.mark.triton
def test_the_kernels_compile(tmp_path, monkeypatch):
    launches = {}

    def note(module, name, arguments, options):
        types = [x.dtype if torch.is_tensor(x) else x for x in arguments]
        launches[name, options.get("K"), options.get("V")] = module, name, types, options

    monkeypatch.setattr(packed, "launch", lambda _, *a, **k: note(packed.KERNELS, "attend_view", a, k))
    for policy, softcap in [
        (uniform(m0(4), m0(2)), None),
        (uniform(m0(8), "fp8"), None),
        (uniform("q4_0", "q8_0", seal="token"), 30.0),
    ]:
        plan = make_plan(policy, Layout((Layer(0, 2, 128, 128),), 1, "llama"))
        decode(plan, "triton", "meta", torch.bfloat16, Scoring(0.1, softcap))
    monkeypatch.setattr(
        import_module(RANS), "_decode", defaultdict(lambda: lambda *a, **k: note(RANS, "_decode", a, k))
    )
    coder, blocks = example(0, [8, 8])
    with pytest.raises(kvlab.InputError, match="do not decode"):  # as nothing ran
        import_module(RANS).decode(coder, coder.encode(blocks, 8), [8, 8], torch.device("cpu"))
    assert len(launches) == 5  # the exact tokens have one too

    done = subprocess.run(
        [sys.executable, "-m", "tests.compile_kernels"],
        input=pickle.dumps(list(launches.values())),
        capture_output=True,
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    assert done.returncode == 0, done.stderr.decode()
    shared = [int(line) for line in done.stdout.split()]
    assert len(shared) == 2 * len(launches) and max(shared) <= LEAST_SHARED_MEMORY
