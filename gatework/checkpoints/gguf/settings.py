"""A GGUF file's sampling settings, to `generation_config.json` form and back."""

from collections.abc import Mapping
from typing import Any

from gatework.checkpoints.files import warn
from gatework.checkpoints.safetensors.settings import changes_output

_SAMPLING, _SUPPRESSED = "general.sampling.", "tokenizer.ggml.suppress_tokens"
# Any other key has the same name in transformers, or none.
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_ASKS_TO_SAMPLE = {"temperature", "top_k", "top_p", "min_p"}
# What llama.cpp reads, and as which type.
_TYPES = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), float),
    **dict.fromkeys(("xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta"), float),
    **dict.fromkeys(("top_k", "penalty_last_n", "mirostat"), int),
    "sequence": str,
}


def sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps every setting, known or not, so that generation applies it or warns of it."""
    stated = {k.removeprefix(_SAMPLING): v for k, v in metadata.items() if k.startswith(_SAMPLING)}
    settings = {_RENAMED.get(name, name): value for name, value in stated.items()}
    if _SUPPRESSED in metadata:
        settings["suppress_tokens"] = metadata[_SUPPRESSED]
    return {"do_sample": bool(settings.keys() & _ASKS_TO_SAMPLE)} | settings


def metadata_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A file has no `do_sample`: it asks to sample by giving a temperature or a cut."""
    stated = {name: value for name, value in settings.items() if value is not None}
    if stated.pop("do_sample", False):
        stated.setdefault("temperature", 1.0)
    else:
        stated = {name: value for name, value in stated.items() if name not in _ASKS_TO_SAMPLE}
    keys = {name: key for key, name in _RENAMED.items()}
    metadata = {
        _SAMPLING + keys.get(name, name): kind(stated.pop(name))
        for name, kind in _TYPES.items()
        if name in stated
    }
    if suppressed := stated.pop("suppress_tokens", None):
        metadata[_SUPPRESSED] = list(map(int, suppressed))
    if lost := [name for name, value in stated.items() if changes_output(name, value)]:
        warn(f"save: GGUF has no place for these generation settings: {', '.join(lost)}.")
    return metadata
