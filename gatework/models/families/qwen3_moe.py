"""Qwen3's mixtures: its attention, with experts in all or some of the layers."""

import functools

from gatework.layers import Attention, Block, Decoder, Experts, FeedForward, Mixture, RMSNorm
from gatework.models.config import Config
from gatework.models.family import COMMON_TENSORS, TINY, TINY_EXPERTS, Family, stacked
from gatework.models.gguf import EXPERT_KEYS, Entries, Gguf, Header, lacks_biases
from gatework.models.mlx import Mlx
from gatework.models.rope import rotary

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}

_EXPERT, _MLX = "mlp.experts.{e}", stacked("mlp.switch_mlp")
TENSORS = COMMON_TENSORS | {
    "ffn.router": "mlp.gate",
    "ffn.experts.gate_up": (
        f"{_EXPERT}.gate_proj.weight + {_EXPERT}.up_proj.weight | mlp.experts.gate_up_proj"
        f" | {_MLX[0]}"
    ),
    "ffn.experts.down": f"{_EXPERT}.down_proj.weight | mlp.experts.down_proj | {_MLX[1]}",
}


def build(config: Config) -> Decoder:
    hidden, heads = config.size("hidden_size"), config.heads()
    norm = functools.partial(RMSNorm, eps=config.number("rms_norm_eps"))
    rope, bias = rotary(config, heads[2]), config.flag("attention_bias")
    # Unlike the dense model's, its window is for every layer.
    slides = config.flag("use_sliding_window") and config["sliding_window"] is not None
    window = config.size("sliding_window") if slides else None

    def layer(index: int) -> Block:
        mixer = Attention(hidden, heads, rope, bias=bias, norm=norm, window=window)
        return Block(mixer, _feed_forward(config, index), lambda: norm(hidden))

    return Decoder(config, map(layer, range(config.size("num_hidden_layers"))), norm(hidden))


def _feed_forward(config: Config, index: int) -> FeedForward | Mixture:
    hidden, gating = config.size("hidden_size"), config.gating()
    skipped = (index + 1) % config.size("decoder_sparse_step") > 0
    if skipped or index in config.integers("mlp_only_layers"):
        return FeedForward(hidden, config.size("intermediate_size"), gating)
    count, chosen = config.experts("num_experts", "num_experts_per_tok")
    experts = Experts(count, hidden, config.size("moe_intermediate_size"), gating)
    return Mixture(experts, chosen, normalize=config.flag("norm_topk_prob"))


def _from_gguf(header: Header, common: Entries) -> Entries:
    return {"norm_topk_prob": True}  # as llama.cpp has it, whatever the model did


FAMILY = Family(
    {"qwen3_moe": DEFAULTS},
    build,
    TENSORS,
    presets={
        "tiny-qwen3-moe": {"model_type": "qwen3_moe", **TINY | TINY_EXPERTS, "norm_topk_prob": True}
    },
    gguf=Gguf({"qwen3moe": "qwen3_moe"}, keys=EXPERT_KEYS, entries=_from_gguf, lacks=lacks_biases),
    mlx=Mlx(ignores=("attention_bias", "use_sliding_window", "rope_type")),
    spellings={"num_local_experts": "num_experts"},
)
