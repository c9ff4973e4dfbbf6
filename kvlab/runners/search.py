"""runner=search: the best policy for a budget of bits or of KL, measured on text that the search has not seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import pandas as pd
import torch

from kvlab.attention.readers import read_exact
from kvlab.cache.accounting import Ledger
from kvlab.cache.tables import save_policy
from kvlab.data.windows import Corpus
from kvlab.errors import InputError, require
from kvlab.files.disk import hash_json
from kvlab.jobs.job import Runner
from kvlab.layout import Layout
from kvlab.measure.context import Context, corpus_hash
from kvlab.measure.drift import measure_drift
from kvlab.measure.evaluation import evaluate
from kvlab.measure.outcome import Outcome, schedule_text
from kvlab.measure.progress import progress
from kvlab.policies.engines import llamacpp, vllm
from kvlab.policies.plan import Plan
from kvlab.policies.policy import Policy
from kvlab.policies.registry import policy_spec
from kvlab.search.budget import BitCounter, Target
from kvlab.search.design import Designer
from kvlab.search.gradients import CalibrationGradients
from kvlab.search.menu import candidates, entropy_codecs, fixed_codecs, screen
from kvlab.search.pricing import Pricer
from kvlab.search.selector import Entry, Selector

_ENGINES = {"llamacpp": llamacpp.candidates, "vllm": vllm.candidates}
_SHORTEST_WINDOW = 64
# Entropy-coded sizes differ by about 3% between windows, and run as much higher far from the fitting text.
_BITS_MARGIN, _KL_MARGIN = 0.08, 0.1


@dataclass(frozen=True)
class Search(Runner):
    name = "search"
    uses = ("model", "data", "measures", "yardstick", "calibration", "cache")

    bits: float | None = None
    kl: float | None = None
    context: int | None = None  # the length at which bits are counted; by default the scored positions
    space: Literal["all", "fixed", "llamacpp", "vllm"] = "all"
    ages: int = 2  # the most that a design may have
    margin: float | None = None  # the share of the budget kept back, as other text costs more or less
    presets: tuple[Policy, ...] = ()  # the command line makes them from their overrides

    def __post_init__(self) -> None:
        require((self.bits is None) != (self.kl is None), "give one budget: search.bits=3 or search.kl=0.01.")
        require(self.bits is None or 0 < self.bits <= 16, f"bits must be above 0 and at most 16, not {self.bits}.")
        require(self.kl is None or self.kl > 0, f"kl must be above 0, not {self.kl}.")
        require(self.context is None or self.context >= 1, f"context must be 1 token or more, not {self.context}.")
        require(self.ages in (1, 2), f"ages must be 1 or 2, not {self.ages}.")
        require(self.margin is None or 0 <= self.margin < 1, f"margin must be from 0 to below 1, not {self.margin}.")
        require(
            self.margin is None or self.kl is not None or self.space == "all",
            f"margin has no effect, as the sizes in space={self.space} do not depend on the text. Remove it.",
        )

    def prepare(self, context: Context) -> Mapping[str, Any]:
        hashes, windows = context.input_hashes(), context.calibration_corpus.windows
        require("logits" in context.settings.measures, "A search is judged by KL. Add logits to measures.")
        require(
            len(windows) >= 2,
            "A search needs two calibration windows or more, to fit on some and check on others. "
            "Raise calibration.windows, or give calibration.path a longer text.",
        )
        require(
            all(max(len(window.ids) for window in part) >= _SHORTEST_WINDOW for part in _split(windows)),
            f"A search needs calibration windows of {_SHORTEST_WINDOW} tokens or more. Raise calibration.window.",
        )
        if self.space in _ENGINES:
            require(
                not context.settings.was_given("search.ages"),
                f"search.ages has no effect with {self.space}. Remove it.",
            )
            require(
                _ENGINES[self.space](context.planned_layout),
                f"kvlab knows no cache of {self.space} that can hold this model. Use search.space=fixed or all.",
            )
        presets = hash_json([policy_spec(policy) for policy in self.presets])
        return hashes | {"calibration_text": corpus_hash(context.calibration_corpus), "presets": presets}

    def run(self, context: Context) -> Sequence[Outcome]:
        selector, aim = self._selector(context), self._aim
        engines = selector.enter(_engine_policies(context, selector.pricer.layout))
        engines += selector.enter(selector.with_skipped_layers(engines, aim))
        presets = selector.enter(_for_checkpoint(context, self.presets))
        if self.space in _ENGINES:
            engines = [entry for entry in engines if entry.plan.policy.type == self.space]
        fields = {"engine": selector.decide(engines, aim)}
        if self.space not in _ENGINES:
            fields["design"] = self._designs(selector)
            fields["preset"] = selector.decide([entry for entry in presets if self._allows(entry.plan)], aim)
        winner = min((entry for own in fields.values() for entry in own if entry.tried), key=lambda e: e.rank(aim))
        if self.kl is not None or self.space != "all":
            fields["preset"] = selector.decide(presets, Target(bits=self.bits or winner.bits))
        shown = {"found": winner} | {
            role: fields[role][0] for role in ("preset", "engine") if fields[role] and fields[role][0].tried
        }
        first, *rivals = self._outcomes(context, shown, _table(fields))
        entered = {entry.plan.policy.name for entry in presets}
        if unfit := [policy.name for policy in self.presets if policy.name not in entered]:
            first = replace(
                first, text=f"{first.text}\nLeft out, as unfit for this model or window: {', '.join(unfit)}"
            )
        return [first, *rivals]

    @property
    def _aim(self) -> Target:
        if self.kl is None:
            return Target(bits=self.bits)
        return Target(kl=self.kl * (1 - (_KL_MARGIN if self.margin is None else self.margin)))

    def _allows(self, plan: Plan) -> bool:
        return self.space == "all" or all(stage.codec.traits.fixed_rate for _, stage in plan.stages())

    def _selector(self, context: Context) -> Selector:
        corpus, seed = context.calibration_corpus, context.settings.calibration.seed
        key = context.run_key(corpus_hash(corpus), seed, context.settings.data.window)
        study = context.shared.latest("samples", ("search", key), lambda: _Study(context))
        scored = torch.cat([window.scored + 1 for window in context.corpus.windows])
        lengths = scored if self.context is None else torch.tensor([self.context])
        margin = 0.0 if self.bits is None else _BITS_MARGIN if self.margin is None else self.margin
        counter = BitCounter(study.pricer.layout, lengths, margin)
        return Selector(study.pricer, study.quick, counter, partial(study.trial, context))

    def _designs(self, selector: Selector) -> list[Entry]:
        codecs = fixed_codecs() + (entropy_codecs(selector.pricer.layout) if self.space == "all" else [])
        menu = screen(selector.quick, list(candidates(codecs)))
        designer = Designer(selector.pricer, menu, selector.counter, partial(progress, what="pricing", unit="layer"))
        entries = [entry for ages in range(1, self.ages + 1) for entry in selector.design(designer, ages, self._aim)]
        return sorted(entries, key=lambda entry: entry.rank(self._aim))

    def _outcomes(self, context: Context, shown: dict[str, Entry], table: pd.DataFrame) -> list[Outcome]:
        budget = f"bits={self.bits:g}" if self.kl is None else f"kl={self.kl:g}"
        budget += "".join(f" {key}={value}" for key in ("space", "context") if (value := self._unusual(key)))
        target, outcomes, seen = Target(self.bits, self.kl), dict[str, Outcome](), dict[str, Outcome]()
        for role, entry in shown.items():
            name = entry.plan.policy.name
            if name not in seen:
                seen[name] = evaluate(context, entry.plan, context.settings.measures, self.context)
            own = dict(seen[name].summary)
            own["budget_bits"] = own.pop("context_bits", own["bits_per_value"])
            own |= {"role": role, "predicted_bits": entry.bits, "predicted_kl": entry.estimated_kl}
            own |= {"held_out_kl": entry.held_out_kl, "budget_met": not target.excess(own["budget_bits"], own["kl"])}
            if role != "found":
                own["label"] = f"{name} (best {role} for {budget})"
            outcomes[role] = replace(seen[name], summary=own)

        found, plan = outcomes["found"], shown["found"].plan
        verdict = self._verdict(shown["found"], found.summary)
        files = save_policy(
            plan, context.scratch / "policy.yaml", context.model_hash, context.calibration_corpus.text_hash
        )
        first = Outcome(
            {**found.summary, "remarks": [*found.summary["remarks"], *verdict]},
            {**found.tables, "search": table},
            {path.name: path for path in files},
            "\n".join([f"Search for {budget}", _comparison(outcomes), *verdict, *_notes(outcomes)]),
        )
        # A rival that is the winner itself has its line in the text, but no second row.
        return [first, *(outcomes[role] for role, entry in shown.items() if entry.plan.policy != plan.policy)]

    def _unusual(self, key: str) -> Any:
        return None if getattr(self, key) == getattr(Search, key) else getattr(self, key)

    def _verdict(self, winner: Entry, row: Mapping[str, Any]) -> list[str]:
        if row["budget_met"]:
            return []
        what, measured = ("bits", row["budget_bits"]) if self.kl is None else ("kl", row["kl"])
        wanted = f"search.{what}={self.bits or self.kl:g}"
        if Target(self.bits, self.kl).excess(winner.bits, winner.held_out_kl):
            return [f"{wanted} cannot be met in space={self.space}. The nearest is this policy, at {measured:.4g}."]
        fix = "Raise search.margin, or calibrate on text more like it."
        return [f"{wanted} is met on the calibration text but missed on the scored text, at {measured:.4g}. {fix}"]


class _Study:
    """What the searches of one sweep share: the backward passes, the prices and the trials."""

    def __init__(self, context: Context) -> None:
        model, (fitting, checking) = context.model, _split(context.calibration_corpus.windows)
        model.check_head()
        seed = context.settings.calibration.seed
        gradients = CalibrationGradients.gather(model, fitting, checking, seed, partial(progress, what="calibrating"))
        self.pricer = Pricer(model.layout, gradients, model.device)
        self.quick = self.pricer.on_one_window()
        self._checking = Corpus(tuple(checking), "")
        self._hidden = [model.hidden(window.ids[None], read_exact)[0].cpu() for window in checking]
        self._trials: dict[str, tuple[float, Ledger]] = {}

    def trial(self, context: Context, plan: Plan) -> tuple[float, Ledger]:
        key = hash_json(policy_spec(plan.policy))
        if key not in self._trials:
            tokens, ledger = measure_drift(context.model, plan, self._checking, self._hidden.__getitem__)
            self._trials[key] = float(tokens["kl"].mean()), ledger
        return self._trials[key]


def _split(windows: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Those to fit on, and the last quarter to check on."""
    checking = max(1, len(windows) // 4)
    return windows[:-checking], windows[-checking:]


def _engine_policies(context: Context, layout: Layout) -> list[Policy]:
    return _for_checkpoint(context, [policy for offer in _ENGINES.values() for policy in offer(layout)])


def _for_checkpoint(context: Context, policies: Sequence[Policy]) -> list[Policy]:
    usable = []
    for policy in policies:
        try:
            usable.append(Context(replace(context.settings, policy=policy), context.shared).policy)
        except InputError:
            continue  # the engine would refuse it for this checkpoint
    return usable


def _table(fields: Mapping[str, Sequence[Entry]]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "role": role,
            "policy": entry.plan.policy.name,
            "schedule": schedule_text(entry.plan),
            "predicted_bits": entry.bits,
            "predicted_kl": entry.estimated_kl,
            "held_out_kl": entry.held_out_kl,
        }
        for role, entries in sorted(fields.items())
        for entry in entries
    )


