import itertools
import math

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import kvlab
from kvlab.results.report.plots.style import encode
from kvlab.results.report.plots.summary import ordered_pairs
from kvlab.results.store import rebuild
from tests.results.synthetic import AWKWARD, add_job, attention_table, grid, pages_table


def results_of(out):
    rebuild(out)
    return kvlab.load(out)


def test_awkward_labels_are_drawn_letter_for_letter(study):
    results = kvlab.load(study)
    for name in ("kl_vs_bits", "error_by_layer"):
        figure = results.plot(name, jobs=[results.pareto()["job"][0]])
        texts = [
            text for text in figure.findobj(lambda artist: hasattr(artist, "get_text")) if "naïve" in text.get_text()
        ]
        assert {text.get_text() for text in texts} == {r"1. _naïve \$x^\$ <script>&50%"}
        assert encode(figure, "png").startswith(b"\x89PNG")


def test_sixty_labels_neither_overlap_nor_leave_the_plot(tmp_path):
    rng = np.random.default_rng(0)
    jobs = grid(mode=range(5), bits=(2, 3, 4, 8), recent=(0, 64, 128))
    kl = 3 * 4.0 ** -jobs["bits"] * rng.lognormal(0, 0.7, 60)
    summary = {
        "job": [f"job{index}" for index in jobs.index],
        "label": [f"mode=m{m} mode.bits={b} policy.recent={r}" for m, b, r in jobs.to_numpy()],
        "bits_per_value": jobs["bits"] + 0.5 + jobs["recent"] / 100,
    }
    pd.DataFrame(summary).assign(kl=kl, kl_low=0.9 * kl, kl_high=1.1 * kl).to_parquet(tmp_path / "summary.parquet")
    figure = kvlab.load(tmp_path).plot()
    renderer = FigureCanvasAgg(figure).get_renderer()
    (panel,) = figure.axes
    boxes = [text.get_window_extent(renderer).padded(-1) for text in panel.texts]
    assert sorted(int(text.get_text().split(".")[0]) for text in panel.texts) == list(range(1, 61))
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(panel.bbox.contains(*box.p0) and panel.bbox.contains(*box.p1) for box in boxes)


def test_a_lossless_job_stays_on_the_log_plot(tmp_path):
    add_job(tmp_path, "none", 16.0, 0.0)
    add_job(tmp_path, "some", 4.0, 0.01)
    (panel,) = results_of(tmp_path).plot().axes
    front = next(line for line in panel.lines if line.get_label() == "on the front")
    assert front.get_xydata()[0].tolist() == [16, panel.get_yticks()[0]]
    assert panel.get_yticklabels()[0].get_text() == "0"
    assert panel.get_ylim()[0] < panel.get_yticks()[0]


def test_layer_errors_are_weighted_by_values_and_leave_out_exact_pages(tmp_path):
    pages = pd.DataFrame(
        {"token_count": [10, 30, 50], "quant_error": [0.1, 0.5, 0.0], "age_bucket": ["aged", "aged", "recent"]}
    ).assign(layer_id=3, kv_head_id=0, kind="K")
    add_job(tmp_path, "keys only", 4.0, 0.01, tables={"pages": pages})
    (panel,) = results_of(tmp_path).plot("error_by_layer").axes
    assert panel.lines[0].get_xydata().tolist() == [[3, pytest.approx(0.4)]]


def test_the_mode_mix_shows_shares_of_values(study):
    modes, reasons = kvlab.load(study).plot("modes", jobs=["twin"]).axes
    names = [text.get_text().strip() for text in modes.get_legend().get_texts()]
    widths = [bars[0].get_width() for bars in modes.containers]
    assert dict(zip(names, widths, strict=True)) == {
        "M0, 3-bit": 0.375,
        "M1, 3-bit": 0.375,
        "kept exact": 0.25,
    }
    assert reasons.containers[0][0].get_width() == 0.375


def test_a_predictor_is_scored_by_the_pairs_that_it_orders_rightly():
    assert ordered_pairs(np.array([1, 3, 2, 4]), np.array([1, 2, 3, 3])) == (4, 5)


def test_many_jobs_with_gaps_zeros_and_infinities_are_all_drawn(tmp_path):
    for seed in range(10):
        pages = pages_table(0.1 * seed, seed)
        pages = pages[pages["kind"] == "K"] if seed % 2 else pages
        attention = attention_table(math.inf if seed == 3 else 0.1 * seed, seed)
        add_job(tmp_path, "同じ", 2.0 + seed, 0.1 * seed, seed, tables={"pages": pages, "attention": attention})
    paths = results_of(tmp_path).save_plots(tmp_path / "plots", "png")
    assert {path.stem for path in paths} == {"error_vs_bits", "error_by_layer", "error_by_head", "page_errors", "modes"}


def test_plots_for_papers_are_pdf(tmp_path):
    add_job(tmp_path, AWKWARD, 4.0, 0.01, tables={})
    (path,) = results_of(tmp_path).save_plots(tmp_path / "paper")
    assert (path.name, path.read_bytes()[:4]) == ("error_vs_bits.pdf", b"%PDF")
