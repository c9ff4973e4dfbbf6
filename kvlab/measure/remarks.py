"""What a reader of a result should know: of its text, of idle options, and what 16-bit exact tokens would add."""

from dataclasses import replace

import torch
from torch import Tensor

from kvlab.attention.readers import read_exact
from kvlab.attention.scoring import Scoring
from kvlab.codecs.probes import fitted, random_pages
from kvlab.layout import KINDS, Layer
from kvlab.measure.context import Context
from kvlab.measure.reference import first_window_kl
from kvlab.measure.settings import Settings
from kvlab.numerics.casts import saturate
from kvlab.policies.plan import Plan
from kvlab.traces.trace import Trace

_NOTABLE_SHARE, _NOTABLE_KL = 0.1, 1e-4


def text_remarks(context: Context) -> list[str]:
    return [] if context.settings.trace else list(context.corpus.remarks)


def idle_options(settings: Settings, plan: Plan) -> list[str]:
    reasons: dict[str, str] = {}
    stored = {kind for group, _ in plan.stages() for kind in group.kinds}
    for kind in set(KINDS) - stored:
        keys = [f"policy.{name}" for name in (kind.lower(), f"{kind.lower()}_bits", f"type_{kind.lower()}")]
        reasons |= dict.fromkeys([*keys, f"policy.recent.{kind}"], f"kind {kind} stays exact in every layer")
    if not stored:
        keys = ["mode", "policy.bits", "policy.sink", "policy.recent", "policy.page_size", "policy.seal"]
        reasons |= dict.fromkeys(keys, "nothing is stored")
    if settings.was_given("policy.seed") and not _seed_matters(plan):
        reasons["policy.seed"] = "no codec here draws random numbers"
    if not plan.has("needs_gradients"):
        reasons["calibration.seed"] = "no codec here is fitted to sampled gradients"
    given = [(key, why) for key in settings.given for idle, why in reasons.items() if f"{key}.".startswith(f"{idle}.")]
    return [f"{key} has no effect, as {why}." for key, why in given]


def _seed_matters(plan: Plan) -> bool:
    """Tried, not declared, so that it holds for a user's codec too."""
    for codec, site in plan.codec_sites().items():
        x, sites = random_pages(site), [fitted(codec, replace(site, seed=seed)) for seed in (0, 1)]
        if not torch.equal(*(codec.round_trip(x, each).values for each in sites)):
            return True
    return False


def float16_remarks(context: Context, plan: Plan, trace: Trace, kl: float, bf16: float | None) -> list[str]:
    """Exact tokens are counted at 16 bits but held in float32, which flatters a model that float16 hurts.

    float16 has 3 more bits than bfloat16, so about 1/64 of its KL. Where even 1/8 of `bf16`, that of the whole model,
    would not matter, no pass is made. That leaves overflow, which has its own warning for what is stored.
    """
    model, notable = context.model, max(_NOTABLE_SHARE * kl, _NOTABLE_KL)
    all_stored = all(group.stages for group in plan.all_groups())
    if bf16 is None or (all_stored and (plan.policy.stores_at_once or bf16 / 8 <= notable)):
        return []

    def read_rounded(layer: Layer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        k, v = (saturate(x, torch.float16).to(x.dtype) for x in (k, v))
        return read_exact(layer, q, k, v, scoring)

    rounded = first_window_kl(
        context, trace, "float16 cache", lambda ids, first: model.hidden(ids, read_rounded, first), model.logits
    )
    remark = (
        f"Exact tokens are counted at 16 bits and held in float32. A float16 cache alone costs this model a KL of "
        f"{rounded:.2g} on the first window, so expect up to about that much more in an engine."
    )
    return [remark] if rounded > notable else []
