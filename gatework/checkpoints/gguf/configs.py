"""A GGUF file's metadata in `config.json` form."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from gatework.checkpoints.files import warn
from gatework.checkpoints.matching import Tensor
from gatework.models.config import Config

type Entries = dict[str, Any]
type Tensors = Mapping[str, Tensor]

EMBED, ROPE_DIVISORS = "token_embd.weight", "rope_freqs.weight"

# Of the keys that are not read: those that change nothing for text, or that the tensors' shapes
# repeat; and those that are known to change the arithmetic.
_HARMLESS = re.compile(
    r"vocab_size.*|pooling_type|(expert_)?feed_forward_length|attention\.value_length.*|"
    r"rope\.(dimension_sections|section_order|scaling\.(finetuned|original_context_length))"
)
_UNSUPPORTED = re.compile(
    r".*hadamard.*|expert_.*|hidden_activation|attention\.(rope_pattern|sliding_window)|rope\..*"
)


class _Keys:
    """An architecture's metadata without its prefix, which remembers what has been read."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.prefix = f"{architecture}."
        self.stated = Config({k: v for k, v in metadata.items() if k.startswith(self.prefix)})
        self.unread = {key.removeprefix(self.prefix) for key in self.stated}
        self.unread |= {key for key in metadata if "hadamard" in key}

    def _key(self, name: str) -> str:
        self.unread.discard(name)
        return self.prefix + name

    def get(self, name: str, default: Any = None) -> Any:
        return self.stated.get(self._key(name), default)

    def size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        return self.stated.size(self._key(name), default, minimum)

    def choice(self, name: str, supported: tuple[Any, ...]) -> Any:
        return self.stated.choice(self._key(name), supported)

    def for_layers(self, name: str, layers: int, default: int | None = None) -> list[int]:
        """A key holds one value for all layers, or one for each."""
        value = self.get(name, default)
        values = value[:layers] if isinstance(value, list) else [value] * layers
        if len(values) != layers or not all(isinstance(each, int) for each in values):
            raise ValueError(f"config: {self.prefix}{name} must give an integer for each layer.")
        return values

    def renamed(self, **names: str) -> Entries:
        return {new: value for new, old in names.items() if (value := self.get(old)) is not None}

    def check_unread(self) -> None:
        stated = (name for name in self.unread if self.stated.get(self.prefix + name, True))
        names = sorted(name for name in stated if not _HARMLESS.fullmatch(name))
        if refused := list(filter(_UNSUPPORTED.fullmatch, names)):
            raise ValueError(f"config: the GGUF key {refused[0]} is not supported.")
        if names:
            warn(f"gatework does not know these GGUF keys, and ignores them: {', '.join(names)}.")


def config_entries(metadata: Mapping[str, Any], tensors: Tensors) -> Entries:
    architecture = Config({"general.architecture": metadata.get("general.architecture")}).choice(
        "general.architecture", _ARCHITECTURES
    )
    model_type, particulars = _ARCHITECTURES[architecture]
    keys = _Keys(metadata, architecture)
    entries = _common(keys, tensors) | {"model_type": model_type}
    entries |= particulars(keys, tensors, entries)
    keys.check_unread()
    return entries


def _common(keys: _Keys, tensors: Tensors) -> Entries:
    keys.choice("attention.causal", (None, True))
    stated = keys.size("block_count") - keys.size("nextn_predict_layers", 0, minimum=0)
    layers = Config({"num_hidden_layers": stated}).size("num_hidden_layers")
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", hidden // heads)
    return {
        "vocab_size": _rows(tensors, EMBED),
        "hidden_size": hidden,
        "intermediate_size": keys.for_layers("feed_forward_length", layers, 0)[0],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys.for_layers("attention.head_count_kv", layers, heads)) or 1,
        "head_dim": head_size,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, tensors, head_size),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": _has(tensors, "attn_output.bias"),
    }


