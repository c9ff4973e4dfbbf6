"""Made-up jobs of the suite, shaped as `runner=suite` writes them."""

import zlib

from kvlab.metrics.answers import summarize_answers
from kvlab.metrics.intervals import mean_interval
from kvlab.remarks import Remark
from kvlab.results.store import write_job
from tests.results.synthetic import answers_table, tokens_table


def _identity(label, model, size):
    job = f"{zlib.crc32(f'{label} {model} {size}'.encode()):012x}"
    overrides = f"policy={zlib.crc32(label.encode())} +experiment={size} model={model}"
    return job, {"label": label, "runner": "suite", "model": model, "overrides": overrides, "settings": job}


def add_line(out, label, bits, kl, lost=(0, 0), model="toy", contexts=(100, 6), long=2048, more="", **changes):
    """Land a policy that loses the first `lost` of every four lookups, at the short and at the long length."""
    job, common = _identity(label, model, f"size{long} {more}")
    tokens = tokens_table(kl, int(job, 16) % 1000)
    low, high = mean_interval(tokens["kl"], tokens["window"])
    text = {"kl": kl, "kl_low": low, "kl_high": high, "ppl_ref": 20.0, "scored_tokens": 256, "resample": "block"}
    reply = {"kl": 2 * kl, "scored_tokens": 64, "same_text": 0.0, "first_difference": 7.0}
    parts = {"prose": (text, {"tokens": tokens}), "code": (text, {"tokens": tokens})}
    for part, length, count, wrong in zip(("short", "long"), (512, long), contexts, lost, strict=True):
        rows = [row for row in range(4 * count) if row % 4 < wrong]
        answers = answers_table(rows, count, task="key_value", length=length)
        parts[part] = summarize_answers(answers) | {"kl": kl, "task_limit": 0.05, "task_cut_off": 0}, {"tasks": answers}
    parts["generation"] = (
        reply | {"repetition": 0.4, "repetition_ref": 0.1, "reply_tokens": 9, "reply_tokens_ref": 64},
        {},
    )
    for number, (part, (figures, tables)) in enumerate(parts.items()):
        suffix = f"-{number}" * bool(number)
        summary = common | {
            "status": "ok",
            "part": part,
            "settings": job + suffix,
            "protocol": f"{model} {part} {long if part == 'long' else ''}",
            "protocol_text": f"{model} on {part}",
            "dtype": "bfloat16",
            "data": "builtin",
            "bits_per_value": bits + (part == "short"),
        }
        write_job(out, job + suffix, summary | figures | changes, tables, {})
    return job


def add_absent(out, label, cause, failed=False, model="toy", long=2048, more=""):
    job, common = _identity(label, model, f"size{long} {more}")
    unfit = {"status": "ok", "remarks": [Remark("unfit_policy", cause)]}
    write_job(out, job, common | ({"status": "failed", "error": cause} if failed else unfit), {}, {})
