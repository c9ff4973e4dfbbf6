"""The table of metrics: every numeric column of the summary, declared once."""

import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf

from kvlab.metrics import computed
from kvlab.metrics.metric import Metric

CONTEXTS = {"8k": 2**13, "32k": 2**15, "128k": 2**17}  # the lengths at which the summary has a sequence's bytes
EXACT_AGES = ("sink", "recent", "exact")  # the age buckets of pages that no codec stored
# The summary's columns of text. The names come before the metrics, and the details after them.
NAME_COLUMNS = ("job", "status", "label", "overrides", "model", "policy", "backend", "runs_on")
DETAIL_COLUMNS = (
    *("runner", "label_parts", "method", "given_method", "role", "part", "settings", "policy_hash"),
    *("protocol", "protocol_text", "dtype", "data", "resample"),
    *(
        "schedule",
        "ages",
        "eviction",
        "selection",
        "calibration",
        "calibrated_on",
        "engine_flags",
        "engine_checked",
        "command",
    ),
    *("verdict", "unread", "shortfall", "remarks", "remark_codes", "error", "metrics"),
)

_CACHE = ("evaluate", "tasks", "retrieval", "generate", "search")  # the runners that count a cache's bytes
_TEXT = ("evaluate", "search", "prefix", "weights")  # the runners that score a text, and not the model's replies

_bits = partial(Metric, kind="cost", format=".2f")
_bytes = partial(Metric, kind="cost", format="bytes")
_count = partial(Metric, better="higher", type="int64", format=",.0f")
_flag = partial(Metric, range=(0, 1), type="bool", format="flag")
_share = partial(Metric, better="higher", range=(0, 1), format=".1%")
_drop = partial(Metric, kind="drop", range=(-1, 1), format="points")
_reply = partial(_share, table="tasks", runners=("tasks",))

