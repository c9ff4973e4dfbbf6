"""server.launch, with llama_server.py in place of the program."""

import fcntl
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import pytest

import kvlab
from kvlab.cli.main import main
from kvlab.engines.client import connect
from kvlab.errors import InputError, JobError
from kvlab.remote import process
from kvlab.remote.responder import ServerResponder
from tests.cli.test_manual import SERVER_GUIDE, blocks, commands
from tests.engines.mocks import serve

ROOT = Path(__file__).parents[2]
STAND_IN = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("llama_server.py"))])
LAUNCH = "runner=tasks", "policy=llamacpp", "server.launch=llama-server", "server.gguf=model.gguf", "server.retries=0"
FILE = "tasks.path=questions.jsonl"

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    """The program is a script whose child is the server, so that stopping the script alone would not do."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    Path("llama-server").write_text(f'#!/bin/sh\n{STAND_IN} "$@"\nexit $?\n')
    Path("llama-server").chmod(0o755)
    script()
    lines = (json.dumps({"question": f"Say w{n}.", "answer": f"w{n}"}) for n in range(12))
    Path("questions.jsonl").write_text("\n".join(lines))
    yield
    assert not running()


def script(**behaviour):
    Path("model.gguf").write_text(json.dumps(behaviour))


def events(kind):
    lines = Path("model.gguf.events").read_text().splitlines() if Path("model.gguf.events").exists() else []
    return [event for event in map(json.loads, lines) if kind in event]


def started():
    return [event["type"] for event in events("argv")]


def running():
    """Whether a stand-in holds its card. The kernel closes a dead process's files one by one, so this looks twice."""
    for pause in (0, 0.2):
        time.sleep(pause)
        with Path("model.gguf.card").open("w") as card, suppress(BlockingIOError):
            return bool(fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB))
    return True


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run(*overrides):
    return kvlab.run(*LAUNCH, *overrides, "out=run").summary


def test_a_sweep_asks_the_unquantized_server_once_and_a_finished_job_starts_none():
    sweep = [*LAUNCH, FILE, "-m", "policy.type_k=q8_0,q4_0", "server.args=-c 512", "out=run"]
    assert main(sweep) == main(sweep) == 0
    assert started() == ["f16", "q8_0", "q4_0"]
    assert [kind for kind, _ in groupby(event["type"] for event in events("prompt"))] == started()
    assert shlex.join(events("argv")[2]["argv"]).startswith("-m model.gguf -ctk q4_0 -ctv q8_0 -fa on -c 512 --host")
    rows = kvlab.load("run").summary.set_index("engine_flags")
    assert rows["task_drop"].to_dict() == {"-ctk q8_0 -ctv q8_0 -fa on": 0, "-ctk q4_0 -ctv q8_0 -fa on": 0.5}
    assert (rows["kl_estimate"] > 0).all() and rows["kl"].isna().all() and rows["protocol"].nunique() == 1

    script(other_weights=True)
    run(FILE, "server.args=-c 512")
    assert started()[3:] == ["f16", "q8_0"]


def test_synthetic_prompts_are_drawn_with_one_server_at_a_time():
    drawn = "tasks.names=[passkey]", "tasks.lengths=[128]", "tasks.samples=auto", "tasks.max_contexts=40"
    assert main([*LAUNCH, *drawn, "-m", "policy.type_k=q8_0,q4_0", "out=run"]) == 0
    assert set(kvlab.load("run").summary["status"]) == {"ok"}
    asked = [event["prompt"] for event in events("prompt") if event["type"] == "f16"]
    assert max(map(asked.count, asked)) == 2  # for the noise floor


def test_only_the_policy_decides_the_cache_and_the_key_is_kept_nowhere(monkeypatch, capsys):
    for name in ("LLAMA_ATTN_ROT_DISABLE", "LLAMA_API_KEY", "LLAMA_ARG_HOST", "LLAMA_ARG_THREADS"):
        monkeypatch.setenv(name, "1")
    assert main([*LAUNCH, FILE, "policy.rotate=false", "out=run"]) == 0
    unquantized, policy = (event["env"] for event in events("env"))
    assert policy.keys() - unquantized.keys() == {"LLAMA_ATTN_ROT_DISABLE"}
    assert "LLAMA_ARG_THREADS" in policy and "LLAMA_ARG_HOST" not in policy
    keys = {unquantized["LLAMA_API_KEY"], policy["LLAMA_API_KEY"]}
    kept = [path.read_text(errors="replace") for path in Path("run").rglob("*") if path.is_file()]
    kept += [*capsys.readouterr(), str([event["argv"] for event in events("argv")])]
    assert len(keys) == 2 and not any(key in text for key in keys for text in kept)


def test_the_server_refuses_a_client_without_its_key():
    with process.llama_server(["llama-server", "-m", "model.gguf"], {}, 60) as server:
        with pytest.raises(InputError, match="wants an API key"):
            connect(server.url, key_variable=None)
        connect(server.url, key=server.key).close()