def _rope(keys: _Keys, tensors: Tensors, head_size: int) -> Entries:
    kind = keys.choice("rope.scaling.type", (None, "none", "linear", "yarn")) or "linear"
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")
    keys.choice("rope.scaling.attn_factor", (None, 1))
    rope = {
        "rope_type": kind if factor and kind != "none" else "default",
        "rope_theta": keys.get("rope.freq_base", 1e4),
        "partial_rotary_factor": keys.size("rope.dimension_count", head_size) / head_size,
    } | keys.renamed(
        original_max_position_embeddings="rope.scaling.original_context_length",
        attention_factor="rope.scaling.yarn_attn_factor",
        beta_fast="rope.scaling.yarn_beta_fast",
        beta_slow="rope.scaling.yarn_beta_slow",
        truncate="rope.scaling.yarn_truncate",
    )
    if factor:
        rope["factor"] = factor
    if divisors := tensors.get(ROPE_DIVISORS):
        if (divisors.shape, divisors.scheme) != ((head_size // 2,), None):
            raise ValueError(f"config: {ROPE_DIVISORS} must hold {head_size // 2} floats.")
        rope["frequency_divisors"] = divisors.read().tolist()  # type: ignore[union-attr]
    return rope


def _rows(tensors: Tensors, name: str) -> int:
    """If the tensor is missing, matching says so."""
    return tensors[name].shape[0] if name in tensors else 1


def _has(tensors: Tensors, ending: str) -> bool:
    return any(name.endswith(ending) for name in tensors)


def _experts(keys: _Keys) -> Entries:
    return {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


def _llama(keys: _Keys, tensors: Tensors, common: Entries) -> Entries:
    return {"mlp_bias": _has(tensors, "ffn_down.bias")}


def _qwen3(keys: _Keys, tensors: Tensors, common: Entries) -> Entries:
    return {}


def _granite_moe(keys: _Keys, tensors: Tensors, common: Entries) -> Entries:
    return {
        "num_local_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "attention_multiplier": keys.get("attention.scale") or common["head_dim"] ** -0.5,
    } | keys.renamed(
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )


def _qwen3_5(keys: _Keys, tensors: Tensors, common: Entries) -> Entries:
    value_heads = keys.size("ssm.time_step_rank")
    entries: Entries = {
        "full_attention_interval": keys.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }
    if keys.get("attention.recurrent_layers") is not None:
        recurrent = keys.for_layers("attention.recurrent_layers", common["num_hidden_layers"])
        entries["layer_types"] = ["linear_attention" if r else "full_attention" for r in recurrent]
    if common["model_type"] == "qwen3_5_moe":
        shared = keys.size("expert_shared_feed_forward_length")
        entries |= _experts(keys) | {"shared_expert_intermediate_size": shared}
    return entries


def _gemma4(keys: _Keys, tensors: Tensors, common: Entries) -> Entries:
    layers, small_head = common["num_hidden_layers"], keys.size("attention.key_length_swa")
    sliding = keys.for_layers("attention.sliding_window_pattern", layers)
    key_heads = keys.for_layers("attention.head_count_kv", layers)
    widths = keys.for_layers("feed_forward_length", layers)
    keys.choice("rope.dimension_count_swa", (None, small_head))
    first_global = next((f"blk.{n}" for n in range(layers) if not sliding[n]), None)
    entries = {
        "layer_types": ["sliding_attention" if s else "full_attention" for s in sliding],
        "sliding_window": keys.size("attention.sliding_window"),
        "per_layer_config": {
            n: {"head_dim": small_head if s else common["head_dim"], "num_key_value_heads": heads}
            for n, (s, heads) in enumerate(zip(sliding, key_heads, strict=True))
        },
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": {"rope_theta": keys.get("rope.freq_base_swa", 1e4)},
        },
        "attention_k_eq_v": not any(
            f"{first_global}.attn_{part}.weight" in tensors for part in ("v", "qkv")
        ),
        "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0, minimum=0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, minimum=0),
        "vocab_size_per_layer_input": max(
            _rows(tensors, "per_layer_token_embd.weight"), common["vocab_size"]
        ),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }
    if keys.get("expert_count"):
        experts = _experts(keys)
        entries |= {"enable_moe_block": True, "top_k_experts": experts.pop("num_experts_per_tok")}
        entries |= experts
    return entries


def _lfm2(keys: _Keys, tensors: Tensors, common: Entries) -> Entries:
    key_heads = keys.for_layers("attention.head_count_kv", common["num_hidden_layers"])
    entries = {
        "layer_types": ["full_attention" if heads else "conv" for heads in key_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": _has(tensors, "shortconv.conv.bias"),
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }
    if common["model_type"] == "lfm2_moe":
        keys.choice("expert_gating_func", (None, 2))  # the sigmoid
        entries |= _experts(keys) | {
            "num_dense_layers": keys.size("leading_dense_block_count", 0, minimum=0),
            "use_expert_bias": _has(tensors, "exp_probs_b.bias"),
            "norm_topk_prob": keys.get("expert_weights_norm", True),
            "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        }
    return entries


_ARCHITECTURES: dict[str, tuple[str, Callable[[_Keys, Tensors, Entries], Entries]]] = {
    "llama": ("llama", _llama),
    "qwen3": ("qwen3", _qwen3),
    "granitemoe": ("granitemoe", _granite_moe),
    "qwen35": ("qwen3_5", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe", _qwen3_5),
    "gemma4": ("gemma4", _gemma4),
    "lfm2": ("lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", _lfm2),
}
