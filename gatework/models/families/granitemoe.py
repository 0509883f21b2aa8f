"""Granite MoE: a softmax router, and four multipliers."""

import functools

from gatework.layers import Decoder
from gatework.layers.attention import Attention
from gatework.layers.block import Block
from gatework.layers.experts import Experts, Mixture
from gatework.layers.norm import RMSNorm
from gatework.models.config import Config
from gatework.models.family import COMMON_TENSORS, TINY, Family, stacked
from gatework.models.gguf import Entries, Gguf, Header, unpair_rope
from gatework.models.mlx import Mlx
from gatework.models.rope import rotary

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}

_MOE = "block_sparse_moe"
_MLX = stacked(f"{_MOE}.switch_mlp")
TENSORS = COMMON_TENSORS | {
    "ffn.router": f"{_MOE}.router.layer | [peft] {_MOE}.router",
    "ffn.experts.gate_up": f"{_MOE}.input_linear.weight | {_MOE}.experts.gate_up_proj | {_MLX[0]}",
    "ffn.experts.down": f"{_MOE}.output_linear.weight | {_MOE}.experts.down_proj | {_MLX[1]}",
}


def build(config: Config) -> Decoder:
    hidden, heads = config.size("hidden_size"), config.heads()
    count, chosen = config.experts("num_local_experts", "num_experts_per_tok")
    norm = functools.partial(RMSNorm, hidden, config.number("rms_norm_eps"))
    rope, scale = rotary(config, heads[2]), config.number("attention_multiplier")

    def layer() -> Block:
        mixer = Attention(hidden, heads, rope, scale=scale, bias=config.flag("attention_bias"))
        experts = Experts(count, hidden, config.size("intermediate_size"), config.gating())
        return Block(mixer, Mixture(experts, chosen), norm, config.number("residual_multiplier"))

    return Decoder(
        config,
        [layer() for _ in range(config.size("num_hidden_layers"))],
        norm(),
        embed_scale=config.number("embedding_multiplier"),
        logit_scale=1 / config.number("logits_scaling"),
    )


def _from_gguf(header: Header, common: Entries) -> Entries:
    return {"attention_multiplier": common["attention_multiplier"] or common["head_dim"] ** -0.5}


_GGUF = Gguf(
    {"granitemoe": "granitemoe"},
    keys={
        "num_local_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "attention_multiplier": ("attention.scale", 0),
        "embedding_multiplier": ("embedding_scale", 1.0),
        "residual_multiplier": ("residual_scale", 1.0),
        "logits_scaling": ("logit_scale", 1.0),
    },
    entries=_from_gguf,
    restore=unpair_rope,
    rope_divisors="optional",
)
FAMILY = Family(
    {"granitemoe": DEFAULTS},
    build,
    TENSORS,
    presets={"tiny-granitemoe": {"model_type": "granitemoe", **TINY, "attention_multiplier": 0.25}},
    gguf=_GGUF,
    mlx=Mlx(ignores=("head_dim",)),
)
