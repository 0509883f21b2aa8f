"""A GGUF file's metadata in `config.json` form. A family adds its own entries."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gatework.checkpoints.files import warn
from gatework.checkpoints.matching import Tensor
from gatework.models.config import Config
from gatework.models.gguf import Entries, Gguf, Header
from gatework.models.registry import FAMILIES

type Tensors = Mapping[str, Tensor]

ROPE_DIVISORS = "rope_freqs.weight"
_ARCHITECTURE = "general.architecture"

# Of the keys that are not read: those that change nothing for text, or that the tensors' shapes
# repeat; and those that are known to change the arithmetic.
_HARMLESS = re.compile(
    r"vocab_size.*|pooling_type|(expert_)?feed_forward_length|attention\.value_length.*|"
    r"rope\.(dimension_sections|section_order|scaling\.(finetuned|original_context_length))"
)
_UNSUPPORTED = re.compile(
    r".*hadamard.*|expert_.*|hidden_activation|attention\.(rope_pattern|sliding_window)|rope\..*"
)


def config_entries(metadata: Mapping[str, Any], tensors: Tensors) -> tuple[Gguf, Entries]:
    known = {name: (f, f.gguf) for f in FAMILIES if f.gguf for name in f.gguf.architectures}
    stated = Config({_ARCHITECTURE: metadata.get(_ARCHITECTURE)})
    architecture = stated.choice(_ARCHITECTURE, known)
    family, form = known[architecture]
    model_type = form.architectures[architecture]
    header = Header(metadata, architecture, {name: t.shape for name, t in tensors.items()})
    entries = _common(header, tensors) | {"model_type": model_type}
    entries |= _declared(form, header, family.defaults[model_type])
    entries |= form.entries(header, entries)
    unread = [name for name in header.unread if metadata[header.prefix + name]]
    _check_unread({*unread, *(key for key in metadata if "hadamard" in key)})
    return form, entries


def _declared(form: Gguf, header: Header, defaults: Mapping[str, Any]) -> Entries:
    """transformers' default is no guide to what a file means by leaving a key out."""
    entries = {}
    for entry, declared in form.keys.items():
        key, assumed = (declared, None) if isinstance(declared, str) else declared
        if (value := header.get(key, assumed)) is not None:
            entries[entry] = value
        elif entry in defaults:
            raise ValueError(f"config: {header.prefix}{key} is missing.")
    return entries


def _check_unread(keys: Iterable[str]) -> None:
    names = sorted(name for name in keys if not _HARMLESS.fullmatch(name))
    if refused := list(filter(_UNSUPPORTED.fullmatch, names)):
        raise ValueError(f"config: the GGUF key {refused[0]} is not supported.")
    if names:
        warn(f"gatework does not know these GGUF keys, and ignores them: {', '.join(names)}.")


def _common(header: Header, tensors: Tensors) -> Entries:
    header.choice("attention.causal", (None, True))
    stated = header.size("block_count") - header.size("nextn_predict_layers", 0, minimum=0)
    layers = Config({"num_hidden_layers": stated}).size("num_hidden_layers")
    hidden, heads = header.size("embedding_length"), header.size("attention.head_count")
    head_size = header.size("attention.key_length", hidden // heads)
    return {
        "vocab_size": header.rows("token_embd.weight"),
        "hidden_size": hidden,
        "intermediate_size": header.for_layers("feed_forward_length", layers, 0)[0],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(header.for_layers("attention.head_count_kv", layers, heads))
        or 1,
        "head_dim": head_size,
        "max_position_embeddings": header.size("context_length"),
        "rms_norm_eps": header.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(header, tensors, head_size),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": header.has("attn_output.bias"),
    }


def _rope(header: Header, tensors: Tensors, head_size: int) -> Entries:
    kind = header.choice("rope.scaling.type", (None, "none", "linear", "yarn")) or "linear"
    factor = header.get("rope.scaling.factor") or header.get("rope.scale_linear")
    header.choice("rope.scaling.attn_factor", (None, 1))
    rope = {
        "rope_type": kind if factor and kind != "none" else "default",
        "rope_theta": header.get("rope.freq_base", 1e4),
        "partial_rotary_factor": header.size("rope.dimension_count", head_size) / head_size,
    } | header.renamed(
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
