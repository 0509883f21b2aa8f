"""A folder's generation settings, from `generation_config.json` or an older `config.json`."""

from collections.abc import Mapping
from typing import Any

from gatework.checkpoints.files import read_json, warn
from gatework.checkpoints.sources import Source
from gatework.layers import Decoder
from gatework.models.config import Config

NAME = "generation_config.json"

# The settings that change the output. Older releases of transformers wrote these values into
# configs whose authors had chosen nothing.
_UNSET: dict[str, Any] = {
    "max_length": 20,
    "top_k": 50,
    **dict.fromkeys(("do_sample", "renormalize_logits", "remove_invalid_values"), False),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "diversity_penalty"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty", "num_return_sequences"), 1),
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "max_time", "stop_strings")),
    **dict.fromkeys(("min_p", "top_h", "penalty_alpha", "guidance_scale", "dola_layers")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "token_healing")),
}


def generation_config(source: Source, config: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, `config.json` counts only where there is no `generation_config.json`."""
    levels = config.get("text_config") or {}, config
    older = {
        name: level[name]
        for level in levels
        for name, unset in _UNSET.items()
        if level.get(name) not in (None, unset)
    }
    if NAME not in source.files:
        if older.get("do_sample") and any(level.get("top_k") for level in levels):
            older.setdefault("top_k", _UNSET["top_k"])
        return older
    settings = read_json(source.file(NAME))
    if ignored := sorted(older.keys() - settings.keys()):
        warn(
            f"{source.name}: config.json sets {', '.join(ignored)}, and is ignored in favour of "
            f"{NAME}. Move the settings there to use them."
        )
    return settings


def to_write(model: Decoder) -> dict[str, Any]:
    """The other tools take end tokens from this file alone, where we add the config's."""
    settings = dict(model.generation_config)
    ends = end_tokens(model)
    if set(ends) != set(Config(settings).integers("eos_token_id")):
        settings["eos_token_id"] = ends
    return settings


def end_tokens(model: Decoder) -> list[int]:
    sources = Config(model.generation_config), model.config
    return list(dict.fromkeys(end for each in sources for end in each.integers("eos_token_id")))


def changes_output(name: str, value: Any) -> bool:
    ours = name in ("presence_penalty", "frequency_penalty", "logit_bias")
    return bool(value) if ours else value not in (None, [], _UNSET.get(name, value))
