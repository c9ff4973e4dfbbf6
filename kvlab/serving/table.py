"""The servers that can start on a deployment, and a row for each."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from kvlab.errors import require, suggest
from kvlab.models.loading.sizes import ModelSizes
from kvlab.policies.engines.support import Option, engine_options
from kvlab.results.report.cells import size
from kvlab.serving.choice import Candidate, rule_text
from kvlab.serving.libraries import ExLlama, Mlx, Transformers
from kvlab.serving.llamacpp import LlamaCpp
from kvlab.serving.server import Deployment, Server
from kvlab.serving.sglang import Sglang
from kvlab.serving.vllm import Vllm

EngineName = Literal["vllm", "sglang", "llamacpp", "exllamav3", "mlx", "transformers"]
# In the order of preference: those that batch requests in shared pages come first.
SERVERS: dict[EngineName, type[Server]] = {
    "vllm": Vllm,
    "sglang": Sglang,
    "llamacpp": LlamaCpp,
    "exllamav3": ExLlama,
    "mlx": Mlx,
    "transformers": Transformers,
}


def servers(
    deployment: Deployment, engines: Sequence[EngineName] | None, names: Sequence[str] | None, gguf: Path | None
) -> list[Server]:
    """Of these `engines`, the unquantized option and those with these `names`. Some may have a `refusal`."""
    found, model = [], deployment.model
    for engine in engines or SERVERS:
        kind = SERVERS[engine]
        own = replace(deployment, model=model.as_gguf(gguf)) if gguf and kind is LlamaCpp else deployment
        found += [kind(own, option) for option in engine_options(engine, model.layout, own.card, _features(own.model))]
    # An engine's usual name for its unquantized cache stays valid where a checkpoint gives that cache another.
    known = {name for server in found for name in (*_names(server.option), server.support.baseline.name)}
    for name in names or ():
        require(name.lower() in known, f"plan.options: these engines have no option '{name}'. {suggest(name, known)}")
    wanted = set(map(str.lower, names or known))
    shown = (server for server in found if server.option.baseline or _names(server.option) & wanted)
    return [replace(server, named=bool(names)) for server in shown]


def plan_row(candidate: Candidate, recommended: bool) -> dict[str, Any]:
    server, launched = candidate.server, candidate.launched
    deployment, option = server.deployment, server.option
    return {
        "engine": option.engine,
        "option": option.name,
        "sequences": server.sequences,
        "bits_per_value": server.bits_per_value,
        **candidate.evidence.columns() | {"loss": candidate.loss},
        "recommended": recommended,
        "command": server.command(launched) if launched else "",
        "gpu": deployment.card.name,
        "gpus": deployment.gpus,
        "context": deployment.context,
        "memory_bytes": deployment.memory,
        "weight_bytes": round(server.weight_bytes),
        "reserve_bytes": round(deployment.memory - server.weight_bytes - server.room(max(server.sequences, 1))),
        "sequence_bytes": round(server.sequence_bytes),
        "cache_bytes": round(launched * server.sequence_bytes),
        "slow": option.slow,
        "version": option.version,
        "overrides": option.overrides,
        "remarks": "\n".join(_remarks(server)),
        "assumptions": "\n".join([rule_text(candidate.evidence.limits), *_assumptions(server)]),
    }


def not_offered(every: Sequence[Server]) -> list[dict[str, str]]:
    """A row for each option without a count. An engine that has no backend for the platform is not worth one."""
    return [
        # The support table's reasons begin with the engine's and the option's names.
        {"engine": server.engine, "option": server.option.name, "reason": server.refusal.split(" here: ")[-1]}
        for server in every
        if server.refusal and server.deployment.card.platform in server.support.platforms
    ]


def _features(model: ModelSizes) -> list[str]:
    """What the facts of support.yaml may ask of a checkpoint."""
    has = {"declares_cache": model.scheme and model.scheme.declares_cache, "image_prefix": model.image_prefix}
    return [f"checkpoint={model.quantization}", *(name for name, held in has.items() if held)]


def _names(option: Option) -> set[str]:
    """`q8_0` also names `q8_0/q8_0`, and `hqq` each of its widths."""
    name = option.name.lower()
    halves = set(name.split("/"))
    return {name, name.split()[0], *(halves if len(halves) == 1 else ())}


def _remarks(server: Server) -> list[str]:
    # The option has not read the checkpoint, and a quantized one may hold scales for its cache.
    said = [line for line in server.option.remarks if not (server.model.scheme and "k_scale" in line)]
    if 1 < server.most_sequences == server.sequences:
        said.append(f"The count stops at {server.most_sequences} sequences, although more may fit in the memory.")
    return [*said, *filter(None, [server.instructions])]


def _assumptions(server: Server) -> list[str]:
    model = server.model
    return [
        "Every sequence is text at its full length, and none shares a prefix. Speed is not modelled.",
        f"The weights take {size(model.weight_bytes)}, from {model.weights_from}.",
        f"{server.engine} {server.option.version} may take {server.utilization:.0%} of the memory. Its count has "
        f"{server.assumes}",
    ]
