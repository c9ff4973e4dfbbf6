"""The summary's `method`, which the variants of one method share whatever their size, and the curves of a method."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

# Runners that measure a policy. Any other, such as the search, is itself the method.
_MEASURING = ("evaluate", "tasks", "retrieval", "generate", "explain", "bench")
_SIZE = r"(\S+[._])?bits|(evict\.)?(keep|budget)|(mode\.)?rank|(search\.)?(kl|task_drop)"
_PROTOCOL = r"(model|data|runner|backend|trace|prefill|measures|yardstick|sample|cache|gate)(\.\S+)?"
_CHECKS = r"(search\.|prefix\.)?(check_tasks|task_length|task_samples|rivals)"
_RIVAL = re.compile(r" \((beside|best \w+ for) \w+=.*\)")  # ends the label of a row that a job sets beside its own
_SETTING = re.compile(rf"(?<!\S)\+*({_SIZE}|{_PROTOCOL}|{_CHECKS})=(\[.*?\]|\S*)")
_WIDTH = re.compile(r"(?<!\S)(?<!with )(at )?[\d.]+(-bit| bits)(?!\S)")  # as in a variant named "KIVI 2-bit"
_KEPT = re.compile(r"\b(keep|budget)=[^,)]*")  # the size of an eviction rule, in the column `schedule`


def default_method(label: str, runner: str, overrides: str) -> str:
    """`label` without the words that set its size, or that say what it was measured on."""
    text = f" {label} "
    if runner in _MEASURING:
        text = text.replace(f" {runner} ", " ", 1) if text.startswith(f" {runner} ") else text
        for own in _overrides_under(f"{runner}.", overrides):
            text = text.replace(f" {own} ", " ").replace(f" {own.removeprefix(f'{runner}.')} ", " ")
    text = _SETTING.sub("", _RIVAL.sub("", text))
    if len(_WIDTH.findall(text)) == 1:
        text = _WIDTH.sub("", text)
    return " ".join(text.split()) or label


def with_methods(summary: pa.Table) -> pa.Table:
    """`summary`, with the default `method` for each job that was given none."""

    def method(row: Mapping[str, Any]) -> str:
        given, *sources = (str(row.get(column) or "") for column in ("method", "label", "runner", "overrides"))
        return given or default_method(*sources) or str(row["job"])[:8]

    methods = pa.array(map(method, summary.to_pylist()), pa.string())
    return summary.select([name for name in summary.column_names if name != "method"]).append_column("method", methods)


def curve_names(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """By job, the name of its curve: its method, then whatever tells it from other curves of that method.

    A curve is one method under one schedule, so the jobs of one `method` may lie on several.
    """
    methods: dict[str, dict[str, list[tuple[str, ...] | None]]] = defaultdict(dict)
    for row in rows:
        methods[row["method"]][row["job"]] = _curve_facts(row)
    names = {}
    for method, jobs in methods.items():
        known = ([set(words) for words in fact if words is not None] for fact in zip(*jobs.values(), strict=True))
        shared = [set.intersection(*fact) if fact else set() for fact in known]
        for job, facts in jobs.items():
            own = [
                word for words, common in zip(facts, shared, strict=True) for word in words or () if word not in common
            ]
            names[job] = f"{method} ({', '.join(own)})" if own else method
    return names


def _curve_facts(row: Mapping[str, Any]) -> list[tuple[str, ...] | None]:
    """What the jobs of one curve have in common, each as words. A fact that is None sets no job apart."""
    ages, _, rule = row["schedule"].partition(" evict=")
    if row["policy"] == "searched":  # a search chooses the schedule for each size
        ages = rule = ""
    named = _overrides_under("method=", row["overrides"])
    by_label = not named and row["method"] == default_method(row["label"], row["runner"], row["overrides"])
    return [
        # A label leaves out whether its name is a mode's or a policy's, and any calibration that was not swept.
        ("mode" if row["policy"] == "uniform" else "policy",) if by_label and row["policy"] else None,
        tuple(_overrides_under("calibration.", row["overrides"])) if by_label else None,
        tuple(re.split(r" (?=\w+=)", ages)) if ages and row["schedule"] != "nothing stored" else None,
        (_KEPT.sub(r"\1", rule),) if rule else None,  # keep=1 evicts nothing, and ends the curve of any rule
    ]


def _overrides_under(start: str, overrides: str) -> list[str]:
    with suppress(ValueError):  # a table that was edited
        return sorted(word.lstrip("+") for word in shlex.split(overrides) if word.lstrip("+").startswith(start))
    return []
