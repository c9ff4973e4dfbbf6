"""What a result folder keeps of the user's, and what landing in it costs."""

import csv
import io
import os
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

import kvlab
from kvlab.errors import InputError
from kvlab.results.publish import publish
from kvlab.results.store import check_landing, finished_as, rebuild, write_job
from tests.results.synthetic import add_job
from tests.results.test_store import jobs_in, land


def contents(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


def test_copies_of_tables_and_jobs_stay_and_are_not_results(tmp_path):
    land(tmp_path, "a", tables={"bench": pd.DataFrame({"ms": [1]})})
    rebuild(tmp_path)
    copies = [
        shutil.copy(tmp_path / f"{name}.parquet", tmp_path / f"{name}_backup.parquet")
        for name in ("summary", "bench", "jobs/a/summary")
    ]
    copies.append(shutil.copytree(tmp_path / "jobs/a", tmp_path / "jobs/a copy"))
    land(tmp_path, "b")
    assert jobs_in(tmp_path) == ["a", "b"]
    assert all(path.exists() for path in copies)
    assert kvlab.load(tmp_path).table_names == ["attention", "bench", "pages", "summary", "tokens"]


@pytest.mark.parametrize("first", ["ok", "failed"])
@pytest.mark.parametrize("later", ["aa", "bab"])
def test_notes_in_a_jobs_folder_outlive_the_job(tmp_path, first, later):
    land(tmp_path, "a", first, "same")
    (tmp_path / "jobs/a/notes.txt").write_text("mine")
    for job in later:
        land(tmp_path, job, "ok", "same")
    assert jobs_in(tmp_path) == [later[-1]]
    assert b"mine" in contents(tmp_path)


def test_a_users_file_under_one_of_kvlabs_names_is_set_aside_once(tmp_path):
    add_job(tmp_path, "a", 4.0, 0.01, tables={"bench": pd.DataFrame({"ms": [1]})})
    (tmp_path / "plots").mkdir()
    names = ["bench.parquet", "report.html", "plots/error_vs_bits.png"]
    for name in names:
        (tmp_path / name).write_text(name)
    for _ in range(2):
        rebuild(tmp_path)
        publish(tmp_path)
    assert sorted(path.read_text() for path in tmp_path.rglob("*-kept-*")) == sorted(names)


def test_a_plot_that_no_longer_applies_goes_and_copies_of_it_stay(tmp_path):
    add_job(tmp_path, "a", 4.0, 0.01, job="a", tables={})
    rebuild(tmp_path)
    plot, report = publish(tmp_path)
    copies = {shutil.copy(plot, plot.with_stem(stem)) for stem in ("error_vs_bits-20240101", "modes")}
    land(tmp_path, "a", "failed")
    rebuild(tmp_path)
    assert publish(tmp_path) == [report]
    assert set(plot.parent.iterdir()) == copies


def test_a_job_lands_and_is_found_without_reading_or_listing_the_others(tmp_path, monkeypatch):
    for number in range(20):
        write_job(tmp_path, f"j{number}", {"status": "ok", "settings": f"s{number}"}, {}, {"inputs": "x"})
    opened, original = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda path, **how: opened.append(path.parent.name) or original(path, **how))
    for lister in ("scandir", "listdir"):
        real = getattr(os, lister)
        monkeypatch.setattr(os, lister, lambda path, real=real: opened.append(str(path).split("/")[-1]) or real(path))
    assert finished_as(tmp_path, "s1", "x") == "j1"
    land(tmp_path, "new", settings="s1")
    assert {name for name in opened if name.startswith("j")} == {"j1"}
    assert (tmp_path / "superseded/j1").is_dir()


def test_a_job_that_was_copied_in_is_superseded_like_any_other(tmp_path):
    land(tmp_path / "here", "other")
    land(tmp_path / "there", "old", settings="same")
    shutil.copytree(tmp_path / "there/jobs/old", tmp_path / "here/jobs/old")
    check_landing(tmp_path / "here")
    land(tmp_path / "here", "new", settings="same")
    assert jobs_in(tmp_path / "here") == ["new", "other"]


@pytest.mark.parametrize(
    ("link", "out"), [("out", "out"), ("out", "out/deeper"), ("jobs", "."), ("plots", "."), ("superseded", ".")]
)
def test_a_link_to_nothing_is_refused_before_any_work(tmp_path, link, out):
    (tmp_path / link).symlink_to(tmp_path / "absent")
    with pytest.raises(InputError, match="a link to nothing"):
        check_landing(tmp_path / out)


def test_a_name_that_is_too_long_is_refused_before_any_work(tmp_path):
    with pytest.raises(InputError, match="255 bytes"):
        check_landing(tmp_path / "new" / ("x" * 300))


def test_csv_holds_no_formula_and_parquet_holds_the_text_as_typed(tmp_path):
    formulas, plain = ['=HYPERLINK("x")', "+1+1", "-A1", "@SUM(1)", "\t=1", " =1"], ["a=b", 'a\r=1 "b"\r\n=2']
    table = pd.DataFrame({"text": [*formulas, *plain], "drift": -0.5})
    land(tmp_path, "a", label=formulas[0], engine_flags="-ctk q4_0", tables={"generations": table})
    rebuild(tmp_path)
    results = kvlab.load(tmp_path)
    (summary,), rows = (
        list(csv.DictReader(io.StringIO(results.to_csv(table=name), newline=""))) for name in ("summary", "generations")
    )
    assert (summary["label"], results.summary["label"][0]) == (f"'{formulas[0]}", formulas[0])
    assert [row["text"] for row in rows] == [*(f"'{text}" for text in formulas), *plain]
    assert {row["drift"] for row in rows} == {"-0.5"} and summary["engine_flags"] == "-ctk q4_0"