# These are flags in the table `tasks`, and the summary has the mean of each under the same name.
_ANSWER_FLAGS = (
    _reply("json_valid", heading="valid JSON", reference=True),
    _reply("tool_match", heading="right tool", reference=True),
    _reply("arguments_match", heading="right arguments", reference=True),
    _reply("word_f1", heading="word F1", reference=True),
    _reply("loops", heading="loops", better="lower", reference=True),
    _reply("loops_log", better="lower"),
    _reply("tool_agreement", heading="same tool"),
    _reply("arguments_agreement", heading="same arguments"),
    _reply("changed_call", heading="changed call", better="lower"),
    _reply("same_text", heading="same text", runners=("tasks", "retrieval", "generate", "search", "prefix")),
)
_served = partial(Metric, table="tasks", runners=("tasks",))
# These come only from a server. Its noise is how the reference's second reply to a question differs from its first.
_SERVED = (
    _served(
        "kl_estimate", "estimated KL", "KL estimate", unit="nats", interval=("kl_estimate_low", "kl_estimate_high")
    ),
    _count("kl_estimate_tokens", table="tasks", runners=("tasks",)),
    _count("noise_answers", table="tasks", runners=("tasks",)),
    _reply("noise_changed", heading="noise: changed", better="lower"),
    _served("noise_drop", heading="noise: drop", range=(-1, 1), format="points"),
    _served("noise_kl_estimate", heading="noise: KL", unit="nats"),
    _drop(
        "net_drop", heading="net drop", table="tasks", runners=("tasks",), interval=("net_drop_low", "net_drop_high")
    ),
)
_DECLARED = (
    # The size of the cache.
    _bits("bits_per_value", "bits per value", "bits", runners=(*_CACHE, "prefix", "explain")),
    _bits("stored_bits_per_value", "stored bits per value", "stored", runners=_CACHE),
    _bits("bits_read_per_value", "bits read per value", "read", runners=(*_CACHE, "prefix")),
    _bytes("table_bytes", heading="tables", type="int64", runners=(*_CACHE, "prefix", "explain")),
    *(_bytes(f"{whose}bytes_{length}", runners=_CACHE) for length in CONTEXTS for whose in ("", "exact_")),
    _flag("declared", kind="cost", runners=(*_CACHE, "explain")),
    # Pages and attention, for each layer alone.
    Metric("quant_error", "page error", "page err", table="pages"),
    Metric("token_p95_error", table="pages"),
    Metric("nmse", table="pages"),
    _share("clipped", better="lower", table="pages"),
    Metric("attention_error", "attention error", "attn err", table="attention"),
    Metric("attention_kl", table="attention"),
    Metric("score_error", table="attention"),
    _share("topk_overlap", table="attention"),
    # The next token.
    Metric("kl", "KL", "KL", unit="nats", table="tokens", interval=("kl_low", "kl_high")),
    Metric("bf16_kl", table="tokens", runners=("evaluate", "search")),
    Metric("ppl", heading="perplexity", range=(1, inf), format=".3f", table="tokens", runners=_TEXT, reference=True),
    Metric(
        "ppl_drift",
        heading="ppl drift",
        range=(-1, inf),
        format="change",
        table="tokens",
        runners=_TEXT,
        interval=("ppl_drift_low", "ppl_drift_high"),
    ),
    _share("top1_agreement", heading="top-1", table="tokens", interval=("top1_low", "top1_high")),
    _count("scored_tokens", table="tokens"),
    # Answers.
    _share(
        "task_score",
        "task score",
        "task",
        table="tasks",
        interval=("task_score_low", "task_score_high"),
        reference=True,
    ),
    _drop("task_drop", "task drop", "drop", table="tasks", interval=("task_drop_low", "task_drop_high")),
    _share("task_limit", better="lower", table="tasks"),
    _share("task_at_stake", table="tasks"),
    _share("task_chance", table="tasks"),
    *(_count(name, table="tasks") for name in ("task_answers", "task_contexts", "task_length", "task_largest")),
    _count("task_cut_off", better="lower", table="tasks"),
    *_ANSWER_FLAGS,
    *_SERVED,
    _share("exact_match", heading="found", format=".0%", runners=("retrieval",), reference=True),
    Metric(
        "answer_logprob",
        heading="log p",
        better="higher",
        range=(-inf, 0),
        format=".2f",
        runners=("retrieval",),
        reference=True,
    ),
    # Generated texts.
    Metric("first_difference", heading="same for", better="higher", format=".1f", runners=("generate",)),
    _share("agreement", heading="agree", format=".0%", runners=("generate",)),
    _share("repetition", heading="repeats", better="lower", format=".0%", runners=("generate",), reference=True),
    Metric("reply_tokens", heading="tokens", better="higher", format=".0f", runners=("generate",), reference=True),
    # Searches and prefix fits.
    _bits("predicted_bits", heading="predicted bits", format=".3f", runners=("search", "prefix")),
    _bits("budget_bits", heading="measured bits", format=".3f", runners=("search",)),
    _bits("task_bits", runners=("search", "prefix")),
    _flag("budget_met", heading="budget met", better="higher", runners=("search", "prefix")),
    Metric("predicted_kl", heading="estimated KL", runners=("search",)),
    Metric("held_out_kl", heading="held-out KL", runners=("search",)),
    _drop("held_out_drop", heading="held-out drop", runners=("search",)),
    *(Metric(f"{step}_seconds", runners=("prefix",)) for step in ("pack", "unpack", "prefill")),
    # The other runners.
    _bits("weight_bits", heading="bits per weight", runners=("weights",)),
    _bytes("weight_bytes", type="int64", runners=("weights",)),
    _bytes("sequence_bytes", runners=("explain",)),
    _count("sequences", runners=("plan",)),
    Metric("rank_correlation", better="higher", range=(-1, 1), format=".2f", runners=("sensitivity",)),
    _count("threads", better="lower", runners=("bench",)),
    Metric("seconds", kind="cost"),  # every runner gives it
)


def _discovered() -> Iterator[Metric]:
    for module in pkgutil.iter_modules(computed.__path__, f"{computed.__name__}."):
        yield from (value for value in vars(importlib.import_module(module.name)).values() if isinstance(value, Metric))


def _columns(*metrics: Metric) -> dict[str, Metric]:
    """The metrics by name, each followed by the ends of its interval and the unquantized model's figure."""
    columns: dict[str, Metric] = {}
    for metric in metrics:
        assert metric.name not in columns, f"Two metrics are called '{metric.name}'."
        columns[metric.name] = metric
        for name in (*metric.interval, *[f"{metric.name}_ref"] * metric.reference):
            columns[name] = replace(metric, name=name, title="", heading="", interval=(), reference=False)
    return columns


COMPUTED = tuple(_discovered())
METRICS = _columns(*_DECLARED, *COMPUTED)
ANSWER_FLAGS = tuple(_columns(*_ANSWER_FLAGS))
SERVED = tuple(_columns(*_SERVED))
