"""What a checkpoint's `generation_config.json` asks for, and what of it is not applied."""

import warnings
from pathlib import Path
from typing import Any

from gatework.layers import Decoder

FILE = "generation_config.json"
_APPLIED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("eos_token_id", "stop_strings", "max_new_tokens", "max_length"),
    *("min_new_tokens", "min_length", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
}
# These change no token, whatever their value.
_HARMLESS = {
    *("transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "trust_remote_code"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "return_legacy_cache", "renormalize_logits"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "use_mtp"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
    *("assistant_early_exit", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
# These change no token at this value.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "length_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("diversity_penalty", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("early_stopping", "token_healing", "remove_invalid_values"), False),
    **dict.fromkeys(("penalty_alpha", "mirostat", "xtc_probability"), 0),
}
# Other runtimes write -1 or 0 for "no limit".
_LIMITS = "top_k", "max_new_tokens", "max_length"


def stored(model: Decoder) -> dict[str, Any]:
    """The entries that ask for something, with 50.0 read as 50."""
    entries = {name: _whole(value) for name, value in model.generation_config.items()}
    return {name: value for name, value in entries.items() if not _is_idle(name, value)}


def warn_of_the_rest(model: Decoder) -> None:
    for name in sorted(stored(model).keys() - _APPLIED):
        not_applied(name)


def not_applied(name: str, detail: str = "") -> None:
    message = f"{name} in {FILE} is not applied{detail}."
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))


def _whole(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_whole(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_idle(name: str, value: Any) -> bool:
    if name in _LIMITS and isinstance(value, int):
        return value <= 0
    return name in _HARMLESS or name.startswith("_") or value in (None, [], {}, _NEUTRAL.get(name))
