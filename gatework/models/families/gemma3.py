"""Gemma 3's text model: sliding and global layers, each kind with a rope of its own."""

import functools

from gatework.layers import Attention, Block, Decoder, FeedForward, RMSNorm, Rotary
from gatework.models.config import FULL, SLIDING, Config
from gatework.models.family import COMMON_TENSORS, TINY, Family
from gatework.models.gguf import GGUF_TENSORS, Entries, Gguf, Header, lacks_biases
from gatework.models.mlx import Mlx
from gatework.models.rope import rotary
from gatework.models.stating import layer_types, period_of, rope_of

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}

TENSORS = COMMON_TENSORS | {
    "mixer_out_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_out_norm": "post_feedforward_layernorm",
}
_GGUF_TENSORS = GGUF_TENSORS | {
    "mixer_out_norm": "post_attention_norm",
    "ffn_out_norm": "post_ffw_norm",
}
_LAYERS_OF_27B = 62
_TINY = TINY | {"sliding_window": 8, "sliding_window_pattern": 2, "query_pre_attn_scalar": 16}


def build(config: Config) -> Decoder:
    config.choice("use_bidirectional_attention", (None, False))
    config.choice("attn_logit_softcapping", (None,))
    hidden, heads = config.size("hidden_size"), config.heads()
    norm = functools.partial(RMSNorm, eps=config.number("rms_norm_eps"), offset=1.0)
    scale, bias = config.number("query_pre_attn_scalar") ** -0.5, config.flag("attention_bias")
    pattern, gating = config.size("sliding_window_pattern"), config.gating("hidden_activation")

    def layer(window: int | None) -> Block:
        rope = _rope(config, SLIDING if window else FULL)
        mixer = Attention(hidden, heads, rope, scale=scale, bias=bias, norm=norm, window=window)
        ffn = FeedForward(hidden, config.size("intermediate_size"), gating)
        return Block(mixer, ffn, lambda: norm(hidden), out_norms=True)

    capped = config.get("final_logit_softcapping") is not None
    return Decoder(
        config,
        map(layer, config.windows(lambda index: (index + 1) % pattern > 0)),
        norm(hidden),
        embed_scale=hidden**0.5,
        logit_cap=config.number("final_logit_softcapping") if capped else None,
    )


def _rope(config: Config, kind: str) -> Rotary:
    """Older configs state the two bases apart, and a scaling that is for the global layers."""
    by_kind = config.section("rope_parameters")
    if by_kind.keys() - {SLIDING, FULL}:
        raise ValueError(f"config: rope_parameters must hold only {SLIDING!r} and {FULL!r}.")
    base = config["rope_local_base_freq" if kind == SLIDING else "rope_theta"]
    scaling = config.section("rope_scaling") if kind == FULL else {}
    stated = {"rope_theta": base, **by_kind.section(kind), **scaling}
    return rotary(config, config.heads()[2], stated)


def _from_gguf(header: Header, common: Entries) -> Entries:
    layers, key = common["num_hidden_layers"], "attention.sliding_window_pattern"
    if isinstance(header.get(key), list):
        sliding = header.for_layers(key, layers)
    else:
        sliding = [(n + 1) % header.size(key, 6) for n in range(layers)]
    # No key holds the scale. llama.cpp knows the one size that differs by its depth.
    by_width = common["hidden_size"] // common["num_attention_heads"]
    return {
        "layer_types": [SLIDING if s and common["sliding_window"] else FULL for s in sliding],
        "rope_parameters": {
            FULL: common["rope_parameters"],
            SLIDING: {"rope_theta": header.get("rope.freq_base_swa", 1e4)},
        },
        "query_pre_attn_scalar": by_width if layers == _LAYERS_OF_27B else common["head_dim"],
        "final_logit_softcapping": header.get("final_logit_softcapping") or None,
    }


def _to_gguf(model: Decoder) -> Entries:
    kinds = layer_types(model)
    return {
        "attention.sliding_window_pattern": period_of(kinds) or [k == SLIDING for k in kinds],
        "rope.freq_base_swa": rope_of(model, sliding=True).get("rope_theta"),
        "final_logit_softcapping": model.logit_cap,
    }


def _to_mlx(model: Decoder) -> Entries:
    """It reads only the older spelling of the ropes."""
    full, sliding = (_rope(model.config, kind).settings for kind in (FULL, SLIDING))
    return {
        "sliding_window_pattern": period_of(layer_types(model)) or 1,
        "rope_parameters": None,
        "rope_theta": full["rope_theta"],
        "rope_scaling": None if full["rope_type"] == "default" else rope_of(model, sliding=False),
        "rope_local_base_freq": sliding["rope_theta"],
    }


_GGUF = Gguf(
    {"gemma3": "gemma3"},
    _GGUF_TENSORS,
    keys={"sliding_window": ("attention.sliding_window", 0)},
    entries=_from_gguf,
    stated=_to_gguf,
    lacks=lacks_biases,
)
FAMILY = Family(
    {"gemma3": DEFAULTS},
    build,
    TENSORS,
    unused=lambda config: r"(vision_tower|multi_modal_projector)\..*",
    presets={"tiny-gemma3": {"model_type": "gemma3", **_TINY}},
    gguf=_GGUF,
    mlx=Mlx(_to_mlx, ignores=("layer_types", "attention_bias", "final_logit_softcapping")),
    bos_for=("gemma",),
)
