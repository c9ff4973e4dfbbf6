"""A model's card as people read it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from kvlab.metrics.table import METRICS
from kvlab.metrics.verdict import contexts_to_keep, evidence_flaw, judge, points
from kvlab.results.cards import LOOKUPS, TEXTS, Card
from kvlab.results.folders import Row
from kvlab.results.report.cells import cell, count, who
from kvlab.results.report.page import Block, Column, Page

# The card says these things in its own words, as the remarks name keys that the suite lacks. Nor does it name a GPU.
_LEFT_OUT = ("few_windows", "few_contexts", "context_cap", "low_reference_score", "engine_cards")
_VERDICTS = ("keeps", "unsettled", "loses")


def card_page(card: Card) -> Page:
    absent = [f"{row['name']}: {cause}" for row, cause in card.absent]
    lists = {"Not measured:": absent, "Remarks:": _remarks(card), "Settings:": card.settings}
    notes = [Block(heading, items) for heading, items in lists.items() if items]
    if not card.lines:
        return Page(f"The card of {card.model}", notes)
    blocks = [
        Block(items=[_finding(card, part) for part in LOOKUPS]),
        Block(columns=_figures(card)),
        Block("How to read it:", _legend(card)),
        Block("The 95% intervals of the points lost, and the lookups behind them:", columns=_lookup_evidence(card)),
        Block("The 95% intervals of KL, and the length of each reply:", columns=_text_evidence(card)),
    ]
    return Page(f"The card of {card.model}, in {card.dtype}", [*blocks, *notes])


def bits(row: Row) -> str:
    return cell(row, "bits_per_value") + "d" * row["declared"]


def measured(row: Row, name: str) -> str:
    """The figure `name`, unless it only looks lossless because the policy never acted."""
    return "unread" if row["unread"] else cell(row, name)


def interval(row: Row, name: str) -> str:
    ends = [cell(row, end) for end in METRICS[name].interval]
    return "..".join(ends) if all(ends) and not row["unread"] else "none"


def _finding(card: Card, part: str) -> str:
    """What the verdicts at one length allow to be said."""
    rows, start = card.rows(part), f"At {card.length(part)} tokens"
    verdicts = [judge(row).name for row in rows]
    tally = ", ".join(f"{name}: {verdicts.count(name)}" for name in _VERDICTS if name in verdicts)
    if best := card.rankings[part].smallest([row for row in rows if judge(row).name == "keeps"]):
        name = next(line.name for line in card.lines if line[part] is best)
        return f"{start}, the smallest policy that keeps its lookups is {name}, at {bits(best)} bits ({tally})."
    if "keeps" in verdicts:
        return f"{start}, only policies whose bits were not counted keep their lookups ({tally})."
    text = f"{start}, no policy is shown to keep its lookups ({tally})."
    if all(flaws := list(map(evidence_flaw, rows))):
        return f"{text} No verdict can be settled, as {Counter(flaws).most_common(1)[0][0]}."
    most, needed = card.prompts(part)[1], contexts_to_keep(card.limit)
    if "unsettled" in verdicts and most < needed:
        remedy = "Run +experiment=suite_full, or raise" if part == "short" else "Raise"
        text += f" A policy that changes no answer needs {needed} prompts, not {most}. {remedy} suite.{part}_contexts."
    return text


def _figures(card: Card) -> list[Column]:
    columns = [_names(card)]
    for part in LOOKUPS:
        rows, at = card.rows(part), f"at {card.length(part)}"
        columns += [
            Column(("bits", at), list(map(bits, rows))),
            Column(("lost", at), [measured(row, "task_drop") for row in rows]),
            Column(("verdict", at), [judge(row).name for row in rows], "l"),
        ]
    columns.append(Column(("text", "bits"), list(map(bits, card.rows("prose")))))
    columns += [Column(("KL on", part), [measured(row, "kl") for row in card.rows(part)]) for part in TEXTS]
    replies = card.rows("generation")
    same = ["all" if row["same_text"] else f"{row['first_difference']:.0f}" for row in replies]
    return [
        *columns,
        Column(("KL on", "reply"), [measured(row, "kl") for row in replies]),
        Column(("same", "for"), same),
        _beside_reference("repeat", "repetition", replies),
    ]


def _beside_reference(heading: str, name: str, rows: Sequence[Row]) -> Column:
    return Column((heading, f"({cell(rows[0], f'{name}_ref')})"), [cell(row, name) for row in rows])


def _text_evidence(card: Card) -> list[Column]:
    intervals = [Column(("KL on", part), [interval(row, "kl") for row in card.rows(part)]) for part in TEXTS]
    return [_names(card), *intervals, _beside_reference("reply tokens", "reply_tokens", card.rows("generation"))]


def _lookup_evidence(card: Card) -> list[Column]:
    columns = [_names(card)]
    for part in LOOKUPS:
        rows, length = card.rows(part), str(card.length(part))
        columns += [
            Column(("lost", f"at {length}"), [interval(row, "task_drop") for row in rows]),
            Column(("prompts", f"at {length}"), [cell(row, "task_contexts") for row in rows]),
            Column(("unquantized", "score"), [cell(row, "task_score_ref") for row in rows]),
        ]
    return columns


def _names(card: Card) -> Column:
    return Column(("", "policy"), [line.name for line in card.lines], "w")


def _legend(card: Card) -> list[str]:
    first, rows = card.lines[0], [row for line in card.lines for row in line.parts.values()]
    texts = " and ".join(f"{cell(first[part], 'scored_tokens')} tokens of {part}" for part in TEXTS)
    perplexities = " and ".join(cell(first[part], "ppl_ref") for part in TEXTS)
    short, long = (f"{first[part]['task_answers'] / first[part]['task_contexts']:.0f}" for part in LOOKUPS)
    reply = count(int(first["generation"]["scored_tokens"]), "token")
    tables = [f"{line.name} {size}" for line in card.lines if (size := cell(line["long"], "table_bytes"))]
    legend = [
        "bits: held for each cached value, with scales and exact tokens, at that prompt length. 'text bits' are "
        "those at which the KL on prose was measured. An unquantized cache takes 16."
        + f" Fitted tables, which all sequences share, come on top: {', '.join(tables)}."
        * bool(tables),
        f"KL: how far the policy moves the next-token distribution, in nats, over {texts}. The unquantized model's "
        f"perplexities there are {perplexities}.",
        "lost: the drop from the unquantized model's share of lookups found, in points. A lookup asks for a key's "
        f"value in a prompt of that many tokens. A short prompt has {short} lookups, and a long one {long}.",
        f"verdict: 'keeps' rules out a loss above {points(card.limit)}, and 'loses' rules out a smaller one. "
        "'unsettled' does neither, and is no pass. A verdict holds for its length alone.",
        f"reply: one greedy text. Its KL is along the unquantized model's {reply}. "
        "'same for' counts the tokens before the two texts part. 'repeat' is the share of 4-grams that occurred "
        "before, so a reply that ends early repeats less. The unquantized model's figures are in brackets.",
    ]
    if card.dtype in ("bfloat16", "float16"):
        legend.append(f"In {card.dtype}, rounding alone puts a floor under KL, and can flip a near tie between tokens.")
    if any(row["declared"] for row in rows):
        legend.append("d: the bits are declared by a codec or an oracle, not counted.")
    if any(row["unread"] for row in rows):
        legend.append("unread: the policy never acted on so short a text, so nothing was learnt about it.")
    return legend


def _remarks(card: Card) -> list[str]:
    carriers = defaultdict(list)
    for line in card.lines:
        for text in _distinct_remarks(line.parts.values()):
            carriers[text].append(line.name)
    return [f"{who(names, len(card.lines))}: {text}" for text, names in carriers.items()]


def _distinct_remarks(rows: Iterable[Row]) -> Sequence[str]:
    coded = (zip(row["remark_codes"].splitlines(), row["remarks"].splitlines(), strict=False) for row in rows)
    return list(dict.fromkeys(text for pairs in coded for code, text in pairs if code not in _LEFT_OUT))
