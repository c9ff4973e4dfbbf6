"""Tiny seeded models of each supported family, built offline, with a tokenizer over bytes."""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvlab.errors import require, suggest

_PAD, _EOS = 256, 257
_COMMON = {
    "vocab_size": 258,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32768,
    "pad_token_id": _PAD,
    "eos_token_id": _EOS,
    "bos_token_id": _EOS,
    "tie_word_embeddings": False,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 128}
_ALTERNATING = {**_GROUPED, "sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 48},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "phi3": {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 128},
    "gemma2": {**_ALTERNATING, "query_pre_attn_scalar": 32, "attn_logit_softcapping": 5.0},
    "gemma3": {**_ALTERNATING, "model_type": "gemma3_text", "query_pre_attn_scalar": 16},
    "gemma3n": {
        **_ALTERNATING,
        "model_type": "gemma3n_text",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 258,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 8,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gpt2": {"num_attention_heads": 2, "max_position_embeddings": 1024},
    "gpt_neox": {"num_attention_heads": 2, "intermediate_size": 128},
    "gpt_oss": {**_ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 1, "max_position_embeddings": 131072},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "intermediate_size": 128,
        "first_k_dense_replace": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    "lfm2": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "full_attention"],
    },
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tiny_config(family: str) -> Any:
    require(family in FAMILIES, f"There is no tiny model of the family '{family}'. {suggest(family, FAMILIES)}")
    return AutoConfig.for_model(**{"model_type": family, **_COMMON, **FAMILIES[family]})


def tiny_model(family: str = "llama", seed: int = 0, dtype: torch.dtype = torch.float32) -> Any:
    """Random weights, drawn wide enough that attention is sharp and a wrong mask or codec shows."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        # The grouped kernel for experts has no float64.
        model = AutoModelForCausalLM.from_config(tiny_config(family), dtype=dtype, experts_implementation="eager")
        torch.manual_seed(seed)  # again, as how many numbers that drew depends on the dtype
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if weight.ndim > 1:
                    weight.copy_(torch.randn(weight.shape) * 1.5 / max(weight.shape[-1], 64) ** 0.5)
                elif name.endswith(("sinks", "proj.bias")):
                    weight.copy_(torch.randn(weight.shape))
    model.tiny_origin = family, seed
    return model.eval()


def tiny_tokenizer() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<eos>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", chat_template=_CHAT_TEMPLATE
    )
