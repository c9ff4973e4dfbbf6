"""What the runners that ask questions have in common. Only this file chooses the local responder for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd

from kvlab.cache.accounting import Ledger
from kvlab.data.template import Template
from kvlab.errors import require
from kvlab.files.disk import hash_json
from kvlab.hf.live_cache import check_holds_bytes
from kvlab.jobs.context import Context
from kvlab.jobs.idle_options import idle_options
from kvlab.jobs.job import Runner
from kvlab.metrics.columns import ledger_columns
from kvlab.metrics.logits import summarize_tokens
from kvlab.models.positions import RopeSwitch
from kvlab.policies.plan import Plan, make_plan
from kvlab.tasks.cases import Case
from kvlab.tasks.framing import Framing
from kvlab.tasks.local import LocalResponder
from kvlab.tasks.requests import Request, by_preamble, most_cached

_MAX_ANSWERS = 200_000
_MAX_PROMPT_TOKENS = 1 << 28  # in all of a job's prompts together
MAX_NEW_TOKENS = 1 << 18


@dataclass(frozen=True)
class AskingRunner(Runner):
    uses: ClassVar[tuple[str, ...]] = ("model", "data", "mode", "policy", "prefill", "calibration", "cache")

    @property
    def reads_data(self) -> bool:
        """Whether the prompts are made from the job's data."""
        return False

    def idle_keys(self, context: Context) -> dict[str, str]:
        idle = super().idle_keys(context)
        idle["backend.batch_size"] = f"with runner={self.name}, which batches its prompts itself"
        if not (self.reads_data or fits_tables(context)):
            idle["data"] = f"here: the prompts come from {self.name}.*, and the policy fits no tables"
        return idle

    def framing(self, context: Context, chat_template: bool | None, new_tokens: int | None = None) -> Framing:
        """With no `chat_template` given, prompts take the model's template wherever it has one."""
        tokenizer = context.tokenizer
        require(
            tokenizer.chat_template or not chat_template,
            f"{self.name}.chat_template: {context.settings.model.label} has none. Remove it, or use the "
            "instruction-tuned model.",
        )
        templated = tokenizer.chat_template and chat_template is not False
        return Framing(tokenizer, Template(tokenizer) if templated else None, new_tokens)


def fits_tables(context: Context) -> bool:
    """A server's job fits none, and has no model whose layout could be asked for."""
    return not context.settings.server.in_use and context.fits_tables


def check_job_size(answers: int, tokens: int, fix: str) -> None:
    for count, limit, what in ((answers, _MAX_ANSWERS, "answers"), (tokens, _MAX_PROMPT_TOKENS, "tokens")):
        require(count <= limit, f"the prompts would hold {count:,} {what}; the limit for a job is {limit:,}. {fix}")


def check_live_cache(context: Context, requests: Sequence[Request]) -> None:
    """Refuse requests whose replies cannot be generated through a live cache under the job's policy."""
    if requests:
        check_holds_bytes(make_plan(context.policy, context.planned_layout))
    require(
        context.policy.evict is None or all(request.preamble.ids for request in requests),
        "evict acts on a context before its question is seen, and some of these questions have none. Give each a "
        "'context', or remove evict.",
    )
    if (switch := RopeSwitch.of(context.config)) and not switch.dynamic:
        # A request with no `ids` shares its cache with no other, so `greedy` can feed it again at the switch.
        for group in by_preamble(request for request in requests if request.ids):
            shortest, longest = len(group[0].preamble.ids), most_cached(group)
            require(
                not shortest <= switch.length < longest,
                f"A context of {shortest} tokens grows to {longest} with its replies, and past {switch.length} this "
                "model's LongRoPE needs another cache. Keep each prompt to one side of that.",
            )


def make_responder(context: Context, plan: Plan, batch_size: int = 8) -> LocalResponder:
    return LocalResponder(context.reference, plan, context.settings.prefill, batch_size)


def input_hashes(context: Context, prompts_hash: str) -> dict[str, Any]:
    """For `prepare`: check the policy, and give the hashes that the result depends on."""
    return {"prompts": prompts_hash, "model": context.model_hash, **context.check_policy()}


def cases_hash(cases: Sequence[Case]) -> str:
    return hash_json([case.identity for case in cases])


def size_columns(context: Context, ledger: Ledger) -> dict[str, Any]:
    """The columns of the ledger's policy and its sizes."""
    columns = ledger_columns(ledger, "answer", "longer prompts")
    columns["remarks"] += idle_options(context.settings, ledger.plan)
    return columns


def summarize_drift(context: Context, tokens: pd.DataFrame, prompts_hash: str, name: str, what: str) -> dict[str, Any]:
    """The drift along the answers. `name` names the protocol, and `what` describes it."""
    settings, exact = context.settings, context.settings.prefill == "exact"
    # The perplexity of text that is copied, or that the model wrote itself, would only be mistaken for evaluate's.
    summary = {key: value for key, value in summarize_tokens(tokens, True).items() if not key.startswith("ppl")}
    protocol = [name, context.model_hash, prompts_hash, settings.backend.dtype, settings.prefill]
    summary |= {"protocol": hash_json(protocol)[:12], "dtype": settings.backend.dtype}
    summary["protocol_text"] = f"{settings.model.label} in {settings.backend.dtype}, {what}{', exact prefill' * exact}"
    return summary
