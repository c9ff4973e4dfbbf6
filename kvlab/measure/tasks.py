"""Task scores under a plan, each paired with the unquantized model's."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from kvlab.cache.accounting import Ledger
from kvlab.data.tokenizer import Tokenizer, decode
from kvlab.data.windows import Corpus
from kvlab.errors import require
from kvlab.files.disk import hash_json
from kvlab.measure.answers import check_task, force_answers, summarize_drift
from kvlab.measure.context import Context
from kvlab.measure.drift import token_table
from kvlab.measure.outcome import Outcome
from kvlab.measure.replies import Replier, Row
from kvlab.models.paged import check_holds_bytes
from kvlab.models.positions import RopeSwitch
from kvlab.numerics.sequences import shared_length
from kvlab.policies.plan import Plan, make_plan
from kvlab.results.answers import summarize_answers
from kvlab.tasks.cases import Case
from kvlab.tasks.needles import Prompt, Question

Cases = Sequence[Case | Prompt]


def check_cases(context: Context, name: str, cases: Cases, *, reads_data: bool) -> dict[str, Any]:
    """For `prepare`: refuse what cannot be answered, and give the hashes that the result depends on."""
    free = [case for case in cases if isinstance(case, Case)]
    if free:
        check_holds_bytes(make_plan(context.policy, context.planned_layout))
    require(
        context.policy.evict is None or all(case.context for case in free),
        "evict acts on a context before its question is seen, and some of these questions have none. Give each a "
        "'context', or remove evict.",
    )
    if (switch := RopeSwitch.of(context.config)) and not switch.dynamic:
        for case in free:
            require(
                not len(case.context) <= switch.length < case.longest,
                f"A context of {len(case.context)} tokens grows to {case.longest} with its replies, and past "
                f"{switch.length} this model's LongRoPE needs another cache. Keep each prompt to one side of that.",
            )
    return check_task(context, name, _hash(cases), reads_data=reads_data)


def measure_tasks(context: Context, plan: Plan, cases: Cases, name: str, what: str, batch_size: int = 8) -> Outcome:
    """`name` names the protocol, and `what` describes it."""
    ledger = Ledger(plan)
    table, tokens = answer(context, ledger, cases, batch_size)
    summary, scores = summarize_drift(context, ledger, tokens, _hash(cases), name, what), summarize_answers(table)
    summary |= scores | {"remarks": [*summary["remarks"], *scores["remarks"]]}
    return Outcome(summary, {"tokens": token_table(tokens, context.tokenizer), "tasks": table})


def answer(context: Context, ledger: Ledger, cases: Cases, batch_size: int = 8) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tasks table under the ledger's plan, and the token table along the answers."""
    forced = {number: case for number, case in enumerate(cases) if isinstance(case, Prompt)}
    free = {number: case for number, case in enumerate(cases) if isinstance(case, Case)}
    answered: dict[int, tuple[list[Row], pd.DataFrame]] = {}
    if forced:
        corpus = Corpus(tuple(prompt.window for prompt in forced.values()), "", independent=True)
        drift = force_answers(context, ledger, corpus, [prompt.document for prompt in forced.values()])
        answered |= zip(forced, _lookups(context, forced.values(), drift), strict=True)
    if free:
        context.model.check_head()
        context.model.check_rope(ledger.plan, (case.longest for case in free.values()))
        answered |= zip(free, Replier(context, list(free.values()), batch_size).under(ledger), strict=True)
    drifts = [answered[at][1].assign(window=window) for at, window in enumerate(_windows(cases))]
    return _table(cases, [answered[at][0] for at in range(len(cases))]), pd.concat(drifts, ignore_index=True)


def lookup_table(context: Context, prompts: Sequence[Prompt], drift: pd.DataFrame) -> pd.DataFrame:
    """The tasks table, from the token table of prompts that were fed with their answers."""
    return _table(prompts, [rows for rows, _ in _lookups(context, prompts, drift)])


def count_contexts(cases: Cases) -> int:
    return max(_windows(cases)) + 1


def _windows(cases: Cases) -> list[int]:
    """The number of each case's context. Intervals take contexts to be independent, so its repeats share a number."""
    numbers: dict[str | int, int] = {}
    origins = (case.origin or at if isinstance(case, Case) else at for at, case in enumerate(cases))
    return [numbers.setdefault(origin, len(numbers)) for origin in origins]


def _table(cases: Cases, rows: Sequence[list[Row]]) -> pd.DataFrame:
    table = pd.DataFrame(
        {"window": window, "task": case.task, "length": case.length, **row}
        for window, case, own in zip(_windows(cases), cases, rows, strict=True)
        for row in own
    )
    table.insert(3, "number", table.groupby("window").cumcount())
    if "at_stake_ref" in table:
        # A turn of plain text counts as the log's turns with calls or JSON do, and as nothing if there are none.
        stakes = table["at_stake_ref"].fillna(table["at_stake_ref"].mean()).fillna(0)
        table["at_stake_ref"] = stakes.mask(table["task"] == "questions", table["score_ref"])
    return table


def _hash(cases: Cases) -> str:
    return hash_json([case.identity for case in cases])


def _lookups(
    context: Context, prompts: Iterable[Prompt], drift: pd.DataFrame
) -> Iterator[tuple[list[Row], pd.DataFrame]]:
    """Each prompt's rows of the tasks table, and its token table along the answers."""
    for prompt, (_, tokens) in zip(prompts, drift.groupby("window"), strict=True):
        rows = [_lookup(context.tokenizer, question, tokens) for question in prompt.questions]
        yield rows, tokens[~tokens["position"].isin([question.after for question in prompt.questions])]


def _lookup(tokenizer: Tokenizer, question: Question, tokens: pd.DataFrame) -> Row:
    """Greedy decoding writes an answer exactly when each of its tokens is the likeliest, and no digit follows them."""
    own, after = tokens[tokens["position"].isin(question.queries)], tokens[tokens["position"] == question.after]
    row: Row = {"question": question.cue, "answer": question.answer}
    for side in ("", "_ref"):
        likeliest = [int(token) for token in (*own[f"top1{side}"], *after[f"top1{side}"])]
        right = shared_length(likeliest, own["token_id"].tolist())
        found, output = decode(tokenizer, likeliest[:right]), decode(tokenizer, likeliest[: right + 1])
        score = right == len(own) and not output.removeprefix(found)[:1].isdigit()
        row |= {f"output{side}": found if score else output, f"score{side}": float(score)}
        row[f"answer_logprob{side}"] = -own[f"nll{side}"].sum()
    place = {"depth": question.depth, "distance": question.queries[0] + 1 - question.needle}
    return row | {"same_text": row["output"] == row["output_ref"], **place}
