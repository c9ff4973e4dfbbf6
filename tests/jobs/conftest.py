from pathlib import Path

import pytest

from tests.jobs.tools import CODEC


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, no_plots):
    """Each test runs in an empty folder with a codec of the user's own, and has a cache to itself."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("mine.py").write_text(CODEC)