def test_a_server_that_does_not_start_fails_its_job_with_the_end_of_its_log():
    assert main([*LAUNCH, FILE, "-m", "policy.type_k=f8_e4m3,q8_0", "out=run"]) == 1
    rows = kvlab.load("run").summary.set_index("status")
    error = rows["error"]["failed"]
    assert re.search(r"-ctk f8_e4m3 .* exited with code 1 before it was ready\. Its log ends:\n", error)
    assert error.endswith("Unsupported cache type: f8_e4m3") and len(error) < 1000 and "\x1b" not in error
    assert events("env")[1]["env"]["LLAMA_API_KEY"] not in error
    assert rows["task_score"]["ok"] == 1


def test_a_server_that_never_gets_ready_and_ignores_sigterm_is_killed():
    script(hangs=True, ignores_sigterm=True)
    with pytest.raises(JobError, match=r"not ready within 1 s, which is server\.timeout"):
        run(FILE, "server.timeout=1")


@pytest.mark.parametrize("side", ["f16", "q8_0"])
def test_a_crash_shows_the_log_and_the_next_run_goes_on(side):
    script(crash=[side, 9])
    with pytest.raises(JobError, match=r"code 134 while it was being asked\. Its log ends:\s+GGML_ASSERT"):
        run(FILE, "tasks.batch_size=1")
    Path("model.gguf.events").rename("model.gguf.mended")
    assert run(FILE, "tasks.batch_size=1")["task_answers"][0] == 12
    assert started() == (["f16", "q8_0"] if side == "f16" else ["q8_0"])
    assert not any(event["prompt"] == "Say w0." for event in events("prompt") if event["type"] == side)


def test_an_interrupt_or_an_error_in_the_checks_stops_the_server(monkeypatch):
    def interrupt(*_):
        assert running()
        raise KeyboardInterrupt

    monkeypatch.setattr(ServerResponder, "_pair", interrupt)
    assert main([*LAUNCH, FILE, "out=run"]) == 130
    assert not running()
    with pytest.raises(InputError, match="past the server's context of 4096"):
        run("tasks.lengths=[8192]")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_server_dies_with_the_process_that_started_it(number):
    script(hangs=True)
    start = (
        "import kvlab.remote.process as p; p.llama_server(['llama-server', '-m', 'model.gguf'], {}, 600).__enter__()"
    )
    with subprocess.Popen([sys.executable, "-c", start], env=os.environ | {"PYTHONPATH": str(ROOT)}) as parent:
        try:
            wait_until(started)
            assert running()
        finally:
            parent.send_signal(number)
    wait_until(lambda: not running())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("server.launch=./absent", "found no program './absent'"),
        ("server.gguf=absent.gguf", "no file absent.gguf"),
        ("server.gguf=null", "Add server.gguf=FILE"),
        ("server.launch=null", "gguf has no effect without server.launch"),
        ("server.reference=earlier", "reference has no effect with server.launch"),
        ("server.args=--cache_type_k q4_0", "may not hold --cache_type_k"),
        ("server.args=--host 0.0.0.0", "may not hold --host"),
        ("server.args=--hf-token secret", "may not hold --hf-token:"),
        ("policy=kivi", "flags of policy=llamacpp"),
        ("policy.sink=4", "policy.sink has no effect"),
        ("policy.recent=8", "policy.recent has no effect"),
        ("policy.quantize_query=false", "policy.quantize_query has no effect"),
    ],
)
def test_bad_input_is_refused_before_a_server_starts(overrides, message):
    others = [word for word in LAUNCH if not word.startswith(overrides.partition("=")[0] + "=")]
    with pytest.raises(InputError, match=message):
        kvlab.run(*others, FILE, overrides, "out=run")
    assert not started()


def test_a_real_result_stands_beside_the_simulation_of_its_flags_and_questions(capsys):
    simulated = "runner=tasks", "policy=llamacpp", "model=tiny", "tasks.new_tokens=2", "out=run"
    Path("others.jsonl").write_text('{"question": "Say x.", "answer": "x"}')
    assert (
        main(
            [
                *simulated,
                "-m",
                "tasks.path=others.jsonl,questions.jsonl",
                "tasks.samples=2",
                "policy.type_k=f16,bf16",
                "policy.type_v=f16",
            ]
        )
        == 0
    )
    assert "beside" not in capsys.readouterr().out
    assert main([*LAUNCH, FILE, "policy.type_k=bf16", "policy.type_v=f16", "out=run"]) == 0
    table = (
        capsys.readouterr().out.partition("The real engine beside kvlab's simulation:\n")[2].partition("A server's")[0]
    )
    _, real, simulation = table.splitlines()
    assert real.split()[:6] == ["-ctk", "bf16", "-ctv", "f16", "real", "model.gguf"]
    assert simulation.split()[0] == "simulated"
    assert main(["runner=report", "out=run"]) == 0


def test_the_guide_works_as_written():
    text = (ROOT / SERVER_GUIDE).read_text()
    for source in blocks(text, "python"):
        exec(source, {})
    with serve("llamacpp", lambda body: "1") as server:
        for words in commands(text.replace("http://localhost:8080", server.url)):
            if words[:3] == ["python", "-m", "kvlab"]:
                server.restart()
                assert main(words[3:]) == 0, words
    assert started() == ["f16", "q8_0", "q4_0"]
    assert len(kvlab.load("check").summary) == 3
