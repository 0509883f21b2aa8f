"""A GGUF file's sampling settings, in `generation_config.json` form."""

from collections.abc import Mapping
from typing import Any

_SAMPLING, _SUPPRESSED = "general.sampling.", "tokenizer.ggml.suppress_tokens"
# Any other key has the same name in transformers, or none.
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_ASKS_TO_SAMPLE = {"temperature", "top_k", "top_p", "min_p"}


def sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps every setting, known or not, so that generation applies it or warns of it."""
    stated = {k.removeprefix(_SAMPLING): v for k, v in metadata.items() if k.startswith(_SAMPLING)}
    settings = {_RENAMED.get(name, name): value for name, value in stated.items()}
    if _SUPPRESSED in metadata:
        settings["suppress_tokens"] = metadata[_SUPPRESSED]
    return {"do_sample": bool(settings.keys() & _ASKS_TO_SAMPLE)} | settings
