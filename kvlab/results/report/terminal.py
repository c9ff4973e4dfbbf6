"""The results as plain text, for the end of a run."""

from collections.abc import Container, Sequence
from itertools import zip_longest

from kvlab.results.cards import cards, off_cards, on_card
from kvlab.results.folders import Row, records
from kvlab.results.ranking import Ranking, notes
from kvlab.results.report import cells, simulated, tasks
from kvlab.results.report.card import card_page
from kvlab.results.report.layout import WIDTH, table_text, wrapped
from kvlab.results.report.verdict import verdict

_LABEL_ROOM, _ENGINES_ROOM = 30, 18
_LONGEST_LABEL = 56  # the widest label for which other columns give way
# When the labels need the room, these columns give way, in this order.
_SPARE = {
    "kl": ("drop interval", "drop", "page err", "attn err", "top-1", "ppl drift", "task (ref)", "calibrated"),
    "task_score": ("top-1", "95% interval", "log p (ref)", "stored", "tables"),
}
_LENGTHS, _TEXT_LINES, _SHARED_LINES = 8, 8, 3
_TASK_ROOM, _ANSWER_LETTERS = 20, 40


def summary_text(rankings: Sequence[Ranking], failures: Sequence[Row], jobs: Container[str] | None = None) -> str:
    """The rankings, and then the cards, which stand for the suite's jobs.

    `jobs` names the jobs of one run. Any other job is then shown only if it shares a ranking or a card with them.
    """
    shown = [card for card in cards(rankings, failures) if jobs is None or any(job in jobs for job in card.jobs)]
    if jobs is not None:  # a suite's job does not bring in the ranking that holds its first row
        jobs = {row["job"] for row in _rows(rankings, failures) if row["job"] in jobs and not on_card(row)}
    ranked = _rankings_text(off_cards(rankings), [row for row in failures if not on_card(row)], jobs)
    return "\n\n".join(filter(None, [ranked, *(card_page(card).text() for card in shown)])) or "No jobs."


def _rows(rankings: Sequence[Ranking], failures: Sequence[Row]) -> list[Row]:
    return [*(row for ranking in rankings for row in records(ranking.jobs)), *failures]


def _rankings_text(rankings: Sequence[Ranking], failures: Sequence[Row], jobs: Container[str] | None) -> str:
    """The verdicts, changed calls and broken answers; a table for each protocol; failures, remarks and rewordings."""
    total = len(failures) + sum(len(ranking.jobs) for ranking in rankings)
    beside = simulated.beside_simulated(rankings, jobs)
    if jobs is not None:
        rankings = [ranking for ranking in rankings if any(job in jobs for job in ranking.jobs["job"])]
        failures = [row for row in failures if row["job"] in jobs]
    blocks = [
        wrapped(f"{ranking.title}: " * (len(rankings) > 1) + verdict(ranking))
        for ranking in rankings
        if ranking.by_tasks
    ]
    blocks += [_titled(_changed_calls(ranking, jobs), ranking, rankings) for ranking in rankings]
    blocks += [_titled(_broken(ranking, jobs), ranking, rankings) for ranking in rankings if ranking.by_tasks]
    for ranking in rankings:
        blocks += [_table(ranking), _flags(ranking), _found(ranking), _rates(ranking)]
        blocks += [[] if ranking.by_tasks else _broken(ranking, jobs), _texts(ranking, jobs)]
    if beside:
        blocks.append([f"{simulated.TITLE}:", table_text(beside, "wlwrrlr"), *wrapped(simulated.NOTE)])
    blocks.append(
        _list("Failed", [f"{row['name']}: {row['error'].strip() or 'no error was recorded'}" for row in failures])
    )
    rows = [row for ranking in rankings for row in ranking.rows]
    for heading, found in notes(rows).items():
        blocks.append(_list(heading, [f"{cells.who(names, len(rows))}: {text}" for text, names in found.items()]))
    blocks += [_titled(_reworded(ranking, jobs), ranking, rankings) for ranking in rankings]
    if others := total - len(rows) - len(failures):
        blocks.append([f"The report also has {cells.count(others, 'job')} of earlier runs."])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _titled(block: list[str], ranking: Ranking, rankings: Sequence[Ranking]) -> list[str]:
    """`block` under its protocol's title, if there are several protocols."""
    return [*wrapped(ranking.title), *block] if block and len(rankings) > 1 else block


def _table(ranking: Ranking) -> list[str]:
    rows = ranking.rows
    columns = cells.columns(rows)
    if "runs on" in columns:
        columns["runs on"] = [cells.shorten(text, _ENGINES_ROOM) for text in columns["runs on"]]
    leads = (
        {"": [f"{cells.place(row):>{len(str(len(rows)))}} {cells.marks(row)}" for row in rows]}
        if ranking.measure
        else {}
    )
    leads["label"] = [row["name"] for row in rows]
    if ranking.measure is None:
        leads["runner"] = [row["runner"] for row in rows]
    for spare in _SPARE.get("task_score" if ranking.by_tasks else ranking.measure or "", ()):
        widths = (min(max(map(len, [heading, *texts])), _LONGEST_LABEL) for heading, texts in (leads | columns).items())
        if sum(width + 2 for width in widths) > WIDTH + 2:
            columns.pop(spare, None)
    columns = leads | columns
    # A long label wraps, since cutting it could make two jobs look alike.
    align = "".join(
        "w" if name == "label" else "l" if name in (*leads, "verdict", "runs on") else "r" for name in columns
    )
    heading = [line for text in (ranking.title, *ranking.shared_settings) for line in wrapped(text)]
    return [*heading, table_text([list(columns), *zip(*columns.values(), strict=True)], align), *_footer(ranking)]


