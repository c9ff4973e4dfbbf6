import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
# The tensors here are small, and the suite runs one process per core.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# Triton reads this once, as it is imported.
os.environ["TRITON_INTERPRET"] = str(int(not torch.cuda.is_available()))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["KVLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_kept_model():
    yield
    if session := sys.modules.get("kvlab.cli.session"):
        session._kept = type(session._kept)()  # cheaper than free_model, which collects garbage


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than a tiny run, so a test of the numbers leaves it out."""
    monkeypatch.setattr("kvlab.cli.session.publish", lambda out: [out / "report.html"])


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("triton") and sys.platform != "linux":
            item.add_marker(pytest.mark.skip(reason="Triton is built only for Linux"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' objects last as long as the process, and each full garbage collection would visit them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    """Triton reports objects that are still frozen at exit as leaks."""
    gc.unfreeze()
