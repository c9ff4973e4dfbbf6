from itertools import combinations

import pytest

import kvlab
from kvlab.errors import InputError
from kvlab.results import publish
from kvlab.results.agreement import agreement, order
from kvlab.results.report.leaderboard import leaderboard_page
from kvlab.results.store import rebuild
from tests.results.suites import add_line


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """Two folders. `a` and `b` change places between the models, and `idle` never acted."""
    first, second = (tmp_path_factory.mktemp(name) for name in ("first", "second"))
    for out, model, (a, b) in (first, "org/one", (0, 2)), (second, "org/two", (2, 0)):
        add_line(out, "a", 4.0, 0.01 + a, lost=(a, 0), model=model, contexts=(60, 2))
        add_line(out, "b", 3.0, 0.01 + b, lost=(b, 0), model=model, contexts=(60, 2))
        add_line(out, "c", 2.0, 9.0, lost=(4, 4), model=model, contexts=(60, 2))
    add_line(first, "idle", 1.0, 1e-9, model="org/one", contexts=(60, 2), unread="a quantized key")
    for out in first, second:
        rebuild(out)
    return kvlab.load(first, second)


def test_an_order_is_proven_only_by_an_interval(board):
    one, two = board.cards
    assert order(one, "short", "task_drop").proven == order(one, "prose").proven == {("a", "b"), ("a", "c"), ("b", "c")}
    assert order(one, "long", "task_drop").proven == set()  # c loses every lookup, but two prompts give no interval
    found = agreement(order(one, "code"), order(two, "code"))
    assert (found.correlation, found.same, found.reversed, found.open) == (pytest.approx(0.5), 2, 1, 0)


def test_pairing_proves_an_order_that_overlapping_intervals_leave_open(tmp_path):
    for name, kl in ("less", 0.010), ("more", 0.011):
        add_line(tmp_path, name, 4.0, kl, contexts=(2, 2))
    rebuild(tmp_path)
    [card] = kvlab.load(tmp_path).cards
    less, more = card.rows("prose")
    assert more["kl_low"] < less["kl_high"] and order(card, "prose").proven == {("less", "more")}


def test_the_page_sets_the_cards_side_by_side_and_names_the_reversals(board):
    page = leaderboard_page(board.cards).markdown()
    assert "| b | 50.0, loses, 4.00 | 0.0, keeps, 4.00 |" in page
    assert "| idle | unread, unsettled, 2.00 | not measured |" in page
    proven, unproven = "0.50 (2, 1, 0)", "0.50 (0, 0, 3)"
    assert f"| one and two | {proven} | {proven} | {unproven} | {unproven} | {proven} | 1.00 (0, 0, 3) |" in page
    assert "by KL on code: 0.50. Pairs of policies: 2 proven alike, 1 reversed, 0 open." in page
    assert "- By short lookups lost, a beats b on one; the reverse holds on two." in page
    assert "By long lookups lost" not in page


def test_a_report_on_several_cards_writes_the_leaderboard(board, tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "draw_all", lambda rankings, format: [])
    monkeypatch.setattr(publish, "report_html", lambda *parts: "")
    paths = publish.write_report(board.folders, tmp_path)
    assert [path.name for path in paths] == ["card.md", "leaderboard.md", "report.html"]
    publish.write_report(board.folders[:1], tmp_path)
    assert [path.name for path in tmp_path.glob("*.md")] == ["card.md"]


def test_the_page_says_what_differs_between_cards_that_look_alike(tmp_path):
    add_line(tmp_path, "a", 4.0, 0.01, model="one/toy", contexts=(2, 2))
    add_line(tmp_path, "a", 4.0, 0.01, model="two/toy", contexts=(2, 2), dtype="float32", data="my, notes.txt")
    rebuild(tmp_path)
    page = leaderboard_page(kvlab.load(tmp_path).cards).markdown()
    assert "| one/toy | bfloat16 |" in page and "| two/toy | float32 |" in page
    assert "settings:\n\n- two/toy. The prose is my, notes.txt.\n\n" in page


def test_two_sizes_of_one_model_come_smallest_first_and_do_not_count_as_two_models(tmp_path):
    for prompts in 8, 2:
        add_line(tmp_path, "a", 4.0, 0.01, contexts=(prompts, 2), more=f"n={prompts}", task_limit=prompts / 100)
    rebuild(tmp_path)
    cards = kvlab.load(tmp_path).cards
    assert [card.prompts("short") for card in cards] == [(2, 2), (8, 8)]
    assert "two models" not in leaderboard_page(cards).markdown()


def test_the_figure_has_a_panel_for_each_model_and_labels_that_lie_apart(board):
    figure = board.plot("leaderboard")
    assert [panel.get_title("left") for panel in figure.axes] == ["one", "two"]
    for panel in figure.axes:
        labels = panel.texts[1:]  # the first gives the lengths
        assert [label.get_text() for label in labels] == ["a", "b", "c"]
        assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in combinations(labels, 2))


def test_the_figure_needs_a_card(study):
    with pytest.raises(InputError, match=r"hold no card.*\+experiment=suite"):
        kvlab.load(study).plot("leaderboard")
