"""Writes a Llama or a dense Granite with a byte-level BPE tokenizer as an f32 GGUF file.

    python -m kvlab.write_gguf smollm2.gguf
    python -m kvlab.write_gguf granite.gguf --model ibm-granite/granite-4.0-350m --pre-tokenizer dbrx

For any other model, use llama.cpp's convert_hf_to_gguf.py with `--outtype f32`.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from kvlab.errors import InputError, JobError, require
from kvlab.files.disk import atomic
from kvlab.formats.checkpoints import open_checkpoint
from kvlab.models.loading.source import ModelSource

_OTHERS = "Convert the model with llama.cpp's convert_hf_to_gguf.py instead, and use that file."
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def write_gguf(folder: Path, path: Path, pre_tokenizer: str | None = None) -> None:
    """`pre_tokenizer` is llama.cpp's name for how the tokenizer splits words. Only SmolLM's is recognized."""
    config, tokenizer = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer"))
    rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    architecture = "granite" if _is_dense_granite(config) else "llama"
    known = architecture == "granite" or config["model_type"] == "llama"
    unscaled = rope.get("rope_type", rope.get("type", "default")) == "default"
    require(known and unscaled, f"{folder} is not a Llama or a dense Granite with unscaled RoPE. {_OTHERS}")
    byte_level = tokenizer["model"]["type"] == "BPE" and not tokenizer["model"].get("byte_fallback")
    require(byte_level, f"{folder} has no byte-level BPE tokenizer. {_OTHERS}")
    require(
        pre_tokenizer or _splits_as_smollm(tokenizer),
        f"{folder} does not split words as SmolLM does. Give llama.cpp's name for its way as --pre-tokenizer, such as "
        "dbrx for Granite 4. With a wrong one, llama.cpp reads other tokens than the model was trained on.",
    )
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    with atomic(path) as draft:
        writer = gguf.GGUFWriter(draft, architecture)
        sizes = {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config.get("shared_intermediate_size", config["intermediate_size"]),
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config.get("num_key_value_heads", config["num_attention_heads"]),
            **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), head_dim),
        }
        for key, size in sizes.items():
            writer.add_uint32(f"{architecture}.{key}", size)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(rope.get("rope_theta", 10000.0))
        if architecture == "granite":
            for key, name in _GRANITE_SCALES.items():
                writer.add_float32(f"granite.{key}", config[name])
        if template := _chat_template(folder):
            writer.add_chat_template(template)
        _add_tokenizer(writer, tokenizer, config, pre_tokenizer or "smollm")
        _add_weights(writer, folder, config["num_hidden_layers"], head_dim)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _is_dense_granite(config: dict[str, Any]) -> bool:
    """Granite 4's dense models have the type of its hybrids, with neither recurrent layers nor experts."""
    if config["model_type"] != "granitemoehybrid":
        return bool(config["model_type"] == "granite")
    attends = set(config["layer_types"]) <= {"attention", "full_attention"}
    return attends and not config["num_local_experts"] and config["position_embedding_type"] == "rope"


def _splits_as_smollm(tokenizer: dict[str, Any]) -> bool:
    """Each digit stands alone, and GPT-2's pattern splits the rest."""
    steps = (tokenizer["pre_tokenizer"] or {}).get("pretokenizers", ())
    found = [(step["type"], step.get("individual_digits", step.get("use_regex"))) for step in steps]
    return found == [("Digits", True), ("ByteLevel", True)]


def _chat_template(folder: Path) -> Any:
    template, config = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    if template.exists():
        return template.read_text(encoding="utf-8")
    return json.loads(config.read_bytes()).get("chat_template") if config.exists() else None


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], config: dict[str, Any], pre: str) -> None:
    known = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:  # a reply's text leaves out control tokens, which <tool_call> must not be
        known[token["id"]] = (
            token["content"],
            gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED,
        )
    rows = [known.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(config["vocab_size"])]
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_token_merges([" ".join(pair) for pair in merges] if isinstance(merges[0], list) else merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(int(np.ravel(config["eos_token_id"])[0]))
    writer.add_add_bos_token('"SpecialToken"' in json.dumps(tokenizer["post_processor"]))


def _add_weights(writer: gguf.GGUFWriter, folder: Path, depth: int, head_dim: int) -> None:
    checkpoint, names = open_checkpoint(folder), gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, depth)
    for name in checkpoint.names:
        stem, _, suffix = name.rpartition(".")
        values = checkpoint.read(name).numpy()
        if stem.endswith("shared_mlp.input_linear"):  # Granite 4 stacks the gate on the up projection
            for part, half in zip(("gate", "up"), np.split(values, 2), strict=True):
                writer.add_tensor(f"blk.{stem.split('.')[2]}.ffn_{part}.{suffix}", half)
            continue
        renamed = names.get_name(stem.replace("shared_mlp.output_linear", "mlp.down_proj"))
        require(renamed, f"llama.cpp has no place for '{name}'. {_OTHERS}")
        if stem.endswith(("q_proj", "k_proj")):
            # In each head, row i of the GGUF file is row 0, d/2, 1, d/2 + 1, ... of the checkpoint.
            head, row = np.divmod(np.arange(len(values)), head_dim)
            values = values[head * head_dim + row // 2 + row % 2 * (head_dim // 2)]
        writer.add_tensor(f"{renamed}.{suffix}", values)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m kvlab.write_gguf", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", type=Path, help="the file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub id or a folder")
    parser.add_argument("--pre-tokenizer", help="the file's tokenizer.ggml.pre; SmolLM's is recognized")
    args = parser.parse_args(arguments)
    try:
        require(not args.path.exists(), f"{args.path} exists. Delete it, or choose another path.")
        write_gguf(ModelSource(args.model).files(), args.path, args.pre_tokenizer)
    except (InputError, JobError, OSError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