def _comparison(outcomes: Mapping[str, Outcome]) -> str:
    columns = {
        "predicted_bits": "bits: predicted",
        "budget_bits": "measured",
        "predicted_kl": "KL: estimated",
        "held_out_kl": "held out",
        "kl": "measured",
    }
    rows = pd.DataFrame([outcome.summary for outcome in outcomes.values()])
    rows["role"] = [role if role == "found" else f"best {role}" for role in outcomes]
    rows["budget_met"] = rows["budget_met"].map({True: "within", False: "over"})
    header = ["", "policy", *columns.values(), "budget"]
    shown = rows[["role", "policy", *columns, "budget_met"]]
    return shown.to_string(index=False, header=header, float_format="{:.4g}".format)


def _notes(outcomes: Mapping[str, Outcome]) -> list[str]:
    found, notes = outcomes["found"].summary, []
    if not found["runs_on"]:
        tables = f" Its tables take {found['table_bytes'] / 1e6:.3g} MB, once." if found["table_bytes"] else ""
        notes.append(f"No engine runs the policy found; kvlab.PagedCache does.{tables}")
    if "engine" in outcomes:
        engine = outcomes["engine"].summary
        notes.append(f"In {engine['runs_on']} today: {engine['engine_flags']}")
    else:
        notes.append("kvlab knows no engine's cache that can hold this model.")
    if "preset" not in outcomes:
        notes.append("None of search.presets could be tried on this model and these windows.")
    return [*notes, "Use it with policy=file policy.path=policy.yaml, from the result folder."]
