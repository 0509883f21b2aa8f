"""A model's `config.json`, as transformers or mlx-lm needs it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gatework.checkpoints import portable
from gatework.checkpoints.tokenizer import transformers
from gatework.layers import Decoder
from gatework.models.config import FULL, SLIDING
from gatework.models.gguf import Entries
from gatework.models.mlx import Mlx
from gatework.models.stating import rope_of

# These describe the files that the model came from.
_STALE = {
    *("_name_or_path", "architectures", "auto_map"),
    *("torch_dtype", "transformers_version", "wrapper"),
}
# mlx-lm fixes each family's activation, and has no such options of YaRN.
_MLX_IGNORES = "hidden_act", "hidden_activation", "attention_factor", "truncate"
# Every Llama 3 release has these, and differs only in its factor.
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_STILL = 1e20  # GGUF stops a frequency with a divisor above this


def for_transformers(blank: Decoder, dtype: np.dtype) -> Entries:
    entries = _entries(blank, dtype)
    portable.check_same(blank, entries, "safetensors", "transformers")
    return entries


def for_mlx(blank: Decoder, dtype: np.dtype, form: Mlx) -> Entries:
    """mlx-lm's defaults are not transformers', so more is spelled out."""
    flags = {name: blank.config.flag(name) for name in ("tie_word_embeddings", "attention_bias")}
    _, key_heads, size = blank.config.heads()
    entries = _entries(blank, dtype) | flags | {"num_key_value_heads": key_heads, "head_dim": size}
    entries |= form.entries(blank)
    portable.check_same(blank, _without(entries, (*_MLX_IGNORES, *form.ignores)), "mlx", "mlx-lm")
    return entries


def _entries(blank: Decoder, dtype: np.dtype) -> Entries:
    entries = {name: value for name, value in blank.config.items() if name not in _STALE}
    known = transformers().CONFIG_MAPPING
    # A multimodal family keeps the plain name for its wrapper.
    for model_type in entries["model_type"], f"{entries['model_type']}_text":
        if model_type in known:
            name = re.sub("(Text)?Config$", "ForCausalLM", known[model_type].__name__)
            entries |= {"model_type": model_type, "architectures": [name]}
    return _with_rope(blank, entries) | {"dtype": dtype.name}


def _with_rope(blank: Decoder, entries: Entries) -> Entries:
    """In the current spelling, and in the older one that mlx-lm and transformers 4 read."""
    ropes = {
        kind: _by_rule(rope)
        for kind in (SLIDING, FULL)
        if (rope := rope_of(blank, sliding=kind == SLIDING))
    }
    if not ropes:
        return entries
    entries = {name: value for name, value in entries.items() if name != "rope_scaling"}
    stated, (*_, rope) = blank.config.section("rope_parameters"), ropes.values()
    if stated.keys() & ropes.keys() or any(other != rope for other in ropes.values()):
        return entries | {"rope_parameters": {**stated, **ropes}}
    entries |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
    if "partial_rotary_factor" in entries:
        entries["partial_rotary_factor"] = rope.setdefault("partial_rotary_factor", 1.0)
    return entries if rope["rope_type"] == "default" else entries | {"rope_scaling": rope}


def _by_rule(rope: Entries) -> Entries:
    """A GGUF file lists divisors, where a config names a rule. `check_same` tests the guess."""
    divisors = np.array(rope.pop("frequency_divisors", [1.0]))
    if divisors.max() > _STILL:
        share, factor = float(np.mean(divisors < _STILL)), float(divisors[0])
        rope |= {"rope_type": "proportional", "partial_rotary_factor": share}
        return rope if factor == 1 else rope | {"factor": factor}
    if divisors.max() > 1:
        return rope | _LLAMA3 | {"rope_type": "llama3", "factor": round(float(divisors.max()), 4)}
    return rope


def _without(entries: Mapping[str, Any], names: Collection[str]) -> Entries:
    return {
        name: _without(value, names) if isinstance(value, Mapping) else value
        for name, value in entries.items()
        if name not in names
    }
