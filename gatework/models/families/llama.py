"""Llama, and the many models that share its layout (SmolLM2)."""

import functools

from gatework.layers import Decoder
from gatework.layers.attention import Attention
from gatework.layers.block import Block
from gatework.layers.feed_forward import FeedForward
from gatework.layers.norm import RMSNorm
from gatework.models.config import Config
from gatework.models.family import COMMON_TENSORS, TINY, Family
from gatework.models.gguf import Entries, Gguf, Header, unpair_rope
from gatework.models.mlx import Mlx
from gatework.models.rope import rotary

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}


def build(config: Config) -> Decoder:
    hidden, inner, heads = (
        config.size("hidden_size"),
        config.size("intermediate_size"),
        config.heads(),
    )
    norm = functools.partial(RMSNorm, hidden, config.number("rms_norm_eps"))
    rope = rotary(config, heads[2])

    def layer() -> Block:
        mixer = Attention(hidden, heads, rope, bias=config.flag("attention_bias"))
        return Block(
            mixer, FeedForward(hidden, inner, config.gating(), config.flag("mlp_bias")), norm
        )

    return Decoder(config, [layer() for _ in range(config.size("num_hidden_layers"))], norm())


def _from_gguf(header: Header, common: Entries) -> Entries:
    return {"mlp_bias": header.has("ffn_down.bias")}


_GGUF = Gguf({"llama": "llama"}, entries=_from_gguf, restore=unpair_rope, rope_divisors="optional")
FAMILY = Family(
    {"llama": DEFAULTS},
    build,
    COMMON_TENSORS,
    presets={"tiny-llama": {"model_type": "llama", **TINY}},
    gguf=_GGUF,
    mlx=Mlx(),
)
