"""A GGUF file's metadata to `config.json` and back. A family adds its own entries."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gatework.checkpoints import portable
from gatework.checkpoints.files import warn
from gatework.checkpoints.matching import Tensor
from gatework.layers import Decoder
from gatework.layers.rotary import Rotary
from gatework.models.config import Config
from gatework.models.family import Family
from gatework.models.gguf import Entries, Gguf, Header
from gatework.models.registry import FAMILIES, resolve
from gatework.models.rope import rotary
from gatework.models.stating import attention_of, rope_of

type Tensors = Mapping[str, Tensor]

ROPE_DIVISORS = "rope_freqs.weight"
_ARCHITECTURE = "general.architecture"
_STILL = 1e30  # the divisor of a frequency that is 0
# The entries that only change their name.
_SIZES = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_SCALING = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}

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
    known = _architectures()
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


def written_as(blank: Decoder) -> tuple[str, Gguf]:
    """The architecture of a model's files, and how those differ."""
    model_type, form = blank.config["model_type"], resolve(blank.config)[0].gguf
    names = {kind: name for name, kind in form.architectures.items()} if form else {}
    if not (form and (architecture := names.get(model_type, form.written_as))):
        raise portable.unsupported("gguf", "llama.cpp", f"it has no {model_type}")
    return architecture, _architectures()[architecture][1]


def metadata_of(blank: Decoder, architecture: str, form: Gguf) -> tuple[Entries, np.ndarray | None]:
    """The inverse of `config_entries`: the keys, and any divisors of the rope's frequencies."""
    config = blank.config
    _, key_heads, head_size = config.heads()
    keys = {key: config[entry] for entry, key in _SIZES.items()} | {
        "vocab_size": blank.vocabulary,
        "block_count": len(blank.layers),
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count_kv": key_heads,
        "attention.layer_norm_rms_epsilon": blank.norm.eps,
    }
    divisors, sliding = None, attention_of(blank, sliding=False) is None
    if mixer := attention_of(blank, sliding):
        rope, divisors = _rope_keys(mixer.rotary, rope_of(blank, sliding), form)
        keys, head_size = keys | rope, mixer.head_size
    keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), head_size)
    for entry, declared in form.keys.items():
        keys[declared if isinstance(declared, str) else declared[0]] = config.get(entry)
    keys |= form.stated(blank)
    stated = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return {_ARCHITECTURE: architecture, "general.type": "model"} | stated, divisors


def _architectures() -> dict[str, tuple[Family, Gguf]]:
    return {name: (f, f.gguf) for f in FAMILIES if f.gguf for name in f.gguf.architectures}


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
    sizes = {entry: header.size(key) for entry, key in _SIZES.items()}
    hidden, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    head_size = header.size("attention.key_length", hidden // heads)
    return sizes | {
        "vocab_size": header.rows("token_embd.weight"),
        "intermediate_size": header.for_layers("feed_forward_length", layers, 0)[0],
        "num_hidden_layers": layers,
        "num_key_value_heads": max(header.for_layers("attention.head_count_kv", layers, heads))
        or 1,
        "head_dim": head_size,
        "rms_norm_eps": header.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(header, tensors, head_size),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": header.has("attn_output.bias"),
    }


def _rope(header: Header, tensors: Tensors, head_size: int) -> Entries:
    kind = header.choice("rope.scaling.type", (None, "none", "linear", "yarn")) or "linear"
    factor = header.get("rope.scaling.factor") or header.get("rope.scale_linear")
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
    if rope["rope_type"] != "default":
        header.choice("rope.scaling.attn_factor", (None, 1))
    elif (gain := header.get("rope.scaling.attn_factor", 1)) != 1:  # YaRN that slows nothing
        rope |= {"rope_type": "yarn", "factor": 1.0, "attention_factor": gain}
    if divisors := tensors.get(ROPE_DIVISORS):
        if (divisors.shape, divisors.scheme) != ((head_size // 2,), None):
            raise ValueError(f"config: {ROPE_DIVISORS} must hold {head_size // 2} floats.")
        rope["frequency_divisors"] = divisors.read().tolist()  # type: ignore[union-attr]
    return rope


def _rope_keys(rope: Rotary, settings: Entries, form: Gguf) -> tuple[Entries, np.ndarray | None]:
    """llama.cpp reads none of YaRN's options. Divisors and a gain can state any scaling."""
    kind, theta, size = settings["rope_type"], settings["rope_theta"], 2 * len(rope.frequencies)
    keys = {"rope.freq_base": theta, "rope.dimension_count": size}
    named = {"rope_theta": theta}
    if kind in ("linear", "yarn"):
        named |= {name: settings[name] for name in _SCALING.keys() & settings.keys()}
    limit = Config({"max_position_embeddings": 1})  # which `named` leaves no use for
    enough = rotary(limit, size, named) == rope and form.rope_divisors != "required"
    if enough or form.rope_divisors == "none":
        return keys | {key: named.get(name) for name, key in _SCALING.items()}, None
    plain, frequencies = rotary(limit, size, {"rope_theta": theta}).frequencies, rope.frequencies
    divisors = [a / b if b else _STILL for a, b in zip(plain, frequencies, strict=True)]
    gain = None if rope.gain == 1 else rope.gain
    return keys | {"rope.scaling.attn_factor": gain}, np.array(divisors, np.float32)
