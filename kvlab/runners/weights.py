"""runner=weights: what a checkpoint's quantized weights cost against a reference, with the cache left exact."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch

from kvlab.attention.readers import read_exact
from kvlab.data.windows import Corpus
from kvlab.errors import InputError, require
from kvlab.files.disk import hash_json
from kvlab.files.progress import progress
from kvlab.jobs.context import Context
from kvlab.jobs.job import Runner
from kvlab.jobs.outcome import Outcome, protocol_columns
from kvlab.metrics.drift import drift_tables, token_table
from kvlab.metrics.intervals import interval_remarks
from kvlab.metrics.logits import summarize_tokens
from kvlab.metrics.table import METRICS
from kvlab.models.loading.dequantized import Weight, stored_weights
from kvlab.models.loading.source import ModelSource
from kvlab.reference.hashes import corpus_hash
from kvlab.reference.kept import Kept, SpillFile
from kvlab.reference.reference import Reference
from kvlab.results.report import cells

_SAME_MODEL = "Give weights.reference the model that this checkpoint was made from."
_CHUNK = 1 << 22  # values that are widened to float64 at once
_SHOWN = ("weight_bits", "kl", "ppl", "ppl_drift", "top1_agreement")


@dataclass(frozen=True)
class Weights(Runner):
    name = "weights"
    uses = ("model", "data", "cache")
    writes = ("weights.parquet",)
    tabulated = False  # the usual table and plots are about the cache's bits

    reference: str | None = None

    def idle_keys(self, context: Context) -> dict[str, str]:
        return super().idle_keys(context) | {"backend.batch_size": "with runner=weights"}

    def prepare(self, context: Context) -> Mapping[str, Any]:
        require(self.reference, "runner=weights needs the original model. Add weights.reference=ID_OR_FOLDER.")
        require(
            context.settings.model.name,
            "A tiny model has no checkpoint, nor has a random one. Use model=hf model.name=FOLDER_OR_GGUF.",
        )
        hashes, original = context.input_hashes(), self._original(context)
        _pairs(context, original)
        require(
            corpus_hash(original.corpus) == hashes["tokens"],
            f"{context.settings.model.label} and {self.reference} tokenize the text differently. {_SAME_MODEL}",
        )
        return hashes | {"reference": original.model_hash, "reference_files": original.settings.model.settings_hash()}

    def run(self, context: Context) -> Sequence[Outcome]:
        original = self._original(context)
        tensors = pd.DataFrame([_measure(*pair) for pair in progress(_pairs(context, original), "weights", "tensor")])
        protocol = protocol_columns(original)
        tokens = token_table(_drift(context, original), context.tokenizer)
        summary = {
            **summarize_tokens(tokens, context.corpus.independent),
            "dtype": protocol["dtype"],
            "data": protocol["data"],
            "weight_bits": _bits(tensors),
            "weight_bytes": int(tensors["bytes"].sum()),
            # The protocol differs from evaluate's, so that weights are never ranked among cache policies.
            "protocol": hash_json([self.name, protocol["protocol"]])[:12],
            "protocol_text": f"weights against {protocol['protocol_text']}",
            "remarks": context.corpus.remarks,
        }
        text = _describe(context, tensors, summary)
        return [Outcome(summary, {"weights": tensors, "tokens": tokens}, text=text)]

    def _original(self, context: Context) -> Context:
        """The same job on the model that the checkpoint was made from."""
        source = ModelSource(self.reference, trust_remote_code=context.settings.model.trust_remote_code)
        return context.changed(model=source)


def _drift(context: Context, original: Context) -> pd.DataFrame:
    windows = context.corpus.windows
    head, states = _head_and_states(original.reference, context.corpus)
    del original.reference  # so that the original is freed before the next model is loaded
    model = context.reference.model
    model.check_head()
    passes = (model.hidden(window.ids[None], read_exact)[0] for window in windows)
    original_logits = partial(model.logits, head=head)
    return drift_tables(windows, [passes], lambda number: states[number].load(), model.logits, original_logits)[0]


def _head_and_states(reference: Reference, corpus: Corpus) -> tuple[Any, list[Kept]]:
    """The model's output layer and each window's hidden states, neither of which keeps the rest of the model alive."""
    file = SpillFile()
    with reference.hidden(corpus) as hidden:
        states = [file.put(hidden(number)) for number in range(len(corpus.windows))]
    return reference.model.hf.get_output_embeddings(), states


def _pairs(context: Context, original: Context) -> list[tuple[Weight, Weight]]:
    """Each weight of the job's model with the original's, from the headers alone."""
    checkpoint, originals = (
        stored_weights(source.files(), source.trust_remote_code)
        for source in (context.settings.model, original.settings.model)
    )
    originals = {_bare(name): weight for name, weight in originals.items()}
    # A converter may write out a tied output layer, to quantize it apart from the embeddings.
    configs = original.config, original.config.get_text_config(decoder=True)
    if "embed_tokens.weight" in originals and any(getattr(config, "tie_word_embeddings", False) for config in configs):
        originals.setdefault("lm_head.weight", originals["embed_tokens.weight"])
    pairs = []
    for name, weight in sorted(checkpoint.items()):
        if weight.is_integer or name.endswith(".masked_bias"):
            continue
        match = originals.get(_bare(name))
        if match is None or match.shape != weight.shape:
            raise InputError(
                f"{original.settings.model.label} has no {name} of shape {list(weight.shape)}. {_SAME_MODEL}"
            )
        pairs.append((weight, match))
    return pairs


def _bare(name: str) -> str:
    """`name` without the prefixes that versions of transformers order differently in a composite model."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def _measure(weight: Weight, original: Weight) -> dict[str, Any]:
    """One row of the table. The errors are those of a page, taken over the whole tensor."""
    x, y = (tensor.read(torch.float32).flatten() for tensor in (original, weight))
    energy = squared = absolute = largest = 0.0
    for x_part, y_part in zip(x.split(_CHUNK), y.split(_CHUNK), strict=True):
        wide = x_part.double()
        error = (wide - y_part).abs_()
        energy, squared = energy + float(wide @ wide), squared + float(error @ error)
        absolute, largest = absolute + float(error.sum()), max(largest, float(error.max()))
    return {
        "name": weight.name,
        "shape": "x".join(map(str, weight.shape)),
        "scheme": weight.stored.scheme,
        "values": len(x),
        "bytes": weight.stored.nbytes,
        "bits": weight.stored.bits,
        "reference_bits": original.stored.bits,
        "quant_error": absolute / len(x) / max(math.sqrt(energy / len(x)), 1e-6),
        "nmse": squared / energy if energy else math.inf if squared else 0.0,
        "max_error": largest,
    }


