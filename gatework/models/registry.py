"""Finds a config's family and builds its model."""

from collections.abc import Mapping
from typing import Any

from gatework.models.config import Config
from gatework.models.families import gemma4, granitemoe, lfm2, llama, qwen3, qwen3_5
from gatework.models.family import Family
from gatework.models.rope import warn_of_overridden

_FAMILIES: dict[str, Family] = {
    model_type: module.FAMILY
    for module in (gemma4, granitemoe, lfm2, llama, qwen3, qwen3_5)
    for model_type in module.FAMILY.defaults
}


def resolve(entries: Mapping[str, Any]) -> tuple[Family, Config]:
    """The family, and the text model's config with its defaults."""
    model_type = str(entries.get("model_type")).removesuffix("_text")
    if model_type not in _FAMILIES:
        raise ValueError(
            f"config: model_type={entries.get('model_type')!r} is not supported; "
            f"gatework runs {', '.join(sorted(_FAMILIES))}."
        )
    outer = Config(entries)
    ends = outer.section("text_config").integers("eos_token_id") + outer.integers("eos_token_id")
    family, text = _FAMILIES[model_type], dict(entries.get("text_config") or entries)
    for level in entries, text:
        for name in "quantization_config", "quantization":
            if level.get(name):
                raise ValueError(
                    f"config: this {name} is not supported. gatework loads MLX's affine weights "
                    "and GGUF files; otherwise use the unquantized model, with quantize=."
                )
    if entries.get("text_config"):
        # A multimodal wrapper may tie the head, or name end tokens, where its text config does not.
        if "tie_word_embeddings" in entries and not text.get("tie_word_embeddings"):
            text["tie_word_embeddings"] = entries["tie_word_embeddings"]
        text["eos_token_id"] = list(dict.fromkeys(ends))
    if "tie_embedding" in text:  # LFM2's older spelling
        text["tie_word_embeddings"] = text.pop("tie_embedding")
    config = Config({**family.defaults[model_type], **text, "model_type": model_type})
    config.choice("is_causal", (None, True))
    if model_type != "gemma4" and config.get("per_layer_config"):
        config.choice("per_layer_config", (None,))
    warn_of_overridden(config, family.defaults[model_type])
    return family, config