def _flags(ranking: Ranking) -> list[str]:
    rows = [row for row in ranking.rows if row["engine_flags"]]
    return _list("Engine flags", [f"{row['name']}: {row['engine_flags']}" for row in rows])


def _footer(ranking: Ranking) -> list[str]:
    facts = cells.order(ranking)
    if ranking.perplexity:
        facts.append(f"Unquantized perplexity: {cells.number(ranking.perplexity, 5)}.")
    if ranking.yardstick:
        facts.append(f"Merely running in bf16 costs a KL of {cells.number(ranking.yardstick)}.")
    meanings = [f"{mark} {meaning}" for mark, meaning in cells.legend(ranking).items()]
    together = "   ".join(meanings)
    return [*wrapped(" ".join(facts)), *(wrapped(together) if len(together) <= WIDTH else meanings)]


def _found(ranking: Ranking) -> list[str]:
    rows = tasks.found_by_length(ranking)
    if not rows:
        return []
    rows[0] = [cells.shorten(task, _TASK_ROOM) for task in rows[0]]
    step = min(_LENGTHS, (WIDTH - _LABEL_ROOM) // (max(len(cell) for row in rows for cell in row[1:]) + 2))
    parts = ([[row[0], *row[at : at + step]] for row in rows] for at in range(1, len(rows[0]), step))
    return ["Answers found, by task and context length:", *(table_text(part, "w" + "r" * step) for part in parts)]


def _rates(ranking: Ranking) -> list[str]:
    rows = tasks.rates(ranking)
    return ["What the outputs are like:", table_text(rows, "w" + "r" * len(rows[0]))] if rows else []


def _changed_calls(ranking: Ranking, jobs: Container[str] | None) -> list[str]:
    items = []
    for row, total, (first, *_) in tasks.changed_calls(ranking, jobs):
        pair = first.pair
        sides = {
            "logged": first.expected,
            "unquantized": pair.shared + pair.rest_ref,
            "policy": pair.shared + pair.rest,
        }
        lines = (f"{side}: {' '.join(text.split())}" for side, text in sides.items())
        items.append("\n".join([f"{row['name']}, on {cells.count(total, 'turn')}, such as:", *lines]))
    return _list("Tool calls that a policy changed", items)


def _broken(ranking: Ranking, jobs: Container[str] | None) -> list[str]:
    rows = []
    for row, total, (first, *_) in tasks.broken(ranking, jobs):
        pair, room = first.pair, _ANSWER_LETTERS
        shared = tasks.ending(pair.shared, room // 2)
        texts = [tasks.ending(pair.prompt, 2 * room), tasks.start(first.expected, room)]
        texts += [shared + tasks.start(rest, room) for rest in (pair.rest_ref, pair.rest)]
        rows.append([cells.numbered(row), str(total), *(" ".join(text.split()) for text in texts)])
    headings = ["", "broken", "question", "expected", "unquantized", "with the policy"]
    title = "An answer that each policy broke; the report has more:"
    return [title, table_text([headings, *rows], "wr")] if rows else []


def _reworded(ranking: Ranking, jobs: Container[str] | None) -> list[str]:
    changes = tasks.reworded(ranking, jobs)
    items = [f"{cells.numbered(row)}: {total} of {len(ranking.answers[row['job']])}" for row, total, _ in changes]
    return _list("Answers that are worded differently, but no worse; the report shows some", items)


def _texts(ranking: Ranking, jobs: Container[str] | None) -> list[str]:
    """For each job that changes a generated text, the text that it changes soonest."""
    tables, half = [], (WIDTH - 3) // 2
    for row, (pair, *_) in tasks.texts(ranking, jobs):
        if pair.rest or pair.rest_ref:
            ending = "\n".join(pair.shared[-half:].split("\n")[-_SHARED_LINES:])
            shared = ending if ending == pair.shared else f"..{ending}"
            sides = [
                [*wrapped(name, half), *_lines(shared + rest, half)[:_TEXT_LINES]]
                for name, rest in (("unquantized", pair.rest_ref), (cells.numbered(row), pair.rest))
            ]
            tables += ["", table_text((left, "|", right) for left, right in zip_longest(*sides, fillvalue=""))]
    return ["The text that each policy changes soonest; the report has more:", *tables] if tables else []


def _lines(text: str, width: int) -> list[str]:
    return [line for part in text.expandtabs(4).splitlines() for line in wrapped(part, width) or [""]]


def _list(heading: str, items: list[str]) -> list[str]:
    lines = ("\n    ".join(line for part in item.splitlines() for line in wrapped(part, WIDTH - 4)) for item in items)
    return [f"{heading}:", *(f"  {line}" for line in lines)] if items else []
