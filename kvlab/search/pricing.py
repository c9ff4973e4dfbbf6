"""What a codec would cost in one place, in bytes and in KL, on calibration text that its tables have not seen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvlab.cache.storing import store
from kvlab.cache.tables import calibrated_stages, fit_tables
from kvlab.codecs.base import Codec
from kvlab.codecs.transform.entropy import TransformEntropy
from kvlab.codecs.transform.fixed_rate import Transform
from kvlab.layout import Layout
from kvlab.policies.plan import HeadGroup, Plan, Stage
from kvlab.policies.policy import Policy
from kvlab.policies.schedule import Schedule
from kvlab.search.estimate import cost, error_products
from kvlab.search.gradients import CalibrationGradients

_Tables = dict[tuple[HeadGroup, int, int], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Price:
    token_bytes: float  # NaN if no window fills a page
    kl: NDArray[np.float64]  # [ages, tokens]: each position's share of the mean KL, if stored from that age on

    def by_age(self, sink: int) -> NDArray[np.float64]:
        return self.kl[:, sink:].sum(1)


class Pricer:
    """Prices codecs, and keeps the prices and the tables that it fits."""

    def __init__(
        self, layout: Layout, gradients: CalibrationGradients, device: torch.device, tables: _Tables | None = None
    ) -> None:
        self.layout, self.gradients, self._device = layout, gradients, device
        self._tables = {} if tables is None else tables
        self._prices: dict[tuple[HeadGroup, int, int, int], Price] = {}

    def on_one_window(self) -> "Pricer":
        """A quicker and noisier pricer with the same tables."""
        longest = max(self.gradients.checking, key=lambda check: len(check.window.ids))
        return Pricer(self.layout, replace(self.gradients, checking=[longest]), self._device, self._tables)

    def price(self, group: HeadGroup, codec: Codec, schedule: Schedule, seed: int = 0) -> Price:
        """The price of `codec` alone on the heads of `group`. It holds for any sink past the first token."""
        alone = replace(group, stages=(Stage(0, 0, codec),))
        key = alone, min(schedule.sink, 1), schedule.unit if codec.traits.spans_tokens else 1, seed
        if key not in self._prices:
            self._prices[key] = self._measure(alone, self.fitted(self._plan(*key)))
        return self._prices[key]

    def fitted(self, plan: Plan) -> Plan:
        """`plan` with tables from the fitting windows. Its stages may share them."""
        tables = {}
        for group, stage in calibrated_stages(plan):
            codec = _table_owner(stage.codec)
            paged = stage.codec.traits.spans_tokens and not isinstance(codec, TransformEntropy)
            alone = replace(group, stages=(Stage(0, 0, codec),))
            key = alone, plan.schedule.unit if paged else 1, plan.policy.seed
            if key not in self._tables:
                (self._tables[key],) = fit_tables(
                    self._plan(alone, 1, *key[1:]), self.gradients.fitting
                ).tables.values()
            tables[group.key(stage)] = self._tables[key]
        return replace(plan, tables=tables)

    def _plan(self, group: HeadGroup, sink: int, unit: int, seed: int) -> Plan:
        return Plan(Policy(sink=sink, page_size=unit, seed=seed), self.layout, {group.layer.index: (group,)})

    def _measure(self, group: HeadGroup, plan: Plan) -> Price:
        gradients, index, sink = self.gradients, group.layer.index, plan.schedule.sink
        kl = torch.zeros(len(gradients.ages), gradients.longest, dtype=torch.float64)
        size, count = 0.0, 0
        for check in gradients.checking:
            samples = [layers[index] for layers in check.by_age]
            for coded in store(plan, group, group.gather(samples[0].k, samples[0].v).to(self._device)):
                tokens = coded.values.shape[2]
                size += float((coded.payload_bytes + coded.metadata_bytes).cpu().double().sum())
                count += tokens
                for row, sample in zip(kl, samples, strict=True):
                    row[sink : sink + tokens] += cost(error_products(group, sample, sink, coded.values).sum(0))
        return Price(size / count if count else math.nan, kl.numpy() / gradients.scored)


def _table_owner(codec: Codec) -> Codec:
    """The transform codecs fit the same tables at every rate and page size, so one fit serves them all."""
    if isinstance(codec, Transform):
        return replace(codec, bits=Transform.bits)
    return replace(codec, step=TransformEntropy.step) if isinstance(codec, TransformEntropy) else codec
