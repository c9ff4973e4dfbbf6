"""The README's claims and the leaderboard's page, against the published tables."""

import re
import shlex
from pathlib import Path

import pytest

import kvlab
from kvlab.metrics.verdict import judge, limit_of, points
from kvlab.results.cards import LOOKUPS, by_name
from kvlab.results.report.card import card_page
from kvlab.results.report.leaderboard import leaderboard_page

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
RESULTS = README.split("\n## Results\n")[1].split("\n## ")[0]
LEADERBOARD = (ROOT / "results/leaderboard.md").read_text()


@pytest.fixture(scope="module")
def board():
    return kvlab.load(*sorted((ROOT / "results/cards").iterdir()))


def published(folder):
    return kvlab.load(ROOT / "results" / folder).summary.to_dict("records")


def model(row):
    return row["model"].split("/")[1]


def test_the_readme_lists_every_settled_verdict_and_no_other(board):
    expected = []
    for name, card in by_name(board.cards).items():
        for part in LOOKUPS:
            lines = {verdict: [] for verdict in ("keeps", "loses", "unsettled")}
            for line in card.lines:
                lines[judge(line[part]).name].append(line)
            keeps = ", ".join(f"{line.name} ({line[part]['bits_per_value']:.2f})" for line in lines["keeps"])
            loses = ", ".join(line.name for line in lines["loses"])
            if keeps or loses:
                cells = name, str(card.length(part)), points(card.limit), keeps or "none shown", loses or "none shown"
                expected.append(f"| {' | '.join(cells)} |")
    assert [line for line in RESULTS.splitlines() if line.startswith("|")][2:] == expected


def test_the_readmes_other_claims_are_those_of_the_published_tables():
    calls, [prefix] = {row["label"]: row for row in published("agent_log")}, published("prefix_keeps")
    [verdict] = {judge(calls[name]).name for name in ("fp8", "q4_0")}
    expected = [
        f"On a model-written log of agent conversations of about {calls['fp8']['task_length']:.0f} tokens, "
        f"{model(calls['fp8'])} `{verdict}` its tool calls under fp8 and q4_0, which change "
        f"{calls['fp8']['changed_call']:.0%} and {calls['q4_0']['changed_call']:.0%} of the turns with calls. "
        f"q8_0 is `{judge(calls['q8_0']).name}`.",
        f"A stored prefix of {model(prefix)} `{judge(prefix).name}` its lookups at {prefix['task_length']:.0f} tokens, "
        f"within {points(limit_of(prefix))}, at {prefix['bits_per_value']:.2f} bits a value.",
    ]
    claims = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", RESULTS).split("\n- ")[1:]
    assert [" ".join(claim.split()) for claim in claims] == expected


def test_the_leaderboard_ends_in_the_tables_that_the_cards_give(board):
    assert LEADERBOARD.endswith(leaderboard_page(board.cards).markdown(level=2))


def test_each_published_card_is_that_of_its_tables_and_its_command(board):
    commands = dict(re.findall(r"\]\(cards/(.+?)/card.md\) \| `(.+?)`", LEADERBOARD))
    assert sorted(commands) == [folder.name for folder in board.folders]
    for name, command in commands.items():
        folder = ROOT / "results/cards" / name
        jobs = {row["job"] for row in published(folder)}
        [card] = [card for card in board.cards if card.jobs[0] in jobs]
        assert (folder / "card.md").read_text() == card_page(card).markdown()
        assert set.intersection(*(set(shlex.split(row["overrides"])) for row in card.rows("prose"))) == set(
            shlex.split(command)
        )