def _describe(context: Context, tensors: pd.DataFrame, summary: Mapping[str, Any]) -> str:
    schemes = []
    for scheme, rows in tensors.groupby("scheme"):
        worst, values = rows.sort_values("nmse").iloc[-1], rows["values"].sum()
        sizes = {"scheme": scheme, "tensors": len(rows), "values": values, "weight_bits": _bits(rows)}
        errors = {"median_nmse": rows["nmse"].median(), "worst_nmse": worst["nmse"]}
        schemes.append(sizes | errors | {"worst_tensor": worst["name"] if worst["nmse"] else ""})
    figures = [{"figure": METRICS[name].heading, "value": cells.with_interval(summary, name)} for name in _SHOWN]
    figures[_SHOWN.index("ppl")]["value"] += f" against {METRICS['ppl'].show(summary['ppl_ref'])}"
    lines = [
        f"{context.settings.model.label}: {summary['protocol_text']}",
        cells.table(schemes, list(schemes[0])),
        cells.table(figures, ["figure", "value"]),
        *map(str, interval_remarks(summary)),
        f"Every tensor: {context.settings.out / 'weights.parquet'}",
    ]
    return "\n".join(lines)


def _bits(tensors: pd.DataFrame) -> float:
    return float(8 * tensors["bytes"].sum() / tensors["values"].sum())
