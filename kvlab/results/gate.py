"""Limits on a run's results, for users' own CI."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import pandas as pd

from kvlab.errors import InputError, require, suggest
from kvlab.options import build, convert
from kvlab.results.tables import ANSWER_FLAGS, SCHEMAS
from kvlab.results.verdict import evidence_flaw, judge


def _starting(*starts: str) -> tuple[str, ...]:
    return tuple(name for name in SCHEMAS["summary"].names if name.startswith(starts))


_SIZES = ("bits_per_value", "stored_bits_per_value", "table_bytes", "declared", *_starting("bytes_", "exact_bytes_"))
_DRIFT = (*_starting("kl", "top1_"), "scored_tokens")
_MEASURES = {
    "pages": ("quant_error", "token_p95_error", "nmse", "clipped"),
    "attention": ("attention_error", "attention_kl", "score_error", "topk_overlap"),
    "logits": (*_DRIFT, *_starting("ppl"), "bf16_kl"),
}
_EVALUATE = (*_SIZES, *(name for names in _MEASURES.values() for name in names))
SCORES = (*_starting("task_"), "same_text")
_LOOPS = ("loops", "loops_ref")
CHECKS = tuple(flag for flag in ANSWER_FLAGS if flag not in SCORES + _LOOPS)  # of JSON, tool calls and logs
_RETRIEVAL = _starting("exact_match", "answer_logprob")
_SEARCH_BITS = ("budget_bits", "predicted_bits", "task_bits")
_SEARCH = (*_SEARCH_BITS, "budget_met", "predicted_kl", "held_out_kl", "held_out_drop")
_TIMES = ("pack_seconds", "unpack_seconds", "prefill_seconds")
# The numeric columns of the summary that each runner can fill, beside `seconds`.
COLUMNS = {
    "evaluate": _EVALUATE,
    "tasks": (*_SIZES, *_DRIFT, *SCORES, *_LOOPS, *CHECKS),
    "retrieval": (*_SIZES, *_DRIFT, *SCORES, *_RETRIEVAL),
    "generate": (*_SIZES, *_DRIFT, "same_text", "first_difference", "agreement", "repetition", "repetition_ref"),
    "search": (*_EVALUATE, *SCORES, *_SEARCH),
    "prefix": (
        *_DRIFT,
        *_starting("ppl"),
        *SCORES,
        *_TIMES,
        "bits_per_value",
        "table_bytes",
        "task_bits",
        "predicted_bits",
        "budget_met",
    ),
    "weights": (*_DRIFT, *_starting("ppl"), "weight_bits", "weight_bytes"),
    "explain": ("bits_per_value", "table_bytes", "declared", "sequence_bytes"),
    "plan": ("sequences",),
    "sensitivity": ("rank_correlation",),
    "bench": ("threads",),
}
_FLOORS = (
    *_starting("task_score", "top1_", "json_", "tool_", "arguments_", "word_f1", "task_at_stake"),
    *_RETRIEVAL,
    *("same_text", "first_difference", "agreement", "topk_overlap", "rank_correlation", "budget_met"),
    *("sequences", "scored_tokens", "task_answers", "task_contexts", "task_length"),
)
_NOT_QUALITY = (*_SIZES, *_SEARCH_BITS, "seconds")
_DROPS = (*_starting("task_drop"), "held_out_drop")
_SHARES = (
    *_starting("task_score", "top1_", "exact_match", "repetition"),
    *ANSWER_FLAGS,
    *("agreement", "topk_overlap", "clipped", "budget_met", "declared", "task_limit", "task_at_stake"),
)
# The values that a column can take, where they are not all those from 0 up.
_RANGES = (
    dict.fromkeys(_SHARES, (0.0, 1.0))
    | dict.fromkeys([*_DROPS, "rank_correlation"], (-1.0, 1.0))
    | dict.fromkeys(_starting("ppl_drift"), (-1.0, math.inf))
    | dict.fromkeys(_starting("answer_logprob"), (-math.inf, 0.0))
    | dict.fromkeys(["ppl", "ppl_ref"], (1.0, math.inf))
)


@dataclass(frozen=True)
class Gate:
    """Each limit is the least that the summary's column may be, for a score or an agreement, and else the most."""

    kl: float | None = None
    kl_high: float | None = None
    kl_p99: float | None = None
    ppl_drift: float | None = None
    top1_agreement: float | None = None
    attention_error: float | None = None
    quant_error: float | None = None
    token_p95_error: float | None = None
    bits_per_value: float | None = None
    stored_bits_per_value: float | None = None
    others: tuple[tuple[str, float], ...] = ()  # limits on columns that only some runners know

    @classmethod
    def from_spec(cls, spec: Any, where: str) -> "Gate":
        limits = convert(spec, dict[str, float | None], where)
        for name, limit in limits.items():
            if limit is not None:
                _check_range(name, limit)
        usual = {name: limits.pop(name) for name in _USUAL if name in limits}
        others = tuple((name, limit) for name, limit in limits.items() if limit is not None)
        return replace(build(cls, usual, where), others=others)

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name in _USUAL if (limit := getattr(self, name)) is not None} | dict(self.others)

    def check_runner(self, runner: str) -> None:
        """Refuse a limit on a column that `runner` never fills."""
        own = ("seconds", *COLUMNS.get(runner, ()))
        for name, _ in self.others:
            givers = " or ".join(f"runner={other}" for other, names in COLUMNS.items() if name in names)
            require(name in own or not givers, f"gate.{name} needs {givers}: runner={runner} does not give {name}.")
        self.check_columns(own)

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuse a limit on a column that is not one of these numeric `columns`."""
        for name, _ in self.others:
            if name not in columns:
                hint = suggest(name, {*_USUAL, *columns})
                raise InputError(f"Unknown key 'gate.{name}': a gate takes a numeric column of the summary. {hint}")

    def refuse(self, columns: Iterable[str], needs: str) -> None:
        for name in columns:
            require(name not in self.limits, f"gate.{name} needs {needs}.")

    def check_measures(self, measures: tuple[str, ...]) -> None:
        for measure, columns in _MEASURES.items():
            if measure not in measures:
                self.refuse(columns, f"{measure} among the measures, which this job does not compute")

    def breaches(self, row: pd.Series) -> list[str]:
        """What a job's summary row exceeds. A figure that was not measured, or not on every codec, never passes."""
        found, unread = [], row.get("unread")
        for name, limit in self.limits.items():
            value, floor = row.get(name, float("nan")), name in _FLOORS
            if pd.isna(value):
                found.append(f"{row['label']}: {name} was not measured, so gate.{name}={limit:g} cannot pass.")
            elif isinstance(unread, str) and unread and name not in _NOT_QUALITY:
                found.append(f"{row['label']}: no query read {unread}, so gate.{name}={limit:g} cannot pass.")
            elif name in _DROPS and (flaw := evidence_flaw(row)):
                found.append(f"{row['label']}: {flaw}, so gate.{name}={limit:g} cannot pass.")
            elif value < limit if floor else value > limit:
                found.append(
                    f"{row['label']}: {name} is {value:.4g}, {'below' if floor else 'above'} gate.{name}={limit:g}."
                )
            elif name == "task_drop_high" and (verdict := judge(row, limit)).name != "keeps":
                found.append(f"{row['label']}: {verdict.reason}, so gate.{name}={limit:g} cannot pass.")
        return found


def _check_range(name: str, limit: float) -> None:
    """Refuse a limit that the column cannot reach, or a ceiling that it cannot pass, such as 2 for 2 points."""
    least, most = _RANGES.get(name, (0.0, math.inf))
    span = f"from {least:g} up" if most == math.inf else f"from {least:g} to {most:g}"
    share = f" It is a share, so {limit:g}% is written {limit / 100:g}." if most == 1 and 1 <= limit <= 100 else ""
    require(least <= limit <= most, f"gate.{name}={limit:g} is out of range, as {name} runs {span}.{share}")
    require(name in _FLOORS or limit < most, f"gate.{name}={limit:g} could never fail, as {name} runs {span}.{share}")


_USUAL = tuple(field.name for field in fields(Gate) if field.name != "others")
