"""Limits on a run's results, for users' own CI."""

from dataclasses import dataclass, fields

import pandas as pd

from kvlab.errors import InputError

_FLOORS = ("top1_agreement",)
_MEASURE = {"attention_error": "attention", "quant_error": "pages", "token_p95_error": "pages"}


@dataclass(frozen=True)
class Gate:
    """Each limit is the most that the summary's column may be; `top1_agreement` is the least."""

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

    @property
    def limits(self) -> dict[str, float]:
        return {field.name: limit for field in fields(self) if (limit := getattr(self, field.name)) is not None}

    def check_measures(self, measures: tuple[str, ...]) -> None:
        for name in self.limits:
            measure = _MEASURE.get(name, "logits")
            if not name.endswith("bits_per_value") and measure not in measures:
                raise InputError(f"gate.{name} needs {measure} among the measures, which this job does not compute.")

    def breaches(self, row: pd.Series) -> list[str]:
        """What a job's summary row exceeds. A figure that was not measured, or not on every codec, never passes."""
        found, unread = [], row.get("unread")
        for name, limit in self.limits.items():
            value, floor = row.get(name, float("nan")), name in _FLOORS
            if pd.isna(value):
                found.append(f"{row['label']}: {name} was not measured, so gate.{name}={limit:g} cannot pass.")
            elif isinstance(unread, str) and unread and not name.endswith("bits_per_value"):
                found.append(f"{row['label']}: no query read {unread}, so gate.{name}={limit:g} cannot pass.")
            elif value < limit if floor else value > limit:
                found.append(
                    f"{row['label']}: {name} is {value:.4g}, {'below' if floor else 'above'} gate.{name}={limit:g}."
                )
        return found
