"""Qwen3.5, dense and MoE: gated delta layers between layers of gated attention."""

import functools

import numpy as np
from flax import nnx

from gatework.layers import Decoder
from gatework.layers.attention import Attention
from gatework.layers.block import Block
from gatework.layers.delta import GatedDelta
from gatework.layers.experts import Experts, Mixture
from gatework.layers.feed_forward import FeedForward
from gatework.layers.norm import RMSNorm
from gatework.models.config import FULL, Config
from gatework.models.family import COMMON_TENSORS, TINY, TINY_EXPERTS, Family, stacked
from gatework.models.gguf import (
    EXPERT_KEYS,
    GGUF_TENSORS,
    Edits,
    Entries,
    Gguf,
    Header,
    Recoding,
    Shapes,
    lacks_biases,
)
from gatework.models.mlx import Mlx
from gatework.models.rope import rotary
from gatework.models.stating import layer_types, period_of

DENSE_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
}
MOE_DEFAULTS = DENSE_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

_EXPERT, _MLX = "mlp.experts.{e}", stacked("mlp.switch_mlp")
TENSORS = COMMON_TENSORS | {
    "mixer.in_proj": " + ".join(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")),
    "mixer.conv": "linear_attn.conv1d",
    "mixer.a_log": "linear_attn.A_log",
    "mixer.dt_bias": "linear_attn.dt_bias",
    "mixer.norm": "linear_attn.norm",
    "mixer.out": "[GatedDelta] linear_attn.out_proj | self_attn.o_proj",
    "ffn.router": "mlp.gate",
    "ffn.experts.gate_up": (
        f"mlp.experts.gate_up_proj | {_EXPERT}.gate_proj.weight + {_EXPERT}.up_proj.weight"
        f" | {_MLX[0]}"
    ),
    "ffn.experts.down": f"mlp.experts.down_proj | {_EXPERT}.down_proj.weight | {_MLX[1]}",
    "ffn.shared.gate_up": "mlp.shared_expert.gate_proj + mlp.shared_expert.up_proj",
    "ffn.shared.down": "mlp.shared_expert.down_proj",
    "ffn.shared_gate": "mlp.shared_expert_gate",
}
_GGUF_TENSORS = GGUF_TENSORS | {
    "mixer.in_proj": "attn_qkv + attn_gate + ssm_beta + ssm_alpha",
    "mixer.conv": "ssm_conv1d",
    "mixer.a_log": "ssm_a",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.norm": "ssm_norm",
    "mixer.out": "attn_output | [GatedDelta] ssm_out",
    "ffn_norm": "post_attention_norm | ffn_norm",
    "ffn.shared.gate_up": "ffn_gate_shexp + ffn_up_shexp",
    "ffn.shared.down": "ffn_down_shexp",
    "ffn.shared_gate": "ffn_gate_inp_shexp",
}

_PUBLISHED = {"max_position_embeddings": 262144, "rope_theta": 1e7}
_TINY = TINY | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
PRESETS = {
    "qwen3.5-9b": {"model_type": "qwen3_5", **_PUBLISHED},
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe", **_PUBLISHED},
    "tiny-qwen3.5": {"model_type": "qwen3_5", **_TINY},
    "tiny-qwen3.5-moe": {
        "model_type": "qwen3_5_moe",
        **_TINY | TINY_EXPERTS,
        "shared_expert_intermediate_size": 32,
    },
}


def build(config: Config) -> Decoder:
    hidden, heads, eps = config.size("hidden_size"), config.heads(), config.number("rms_norm_eps")
    norm = functools.partial(RMSNorm, eps=eps, offset=1.0)
    # For text the three axes of the multimodal rope hold the same position, so it is plain rope.
    rope = rotary(config, heads[2], partial=True)
    config.choice("hidden_act", ("silu", "swish"))
    config.choice("attn_output_gate", (None, True))

    def layer(kind: str) -> Block:
        mixer: GatedDelta | Attention
        if kind == "linear_attention":
            mixer = _delta(config)
        else:
            bias = config.flag("attention_bias")
            mixer = Attention(hidden, heads, rope, bias=bias, norm=norm, gated=True)
        return Block(mixer, _feed_forward(config), lambda: norm(hidden))

    interval = config.size("full_attention_interval")
    default = [
        "linear_attention" if (n + 1) % interval else "full_attention"
        for n in range(config.size("num_hidden_layers"))
    ]
    kinds = config.layer_types(("linear_attention", "full_attention"), default)
    return Decoder(config, map(layer, kinds), norm(hidden))


def _delta(config: Config) -> GatedDelta:
    keys = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    values = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    if values[0] % keys[0]:
        raise ValueError(
            "config: linear_num_value_heads must be a multiple of linear_num_key_heads."
        )
    width, eps = config.size("linear_conv_kernel_dim"), config.number("rms_norm_eps")
    return GatedDelta(config.size("hidden_size"), keys, values, width, eps)


def _feed_forward(config: Config) -> FeedForward | Mixture:
    hidden = config.size("hidden_size")
    if config["model_type"] == "qwen3_5":
        return FeedForward(hidden, config.size("intermediate_size"), "swiglu")
    config.choice("norm_topk_prob", (None, True))
    config.choice("mlp_only_layers", (None, []))
    count, chosen = config.experts("num_experts", "num_experts_per_tok")
    experts = Experts(count, hidden, config.size("moe_intermediate_size"), "swiglu")
    inner = config.size("shared_expert_intermediate_size")
    shared = FeedForward(hidden, inner, "swiglu", path="ffn.shared")
    return Mixture(experts, chosen, shared=shared)


def _summed_by_mlx(shapes: Shapes) -> bool:
    """mlx-lm adds 1 to the norms' weights in the same step that moves the convolutions' axes."""
    convolutions = [shape for name, shape in shapes.items() if name.endswith("conv1d.weight")]
    return any(len(shape) == 3 and shape[1] != 1 for shape in convolutions)


def _from_gguf(header: Header, common: Entries) -> Entries:
    value_size = header.size("ssm.inner_size") // header.size("ssm.time_step_rank")
    entries: Entries = {"linear_value_head_dim": value_size}
    if header.get("attention.recurrent_layers") is not None:
        recurrent = header.for_layers("attention.recurrent_layers", common["num_hidden_layers"])
        entries["layer_types"] = ["linear_attention" if r else "full_attention" for r in recurrent]
    return entries


def _to_gguf(model: Decoder) -> Entries:
    config, kinds = model.config, layer_types(model)
    pairs = len(rotary(config, config.heads()[2], partial=True).frequencies)
    interval = period_of(kinds)
    return {
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "full_attention_interval": interval,
        "attention.recurrent_layers": None if interval else [kind != FULL for kind in kinds],
        # The frequencies are dealt in turn to an image's three axes.
        "rope.dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
    }


def _lacking_in_gguf(config: Config) -> list[str]:
    alike = config["linear_key_head_dim"] == config["linear_value_head_dim"]
    return lacks_biases(config) + ([] if alike else ["linear_value_head_dim"])


def _to_mlx(model: Decoder) -> Entries:
    """mlx-lm has only the wrapper, which takes a text config as its own."""
    interval = {"full_attention_interval": period_of(layer_types(model)) or 1}
    return interval | {"model_type": model.config["model_type"]}


def _restore_gguf(config: Config, layer: nnx.Module, edits: Edits) -> None:
    """In a file, value head h reads key head h % Hk. Ours reads h // (Hv / Hk)."""
    if not (isinstance(layer, Block) and isinstance(mixer := layer.mixer, GatedDelta)):
        return
    (key_heads, key_size), (heads, size) = mixer.keys, mixer.values

    def grouped(x: np.ndarray) -> np.ndarray:
        return x.reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).reshape(x.shape)

    def after_keys(x: np.ndarray) -> np.ndarray:
        keys, values = np.split(x, [2 * key_heads * key_size])
        return np.concatenate([keys, grouped(values)])

    def columns(x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), heads // key_heads, key_heads, -1).swapaxes(1, 2).reshape(x.shape)

    # Newer converters join the four input projections into two.
    edits.split("attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight", mixer.parts[0])
    edits.split("ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight", mixer.parts[2])
    for name in "attn_gate.weight", "ssm_beta.weight", "ssm_alpha.weight", "ssm_dt.bias", "ssm_a":
        edits.change(name, grouped)
    edits.change("attn_qkv.weight", after_keys)
    edits.change("ssm_conv1d.weight", after_keys)
    edits.change("ssm_out.weight", columns, run=size)
    edits.change("ssm_a", Recoding(lambda a: np.log(-a.astype(np.float64)), lambda x: -np.exp(x)))


_GGUF = Gguf(
    {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"},
    _GGUF_TENSORS,
    keys={
        **EXPERT_KEYS,
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        "full_attention_interval": ("full_attention_interval", 4),
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_num_key_heads": "ssm.group_count",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_value_heads": "ssm.time_step_rank",
    },
    entries=_from_gguf,
    stated=_to_gguf,
    lacks=_lacking_in_gguf,
    restore=_restore_gguf,
)
FAMILY = Family(
    {"qwen3_5": DENSE_DEFAULTS, "qwen3_5_moe": MOE_DEFAULTS},
    build,
    TENSORS,
    unused=lambda config: r"(mtp|visual|vision_tower)\..*",
    presets=PRESETS,
    gguf=_GGUF,
    mlx=Mlx(_to_mlx, ignores=("layer_types",), prefix="language_model."),
    summed_norms=_summed_by_mlx,
)
