"""LFM2 and LFM2-MoE: short gated convolutions, and a sigmoid router with a selection bias."""

import functools
import math

from gatework.layers import Decoder
from gatework.layers.attention import Attention
from gatework.layers.block import Block
from gatework.layers.convolution import GatedConvolution
from gatework.layers.experts import Experts, Mixture
from gatework.layers.feed_forward import FeedForward
from gatework.layers.norm import RMSNorm
from gatework.models.config import Config
from gatework.models.family import COMMON_TENSORS, TINY, TINY_EXPERTS, Family, stacked
from gatework.models.gguf import EXPERT_KEYS, GGUF_TENSORS, Entries, Gguf, Header, lacks_biases
from gatework.models.mlx import Mlx
from gatework.models.rope import rotary
from gatework.models.stating import layer_types

_SHARED_DEFAULTS = {
    "vocab_size": 65536,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "conv_L_cache": 3,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
DENSE_DEFAULTS = _SHARED_DEFAULTS | {
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
MOE_DEFAULTS = _SHARED_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_dense_layers": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "use_expert_bias": True,
    "norm_topk_prob": True,
}

_EXPERTS, _EXPERT = "feed_forward.experts", "feed_forward.experts.{e}"
_MLX = stacked("feed_forward.switch_mlp")
TENSORS = COMMON_TENSORS | {
    "norm": "embedding_norm",
    "mixer_norm": "operator_norm",
    "mixer.q_norm": "self_attn.q_layernorm",
    "mixer.k_norm": "self_attn.k_layernorm",
    "mixer.in_proj": "conv.in_proj",
    "mixer.conv": "conv.conv",
    "mixer.out": "[GatedConvolution] conv.out_proj | self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn.gate_up": (
        "feed_forward.w1 + feed_forward.w3"
        " | [mlx lfm2_moe] feed_forward.gate_proj + feed_forward.up_proj"
    ),
    "ffn.down": "feed_forward.w2 | [mlx lfm2_moe] feed_forward.down_proj",
    "ffn.router": "feed_forward.gate",
    "ffn.selection_bias": "feed_forward.expert_bias",
    "ffn.experts.gate_up": (
        f"{_EXPERT}.w1.weight + {_EXPERT}.w3.weight | {_EXPERTS}.gate_up_proj | {_MLX[0]}"
    ),
    "ffn.experts.down": f"{_EXPERT}.w2.weight | {_EXPERTS}.down_proj | {_MLX[1]}",
}
_GGUF_TENSORS = GGUF_TENSORS | {
    "norm": "token_embd_norm | output_norm",
    "mixer.in_proj": "shortconv.in_proj",
    "mixer.conv": "shortconv.conv",
    "mixer.out": "attn_output | [GatedConvolution] shortconv.out_proj",
    "ffn.selection_bias": "exp_probs_b.bias",
}

_TINY = TINY | {"layer_types": ["conv", "full_attention"]}
PRESETS: dict[str, Entries] = {
    "lfm2-8b-a1b": {
        "model_type": "lfm2_moe",
        "num_hidden_layers": 24,
        "full_attn_idxs": [2, 6, 10, 14, 18, 21],
    },
    "tiny-lfm2": {"model_type": "lfm2", **_TINY, "block_auto_adjust_ff_dim": False},
    "tiny-lfm2-moe": {"model_type": "lfm2_moe", **_TINY, **TINY_EXPERTS, "num_dense_layers": 1},
}


def build(config: Config) -> Decoder:
    hidden, heads = config.size("hidden_size"), config.heads()
    norm = functools.partial(RMSNorm, eps=config.number("norm_eps"))
    rope, layers = rotary(config, heads[2]), range(config.size("num_hidden_layers"))
    config.choice("block_use_swiglu", (None, True))

    def layer(index: int, kind: str) -> Block:
        mixer: GatedConvolution | Attention
        if kind == "conv":
            mixer = GatedConvolution(hidden, config.size("conv_L_cache"), config.flag("conv_bias"))
        else:
            mixer = Attention(hidden, heads, rope, norm=norm)
        return Block(mixer, _feed_forward(config, index), lambda: norm(hidden))

    listed = config.get("full_attn_idxs") is not None
    attending = config.integers("full_attn_idxs") if listed else layers
    default = ["full_attention" if n in attending else "conv" for n in layers]
    kinds = config.layer_types(("conv", "full_attention"), default)
    return Decoder(config, map(layer, layers, kinds), norm(hidden))


def _feed_forward(config: Config, index: int) -> FeedForward | Mixture:
    hidden = config.size("hidden_size")
    if config["model_type"] == "lfm2":
        return FeedForward(hidden, _dense_width(config), "swiglu")
    if index < config.size("num_dense_layers", minimum=0):
        return FeedForward(hidden, config.size("intermediate_size"), "swiglu")
    count, chosen = config.experts("num_experts", "num_experts_per_tok")
    return Mixture(
        Experts(count, hidden, config.size("moe_intermediate_size"), "swiglu"),
        chosen,
        selection_bias=config.flag("use_expert_bias"),
        score="sigmoid",
        normalize=config.flag("norm_topk_prob"),
        eps=1e-6,
        scale=config.number("routed_scaling_factor", 1.0),
    )


def _dense_width(config: Config) -> int:
    width = config.size("block_ff_dim", config.size("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if config["block_ffn_dim_multiplier"] is None:
        return width
    multiple = config.size("block_multiple_of")
    return multiple * math.ceil(int(config.number("block_ffn_dim_multiplier") * width) / multiple)


def _from_gguf(header: Header, common: Entries) -> Entries:
    key_heads = header.for_layers("attention.head_count_kv", common["num_hidden_layers"])
    entries = {
        "layer_types": ["full_attention" if heads else "conv" for heads in key_heads],
        "conv_bias": header.has("shortconv.conv.bias"),
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }
    if common["model_type"] == "lfm2_moe":
        header.choice("expert_gating_func", (None, 2))  # the sigmoid
        entries |= {
            "num_dense_layers": header.size("leading_dense_block_count", 0, minimum=0),
            "use_expert_bias": header.has("exp_probs_b.bias"),
            "norm_topk_prob": header.get("expert_weights_norm", True),
            "routed_scaling_factor": header.get("expert_weights_scale") or 1.0,
        }
    return entries


def _to_gguf(model: Decoder) -> Entries:
    config, key_heads = model.config, model.config.heads()[1]
    counts = [0 if kind == "conv" else key_heads for kind in layer_types(model, "conv")]
    if config["model_type"] == "lfm2":
        keys = {"feed_forward_length": _dense_width(config)}
    else:
        keys = {"expert_gating_func": 2, "leading_dense_block_count": config["num_dense_layers"]}
    return {"attention.head_count_kv": counts, **keys}


def _to_mlx(model: Decoder) -> Entries:
    config = model.config
    entries = {
        "layer_types": layer_types(model, "conv"),
        "full_attn_idxs": None,
        "conv_bias": config.flag("conv_bias"),
    }
    if config["model_type"] == "lfm2":
        widths = dict.fromkeys(("intermediate_size", "block_ff_dim"), _dense_width(config))
        entries |= widths | {"block_dim": config["hidden_size"], "block_auto_adjust_ff_dim": False}
    return entries


_GGUF = Gguf(
    {"lfm2": "lfm2", "lfm2moe": "lfm2_moe"},
    _GGUF_TENSORS,
    keys=EXPERT_KEYS | {"conv_L_cache": "shortconv.l_cache"},
    entries=_from_gguf,
    stated=_to_gguf,
    lacks=lacks_biases,
)
FAMILY = Family(
    {"lfm2": DENSE_DEFAULTS, "lfm2_moe": MOE_DEFAULTS},
    build,
    TENSORS,
    presets=PRESETS,
    gguf=_GGUF,
    mlx=Mlx(_to_mlx, ignores=("head_dim", "tie_word_embeddings", "rope_type")),
    spellings={"tie_embedding": "tie_word_embeddings"},
)
