"""Every runner on a model as wide as a real one, with two threads."""

import json
import os
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM

import kvlab
from kvlab.config.catalogue import options
from kvlab.models.loading.tiny import tiny_config, tiny_tokenizer

TEXT = "data.window=96 data.windows=1"
CALIBRATION = "calibration.windows=2"
SUITE = "suite.short=192 suite.short_contexts=1 suite.long=320 suite.long_contexts=1 suite.new_tokens=2"
JOBS = {
    "evaluate": f"{TEXT} {CALIBRATION} mode=transform policy.sink=1 policy.page_size=16",
    "capture": TEXT,
    "explain": "mode=transform",
    "plan": f"{TEXT} plan.engines=[vllm] plan.options=[fp8] plan.measure=kl",
    "sensitivity": f"{TEXT} {CALIBRATION} sensitivity.codecs=[transform_entropy] sensitivity.seal=page",
    "search": f"{TEXT} {CALIBRATION} search.bits=4 search.ages=1 search.presets=[] search.task_samples=1",
    "generate": f"{TEXT} policy=llamacpp generate.new_tokens=2 generate.chat_template=false",
    "retrieval": "policy=kivi retrieval.tasks=[passkey] retrieval.lengths=[256] retrieval.depths=[0.5]",
    "tasks": "policy=kivi tasks.names=[niah_multikey_2] tasks.lengths=[384] tasks.samples=1 tasks.questions=2",
    "prefix": f"{TEXT} {CALIBRATION} prefix.bits=2 prefix.task_samples=0 prefix.rivals=false calibration.mix=false",
    "suite": f"{TEXT} {SUITE} policy=llamacpp",
    "shortlist": TEXT,
    "weights": f"{TEXT} weights.reference=wide",
    "bench": f"{TEXT} bench.parts=[stages,decoding] bench.repeats=1",
}
# In a process of its own, since the fault that this guards against can hang, and threads would upset tests that fork.
SCRIPT = """
import contextlib, json, sys
import kvlab.prefix.fit

kvlab.prefix.fit._TOKENS_AN_INPUT = 0
for runner, overrides in json.loads(sys.argv[1]).items():
    with contextlib.suppress(kvlab.JobError):  # so little text may miss a budget; a failed job shows in the summary
        kvlab.run(*f"runner={runner} model=hf model.name=wide backend.threads=2 {overrides} out={runner}".split())
kvlab.run("runner=report", "out=evaluate")
"""


def test_every_runner_takes_8_kv_heads_of_128_channels_on_two_threads(tmp_path):
    assert {*JOBS, "report"} == set(options("runner"))
    config = tiny_config("llama")
    config.update({"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128})
    torch.manual_seed(0)
    for part in (AutoModelForCausalLM.from_config(config), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "wide")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(JOBS)],
        cwd=tmp_path,
        env={**os.environ, "OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    summary = kvlab.load(*(tmp_path / runner for runner in JOBS)).summary
    assert set(summary["runner"]) == set(JOBS) and set(summary["status"]) == {"ok"}
    assert summary.set_index("runner").loc["evaluate", "stored_bits_per_value"] == 3
    assert summary.set_index("role").loc["found", "predicted_bits"] <= 4
