"""Each Triton kernel compiles for an A100 and an H100, with the arguments that kvlab gives it."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvlab.attention import packed
from kvlab.attention.scoring import Scoring
from kvlab.layout import Layer, Layout
from kvlab.policies.plan import make_plan
from kvlab.prefix.rans import CLASSES
from tests.attention.test_packed import decode, m0, uniform

pytestmark = pytest.mark.triton
POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}
SCALARS = {int: "i32", float: "fp32", type(None): "constexpr"}
LEAST_SHARED_MEMORY = 99 * 1024  # of any card from sm_80 on


def compile_all(launches, cache):
    done = subprocess.run(
        [sys.executable, "-m", "tests.compile_kernels"],
        input=pickle.dumps(launches),
        capture_output=True,
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)},
    )
    assert done.returncode == 0, done.stderr.decode()
    shared = [int(line) for line in done.stdout.split()]
    assert len(shared) == 2 * len(launches) and max(shared) <= LEAST_SHARED_MEMORY


def test_the_kernels_compile(tmp_path, monkeypatch):
    launches = {}

    def note(grid, *arguments, num_warps, num_stages, **constants):

        types = [POINTERS[x.dtype] if torch.is_tensor(x) else SCALARS[type(x)] for x in arguments]
        options = {"num_warps": num_warps, "num_stages": num_stages}
        launches[constants["K"], constants["V"]] = packed.KERNELS, "attend_view", types, constants, options

    monkeypatch.setattr(packed, "launch", note)
    for policy, softcap in [
        (uniform(m0(4), m0(2)), None),
        (uniform(m0(8), "fp8"), None),
        (uniform("q4_0", "q8_0", seal="token"), 30.0),
    ]:
        plan = make_plan(policy, Layout((Layer(0, 2, 128, 128),), 1, "llama"))
        decode(plan, "triton", "meta", torch.bfloat16, Scoring(0.1, softcap))
    assert len(launches) == 4  # and the exact tokens
    types = ["*u16", "*i64", "*i32", "*i32", "*i64", "*i8", "*u8", "*i8", "i32"]
    constants = {"layers": 32, "width": 2048, "classes": CLASSES, "threads": 32}
    compile_all(
        [*launches.values(), ("kvlab.prefix.rans_triton", "_decode", types, constants, {"num_warps": 1})], tmp_path
    )
