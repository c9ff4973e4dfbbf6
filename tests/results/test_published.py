"""results/ holds only what opens, and what a page or a notebook uses."""

import re
from pathlib import Path

import pytest

import kvlab

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "results"
FOLDERS = sorted({path.parent for path in RESULTS.rglob("*.parquet")})


def linked(page):
    return [(page.parent / link).resolve() for link in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))]


def loaded(notebook):
    return [ROOT / path for path in re.findall(r"\.\./(results/[\w./-]+)", notebook.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_published_folder_opens_and_has_no_failed_job(folder):
    assert set(kvlab.load(folder).summary["status"]) == {"ok"}


def test_each_published_folder_is_used_by_a_page_or_a_notebook():
    # The index lists every folder, so a link from there shows no use.
    pages = {ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *RESULTS.glob("*.md")} - {RESULTS / "README.md"}
    used = [path for page in pages for path in linked(page)]
    used += [path for notebook in ROOT.glob("notebooks/*.ipynb") for path in loaded(notebook)]
    assert FOLDERS
    assert [folder.name for folder in FOLDERS if not any(path.is_relative_to(folder) for path in used)] == []


def test_the_published_results_stay_small():
    assert sum(path.stat().st_size for path in RESULTS.rglob("*") if path.is_file()) <= 5e6
