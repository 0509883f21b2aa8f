"""Configs with the dimensions of published models, and a tiny one for each family."""

from typing import Any

_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
}
_TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_TINY_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_TINY_CONV = {"layer_types": ["conv", "full_attention"]}
_QWEN3_5 = {"max_position_embeddings": 262144, "rope_theta": 1e7}

# Entries that are left out take the family's defaults.
PRESETS: dict[str, dict[str, Any]] = {
    "qwen3.5-9b": {"model_type": "qwen3_5", **_QWEN3_5},
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe", **_QWEN3_5},
    "gemma-4-26b-a4b": {
        "model_type": "gemma4",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
    },
    "lfm2-8b-a1b": {
        "model_type": "lfm2_moe",
        "num_hidden_layers": 24,
        "full_attn_idxs": [2, 6, 10, 14, 18, 21],
    },
    "tiny-llama": {"model_type": "llama", **_TINY},
    "tiny-qwen3": {"model_type": "qwen3", **_TINY},
    "tiny-granitemoe": {"model_type": "granitemoe", **_TINY, "attention_multiplier": 0.25},
    "tiny-qwen3.5": {"model_type": "qwen3_5", **_TINY, **_TINY_DELTA},
    "tiny-qwen3.5-moe": {
        "model_type": "qwen3_5_moe",
        **_TINY | _TINY_DELTA | _TINY_EXPERTS,
        "shared_expert_intermediate_size": 32,
    },
    "tiny-gemma4": {
        "model_type": "gemma4",
        **_TINY | _TINY_EXPERTS,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 8,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 32,
        "enable_moe_block": True,
        "top_k_experts": 2,
        "final_logit_softcapping": 30.0,
    },
    "tiny-lfm2": {"model_type": "lfm2", **_TINY, **_TINY_CONV, "block_auto_adjust_ff_dim": False},
    "tiny-lfm2-moe": {
        "model_type": "lfm2_moe",
        **_TINY | _TINY_CONV | _TINY_EXPERTS,
        "num_dense_layers": 1,
    },
}
