"""Choosing among policies: estimates make a short list, and forward passes on the checking windows decide."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from kvlab.cache.accounting import EXACT_BYTES, Ledger
from kvlab.errors import InputError
from kvlab.policies.engines.vllm import VllmPolicy
from kvlab.policies.plan import Plan, make_plan
from kvlab.policies.policy import Policy
from kvlab.search.allocate import Option, allocate
from kvlab.search.budget import BitCounter, Target
from kvlab.search.design import Designer
from kvlab.search.pricing import Pricer

_SHORT_LIST, _MOST_TRIALS = 3, 8
_DOUBT = 2
_ROUNDS = 4
_CLOSE = 0.9  # of a KL target: nearer than this is within the noise of the checking windows
_AIM = 0.96
_LEAP = 4  # the most by which one trial of lookups moves the aim: few lost answers say little of how near it is


@dataclass(frozen=True)
class Entry:
    """A policy with its tables. `held_out_kl` is measured on the checking windows, if it made a short list.

    So is `held_out_drop` on lookups, under a target of task drop. The estimate stands in for either until then.
    """

    plan: Plan
    bits: float
    estimated_kl: float
    held_out_kl: float = math.nan
    held_out_drop: float = math.nan

    @property
    def tried(self) -> bool:
        return not math.isnan(self.held_out_kl)

    def loss(self, target: Target) -> float:
        if not self.tried:
            return self.estimated_kl
        return self.held_out_kl if target.task_drop is None else self.held_out_drop

    def rank(self, target: Target) -> tuple[float, ...]:
        return target.rank(self.bits, self.loss(target))


@dataclass(frozen=True)
class Selector:
    pricer: Pricer
    quick: Pricer  # for the many ready-made policies
    counter: BitCounter
    trial: Callable[[Plan], tuple[float, Ledger]]  # the KL and the bytes on the checking windows
    recall: Callable[[Plan], float]  # the task drop on prompts that are not the scored ones

    def design(self, designer: Designer, ages: int, target: Target) -> list[Entry]:
        """Designs of so many ages. Where a trial shows the estimates to be off, the aim moves by as much."""
        aim, entries = target, list[Entry]()
        for _ in range(_ROUNDS):
            policy = designer.best(ages, aim)
            if policy is None or any(policy == entry.plan.policy for entry in entries):
                break
            guess = self._estimate(make_plan(policy, self.pricer.layout), self.pricer)
            entry = self._try(guess, target)
            entries.append(entry)
            if target.bits is not None:
                if entry.bits <= target.bits:
                    break
                aim = Target(bits=0.998 * target.bits * guess.bits / entry.bits)
            elif target.kl is not None:
                if _CLOSE * target.kl <= entry.held_out_kl <= target.kl or not entry.held_out_kl:
                    break
                aim = Target(kl=_AIM * target.kl * entry.estimated_kl / entry.held_out_kl)
            elif target.task_drop is not None:
                if _CLOSE * target.task_drop <= (drop := entry.loss(target)) <= target.task_drop:
                    break
                change = _AIM * target.task_drop / max(drop, target.task_drop / _LEAP)
                aim = Target(kl=entry.estimated_kl * max(change, 1 / _LEAP))
        return entries

    def enter(self, policies: Iterable[Policy]) -> list[Entry]:
        """Estimates for those of `policies` that the model can run and whose pages the checking windows fill."""
        entries = []
        for policy in policies:
            with suppress(InputError):
                entries.append(self._estimate(make_plan(policy, self.pricer.layout), self.quick))
        return [entry for entry in entries if not math.isnan(entry.bits)]

    def with_skipped_layers(self, entries: Sequence[Entry], target: Target) -> Iterator[Policy]:
        """vLLM's policies with the layers left exact that serve the target best."""
        size = math.inf if target.bits is None else target.bits / self.counter.bits_per_byte
        for plan in (entry.plan for entry in entries):
            if isinstance(plan.policy, VllmPolicy):
                layers: list[list[Option[tuple[int, ...]]]] = [
                    [
                        Option(*self._layer_cost(plan, layer.index, self.quick), choice=()),
                        Option(self.counter.values(layer) * EXACT_BYTES, 0.0, (layer.index,)),
                    ]
                    for layer in plan.layout.cached
                    if any(group.stages for group in plan.groups[layer.index])
                ]
                chosen = allocate(layers, size=size - self._unquantized(plan), kl=target.loss or -math.inf)
                if skipped := sum((own.choice for own in chosen), ()):
                    yield replace(plan.policy, name=f"{plan.policy.name}, {len(skipped)} skipped", skip_layers=skipped)

    def decide(self, entries: Sequence[Entry], target: Target) -> list[Entry]:
        """`entries`, best first: those that had a trial, then the rest by their estimates."""
        waiting, tried, optimism = list(entries), list[Entry](), 1.0

        def promise(entry: Entry) -> tuple[float, ...]:
            return target.rank(entry.bits, optimism * entry.estimated_kl)

        while waiting and len(tried) < _MOST_TRIALS:
            waiting.sort(key=promise)
            if tried:
                # Sizes are known but KL is not, so the first few runners-up get the benefit of the doubt.
                doubt = _DOUBT if len(tried) < _SHORT_LIST else 1
                hope = target.rank(waiting[0].bits, optimism * waiting[0].estimated_kl / doubt)
                if hope >= min(entry.rank(target) for entry in tried):
                    break
            entry = self._try(waiting.pop(0), target)
            if entry.tried:
                tried.append(entry)
                optimism = entry.loss(target) / entry.estimated_kl if entry.estimated_kl else optimism
        return sorted(tried, key=lambda entry: entry.rank(target)) + waiting

    def _try(self, entry: Entry, target: Target) -> Entry:
        kl, ledger = self.trial(entry.plan)
        drop = math.nan if ledger.unread or target.task_drop is None else self.recall(entry.plan)
        if ledger.unread or (target.task_drop is not None and math.isnan(drop)):
            return entry  # a codec would look lossless only because the windows or the prompts are short
        return replace(entry, bits=self.counter.bits(ledger), held_out_kl=kl, held_out_drop=drop)

    def _estimate(self, plan: Plan, pricer: Pricer) -> Entry:
        sizes, kls = zip(*(self._layer_cost(plan, index, pricer) for index in plan.groups), strict=True)
        return Entry(pricer.fitted(plan), self.counter.bits_per_byte * sum(sizes), sum(kls))

    def _layer_cost(self, plan: Plan, index: int, pricer: Pricer) -> tuple[float, float]:
        schedule, size, kl = plan.schedule, 0.0, 0.0
        for group in plan.groups[index]:
            prices = [pricer.price(group, stage.codec, schedule, plan.policy.seed) for stage in group.stages]
            size += sum(self.counter.group_bytes(schedule, group, [price.token_bytes for price in prices]))
            for stage, price in zip(group.stages, prices, strict=True):
                kl += float(price.by_age(schedule.sink) @ pricer.gradients.age_weights(schedule, stage.recent))
        return size, kl

    def _unquantized(self, plan: Plan) -> float:
        """The bytes of the layers that `plan` already leaves exact."""
        layers = (layer for layer in plan.layout.cached if not any(t.stages for t in plan.groups[layer.index]))
        return EXACT_BYTES * sum(map(self.counter.values, layers))
