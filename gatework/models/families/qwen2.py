"""Qwen2 and Qwen2.5: a bias on the queries, keys and values, and none on attention's output."""

import functools

from gatework.layers import Attention, Block, Decoder, FeedForward, RMSNorm
from gatework.models.config import Config
from gatework.models.family import COMMON_TENSORS, TINY, Family
from gatework.models.gguf import Gguf
from gatework.models.mlx import Mlx
from gatework.models.rope import rotary

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def build(config: Config) -> Decoder:
    hidden, heads = config.size("hidden_size"), config.heads()
    norm = functools.partial(RMSNorm, hidden, config.number("rms_norm_eps"))
    rope = rotary(config, heads[2])

    def layer(window: int | None) -> Block:
        mixer = Attention(hidden, heads, rope, bias=True, out_bias=False, window=window)
        ffn = FeedForward(hidden, config.size("intermediate_size"), config.gating())
        return Block(mixer, ffn, norm)

    return Decoder(config, map(layer, config.later_windows()), norm())


FAMILY = Family(
    {"qwen2": DEFAULTS},
    build,
    COMMON_TENSORS,
    presets={"tiny-qwen2": {"model_type": "qwen2", **TINY}},
    gguf=Gguf({"qwen2": "qwen2"}),
    mlx=Mlx(ignores=("head_dim", "use_sliding_window", "layer_types")),
)
