"""Qwen3: normalised queries and keys, and optionally a sliding window in the later layers."""

import functools

from gatework.layers import Decoder
from gatework.layers.attention import Attention
from gatework.layers.block import Block
from gatework.layers.feed_forward import FeedForward
from gatework.layers.norm import RMSNorm
from gatework.models.config import Config
from gatework.models.family import COMMON_TENSORS, TINY, Family
from gatework.models.gguf import Gguf, lacks_biases
from gatework.models.mlx import Mlx
from gatework.models.rope import rotary

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def build(config: Config) -> Decoder:
    hidden, heads = config.size("hidden_size"), config.heads()
    norm = functools.partial(RMSNorm, eps=config.number("rms_norm_eps"))
    rope = rotary(config, heads[2])

    def layer(window: int | None) -> Block:
        bias = config.flag("attention_bias")
        mixer = Attention(hidden, heads, rope, bias=bias, norm=norm, window=window)
        ffn = FeedForward(hidden, config.size("intermediate_size"), config.gating())
        return Block(mixer, ffn, lambda: norm(hidden))

    return Decoder(config, map(layer, config.later_windows()), norm(hidden))


FAMILY = Family(
    {"qwen3": DEFAULTS},
    build,
    COMMON_TENSORS,
    presets={"tiny-qwen3": {"model_type": "qwen3", **TINY}},
    gguf=Gguf({"qwen3": "qwen3"}, lacks=lacks_biases),
    mlx=Mlx(ignores=("attention_bias", "use_sliding_window", "layer_types")),
)
