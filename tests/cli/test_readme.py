"""The README's claims and the leaderboard's page, against the published tables."""

import re
import shlex
from pathlib import Path

import pytest

import kvlab
from kvlab.metrics.verdict import judge, limit_of, points
from kvlab.results.cards import LOOKUPS, by_name
from kvlab.results.report.card import card_page
from kvlab.results.report.cells import cell
from kvlab.results.report.leaderboard import leaderboard_page

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
RESULTS = README.split("\n## Results\n")[1].split("\n## ")[0]
LEADERBOARD = (ROOT / "results/leaderboard.md").read_text()
GRANITE, SMOL, OLMO, LARGE = "granite-4.0-350m", "SmolLM2-360M-Instruct", "OLMo-2-0425-1B-Instruct", "SmolLM3-3B"


def flat(text):
    return " ".join(re.sub(r"\[(.*?)\]\(.*?\)", r"\1", text).split())


CLAIMS = list(map(flat, RESULTS.split("\n- ")[1:]))


@pytest.fixture(scope="module")
def board():
    return kvlab.load(*sorted((ROOT / "results/cards").iterdir()))


def published(folder):
    return kvlab.load(ROOT / "results" / folder).summary.to_dict("records")


def model(row):
    return row["model"].split("/")[1]


def verdict(*rows):
    [name] = {judge(row).name for row in rows}
    return f"`{name}`"


def lost(row):
    return cell(row, "task_drop")


def tokens(row):
    return cell(row, "task_length").replace(",", "")


def of(board, model, part):
    """One part of a card, by the word that the pages use for each policy."""
    words = {"llama.cpp q8_0": "q8_0", "llama.cpp q4_0": "q4_0", "vLLM fp8": "fp8"}
    return {words.get(line.name, line.name.split()[0]): line[part] for line in by_name(board.cards)[model].lines}


def test_the_readmes_claims_on_the_cards_are_those_of_their_tables(board):
    short, long = (of(board, GRANITE, part) for part in LOOKUPS)
    near, far = (of(board, SMOL, part)["fp8"] for part in LOOKUPS)
    large = of(board, LARGE, "long")
    assert CLAIMS[:3] == [
        f"On {GRANITE} at {tokens(short['fp8'])} tokens, a searched policy of "
        f"{cell(short['searched'], 'bits_per_value')} bits a value, with {cell(short['searched'], 'table_bytes')} of "
        f"shared tables, {verdict(short['searched'], short['q8_0'], short['fp8'])} its lookups, as do q8_0 and fp8. "
        f"KIVI, KVQuant and TurboQuant each get {verdict(short['KIVI'], short['KVQuant'], short['TurboQuant'])}. "
        f"At {tokens(long['fp8'])} tokens q4_0 {verdict(long['q4_0'])} too. "
        f"There the searched policy is {lost(long['searched'])} points down and fp8 "
        f"{lost(long['fp8'])}, which {long['fp8']['task_contexts']:.0f} prompts leave "
        f"{verdict(long['searched'], long['fp8'])}.",
        f"On {SMOL}, fp8 {verdict(near)} its lookups at {tokens(near)} tokens "
        f"and {verdict(far)} them at {tokens(far)}.",
        f"On {LARGE} at {tokens(large['KIVI'])} tokens, q4_0 is {lost(large['q4_0'])} points down and KIVI "
        f"{lost(large['KIVI'])}, which {large['KIVI']['task_contexts']:.0f} prompts leave "
        f"{verdict(large['q4_0'], large['KIVI'])}.",
    ]
    [limit] = {card.limit for card in board.cards}
    rows = [row for card in board.cards for part in LOOKUPS for row in card.rows(part)]
    longest = max(row["task_length"] for row in rows if judge(row).name == "keeps")
    assert f"{points(limit)} on a card" in RESULTS and f"no card shows `keeps` beyond {longest:.0f} tokens" in README


def test_the_leaderboards_findings_are_those_of_its_tables(board):
    prose, short, long = (of(board, GRANITE, part) for part in ("prose", *LOOKUPS))
    large = {part: of(board, LARGE, part)["KIVI"] for part in ("prose", *LOOKUPS)}
    olmo, smol, granite = of(board, OLMO, "short"), of(board, SMOL, "generation"), of(board, GRANITE, "generation")
    findings = [
        f"KVzip's KL is {cell(olmo['KVzip'], 'kl')} against fp8's {cell(olmo['fp8'], 'kl')} on {OLMO}",
        f"KIVI's reply repeats {cell(smol['KIVI'], 'repetition')} of its 4-grams and KVQuant's "
        f"{cell(smol['KVQuant'], 'repetition')}, against {cell(smol['KIVI'], 'repetition_ref')} unquantized",
        f"q8_0's repeats {cell(granite['q8_0'], 'repetition')}, against {cell(granite['q8_0'], 'repetition_ref')}.",
        f"is {lost(long['fp8'])} points down at {tokens(long['fp8'])}",
        f"searched policy, from {cell(short['searched'], 'kl')} to {cell(long['searched'], 'kl')}.",
        f"KIVI costs {GRANITE} {lost(short['KIVI'])} points and {LARGE} {lost(large['short'])}.",
        f"That {lost(large['short'])} comes with a KL on prose of {cell(large['prose'], 'kl')}, and KVQuant's "
        f"{cell(prose['KVQuant'], 'kl')} on {GRANITE} comes with {lost(short['KVQuant'])} points.",
    ]
    assert [finding for finding in findings if finding not in flat(LEADERBOARD)] == []


def test_the_readmes_other_claims_are_those_of_the_published_tables():
    calls, [prefix] = {row["label"]: row for row in published("agent_log")}, published("prefix_keeps")
    assert CLAIMS[3:] == [
        f"On a model-written log of agent conversations of about {calls['fp8']['task_length']:.0f} tokens, "
        f"{model(calls['fp8'])} {verdict(calls['fp8'], calls['q4_0'])} its tool calls under fp8 and q4_0, "
        f"which change {calls['fp8']['changed_call']:.0%} and {calls['q4_0']['changed_call']:.0%} of the turns "
        f"with calls. q8_0 is {verdict(calls['q8_0'])}.",
        f"A stored prefix of {model(prefix)} {verdict(prefix)} its lookups at {prefix['task_length']:.0f} tokens, "
        f"within {points(limit_of(prefix))}, at {prefix['bits_per_value']:.2f} bits a value.",
    ]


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
        assert card_page(card).text().count("\nTurboQuant ") == 3  # no table splits a name's words in a terminal
        assert set.intersection(*(set(shlex.split(row["overrides"])) for row in card.rows("prose"))) == set(
            shlex.split(command)
        )
