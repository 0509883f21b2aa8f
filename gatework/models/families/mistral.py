"""Mistral: Llama's layers, optionally with a sliding window in all or some of them."""

import functools

from gatework.layers import Attention, Block, Decoder, FeedForward, RMSNorm
from gatework.models.config import FULL, Config
from gatework.models.family import COMMON_TENSORS, TINY, Family
from gatework.models.gguf import Entries, Gguf
from gatework.models.mlx import Mlx
from gatework.models.rope import rotary
from gatework.models.stating import layer_types

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_act": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "sliding_window": 4096,
}


def build(config: Config) -> Decoder:
    hidden, heads = config.size("hidden_size"), config.heads()
    norm = functools.partial(RMSNorm, hidden, config.number("rms_norm_eps"))
    rope, slides = rotary(config, heads[2]), config["sliding_window"] is not None

    def layer(window: int | None) -> Block:
        ffn = FeedForward(hidden, config.size("intermediate_size"), config.gating())
        return Block(Attention(hidden, heads, rope, window=window), ffn, norm)

    return Decoder(config, map(layer, config.windows(lambda _: slides)), norm())


def _to_mlx(model: Decoder) -> Entries:
    """mlx-lm has windows only beside a layer that has none."""
    kinds = layer_types(model)
    return {"layer_types": kinds if FULL in kinds else [FULL] * len(kinds)}


FAMILY = Family(
    {"mistral": DEFAULTS},
    build,
    COMMON_TENSORS,
    presets={"tiny-mistral": {"model_type": "mistral", **TINY, "sliding_window": None}},
    gguf=Gguf({}, written_as="llama"),
    mlx=Mlx(_to_mlx),
)
