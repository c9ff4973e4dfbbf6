import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
from safetensors.torch import load_file

from kvlab.cli.main import main
from kvlab.models.loading.source import ModelSource
from kvlab.results.store import rebuild, write_job
from tests.jobs.tools import CODEC, MINE, SMALL, assert_same_tables, drafts, exit_code, in_child, statuses, sweep

TWO = ("mode=m0", "mode.bits=2,4")
BESIDE = "mode=q4_0,mine.py:Mine,q8_0"
READERS = {".parquet": pd.read_parquet, ".json": lambda path: json.loads(path.read_text()), ".safetensors": load_file}


def before_each_change(action):
    """Call `action` just before this process creates, moves or deletes a file or folder. It cannot be undone."""
    busy = []

    def hook(event, arguments):
        creates = event == "open" and arguments[2] & os.O_CREAT
        if (creates or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")) and not busy:
            busy.append(True)
            try:
                action(event, arguments[0])
            finally:
                busy.clear()

    sys.addaudithook(hook)


def is_hidden(path, root):
    return any(part.startswith(".") for part in path.relative_to(root).parts)


def leave_what_kills_would(live, *overrides):
    """Run a sweep, and copy the disk at every change. A kill at that moment would have left just that."""
    states = {}

    def copy(event, path):
        paths = list(live.rglob("*"))
        # States that differ only within a draft, which nothing reads, need one rerun between them.
        shown = frozenset(path for path in paths if path.is_file() and not is_hidden(path, live))
        state = shown, frozenset(path.name.split("-", 2)[-1] for path in paths if is_top_draft(path))
        if state not in states:
            states[state] = shutil.copytree(live, f"kill{len(states):02}")

    def is_top_draft(path):
        return path.name.startswith(".partial-") and not is_hidden(path.parent, live)

    os.environ["KVLAB_CACHE"] = str(live / "cache")
    before_each_change(copy)
    sweep(*overrides, f"out={live / 'out'}")


def test_a_sweep_killed_at_any_point_resumes_to_the_same_tables(monkeypatch):
    sweep(*TWO, "out=alone")
    Path("live").mkdir()
    assert exit_code(in_child(leave_what_kills_would, Path("live").absolute(), *TWO)) == 0
    kills, skipped = sorted(Path().glob("kill*")), set()
    assert len(kills) >= 15
    assert sum(bool(drafts(kill)) for kill in kills) >= 7
    for kill in kills:
        for path in kill.rglob("*"):
            if path.suffix in READERS and not is_hidden(path, kill):
                READERS[path.suffix](path)
        monkeypatch.setenv("KVLAB_CACHE", str(kill / "cache"))
        skipped.add(statuses(sweep(*TWO, f"out={kill / 'out'}")).count("skipped"))
        assert_same_tables(kill / "out", "alone")
        assert drafts(kill) == []
    assert skipped == {0, 1, 2}


def test_a_real_kill_leaves_no_lock_and_loses_only_the_job_in_hand():
    Path("die").touch()
    assert exit_code(in_child(sweep, BESIDE, "out=killed")) == -signal.SIGKILL
    Path("die").unlink()
    assert statuses(sweep(BESIDE, "out=killed")) == ["skipped", "ok", "ok"]
    assert list(Path("cache").rglob("*.lease")) == []
    sweep(BESIDE, "out=alone")
    assert_same_tables("killed", "alone")


def test_a_failed_job_is_a_row_and_runs_again():
    Path("fail").touch()
    first = sweep(BESIDE, "out=out")
    assert statuses(first) == ["ok", "failed", "ok"]
    assert first.results.summary["error"].dropna().tolist() == ["RuntimeError: told to fail"]
    Path("fail").unlink()
    again = sweep(BESIDE, "out=out")
    assert statuses(again) == ["skipped", "ok", "skipped"]
    assert again.results.summary["status"].tolist() == ["ok"] * 3


def test_a_job_whose_codec_was_edited_runs_again():
    before = sweep(BESIDE, "out=out").results.summary.set_index("label")
    Path("mine.py").write_text(CODEC.replace("* 4", "* 64").replace("/ 4", "/ 64"))
    again = sweep(BESIDE, "out=out")
    assert statuses(again) == ["skipped", "ok", "skipped"]
    ratios = again.results.summary.set_index("label")["quant_error"] / before["quant_error"]
    assert sorted(ratios) == pytest.approx([1 / 16, 1, 1], rel=0.05)
    assert len(list(Path("out/superseded").iterdir())) == 1


def test_force_runs_finished_jobs_again():
    sweep(MINE, "out=out")
    assert statuses(sweep(MINE, "out=out", "force=true")) == ["ok"]


def test_rows_set_beside_a_job_go_when_it_is_replaced():
    for name, settings in [("old-2", "s-2"), ("old-1", "s-1"), ("old", "s"), ("other", "t"), ("new-1", "s-1")]:
        write_job("out", name, {"status": "ok", "settings": settings}, {}, {})
    write_job("out", "new", {"status": "ok", "settings": "s"}, {}, {})
    rebuild("out")
    assert pd.read_parquet("out/summary.parquet")["job"].tolist() == ["new", "new-1", "other"]


def test_the_model_loads_once_for_a_sweep_and_not_at_all_for_its_rerun(monkeypatch):
    loads, load = [], ModelSource.load
    monkeypatch.setattr(ModelSource, "load", lambda *arguments: loads.append(1) or load(*arguments))
    sweep(BESIDE, "out=out")
    sweep(BESIDE, "out=out")
    assert len(loads) == 1


def count_captures_and_sweep(*overrides):
    def note(event, path):
        if event == "os.mkdir" and str(path).endswith(".qkv"):
            Path(f"captured-{os.getpid()}").touch()

    before_each_change(note)
    assert set(statuses(sweep(*overrides))) <= {"ok", "skipped"}


def test_sweeps_at_the_same_time_share_a_cache_and_a_folder(monkeypatch):
    children = [in_child(count_captures_and_sweep, *TWO, f"out={out}") for out in ("a", "b", "b")]
    assert [exit_code(child) for child in children] == [0, 0, 0]
    assert len(list(Path().glob("captured-*"))) == 1
    monkeypatch.setenv("KVLAB_CACHE", "other cache")
    sweep(*TWO, "out=alone")
    assert_same_tables("a", "alone")
    assert_same_tables("b", "alone")


def run_until_full(filled_by):
    """The disk fills up as `filled_by` is first written to, and stays full."""
    full = []

    def refuse(event, path):
        makes = event in ("open", "os.mkdir") and not isinstance(path, int) and not Path(path).exists()
        if makes and (full or filled_by in str(path)):
            full.append(True)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    with Path("said").open("w") as sys.stderr:
        before_each_change(refuse)
        code = main([*SMALL, "out=out"])
    os._exit(code)


@pytest.mark.parametrize("filled_by", [".lease", "window_0001", "yardsticks", "out/jobs", "job.json"])
def test_a_full_disk_is_a_clear_error_and_the_sweep_can_resume(filled_by):
    assert exit_code(in_child(run_until_full, filled_by)) == 1
    said = Path("said").read_text()
    assert "error: The disk is full" in said
    assert "Traceback" not in said
    assert drafts(".") == []
    assert statuses(sweep("out=out")) == ["ok"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_recognised_inside_pyarrows_error(monkeypatch, capsys):
    import pyarrow.parquet as pq

    writer = pq.ParquetWriter
    monkeypatch.setattr(pq, "ParquetWriter", lambda path, *more, **options: writer("/dev/full", *more, **options))
    assert main([*SMALL, "out=out"]) == 1
    assert "error: The disk is full: could not write out" in capsys.readouterr().err
