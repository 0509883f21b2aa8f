"""Where each row ends: after how many tokens, and at which."""

from collections.abc import Iterable, Sequence
from typing import Any

from gatework.generation import defaults
from gatework.generation.options import Settings
from gatework.layers import Decoder
from gatework.ops import checks

type Ends = int | str | Iterable[int | str] | None

_DEFAULT_NEW_TOKENS = 256


def most_new_tokens(settings: Settings, lengths: Sequence[int]) -> list[int]:
    """For prompts of these lengths."""
    model, longest = settings.model, max(lengths, default=0)
    counts = settings.counts("max_new_tokens", _DEFAULT_NEW_TOKENS)
    if "max_new_tokens" in settings.given:
        for length, count in sorted(zip(lengths, counts, strict=True), reverse=True):
            if count > (room := model.context - length):
                what = f"{settings.op}: max_new_tokens={count} after a prompt of {length} tokens"
                raise ValueError(f"{model.past_context(what)} Ask for {room} or fewer.")
        return counts
    if "max_new_tokens" in settings.stored or "max_length" not in settings.stored:
        return [min(count, model.context - longest) for count in counts]
    source = settings.source("max_length")
    total = checks.count(source, "max_length", settings.stored["max_length"], minimum=1)
    if longest >= total:
        raise ValueError(
            f"{source}: max_length={total} leaves no room after a prompt of {longest} tokens. "
            "Pass max_new_tokens."
        )
    return [min(total, model.context) - length for length in lengths]


def end_tokens(op: str, model: Decoder, eos: Ends, tokenizer: Any = None) -> set[int]:
    """`eos` if it is given, or every end token that the configs and the tokenizer name."""
    sources: list[Any] = [eos]
    if eos is None:
        sources = [config.get("eos_token_id") for config in (model.config, defaults.stored(model))]
        sources.append(None if tokenizer is None else tokenizer.eos_token_id)
    groups = [
        ends if isinstance(ends, Iterable) and not isinstance(ends, str) else [ends]
        for ends in sources
        if ends is not None
    ]
    return {_id_of(op, end, tokenizer) for ends in groups for end in ends}


def _id_of(op: str, end: Any, tokenizer: Any) -> int:
    if not isinstance(end, str):
        return checks.count(op, "eos", end, minimum=-1)
    if tokenizer is None:
        raise TypeError(f"{op}: eos={end!r} is text, and there is no tokenizer; pass its id.")
    token = tokenizer.convert_tokens_to_ids(end)  # which gives the unknown token for any other
    if token is None or tokenizer.convert_ids_to_tokens(token) != end:
        raise ValueError(f"{op}: eos={end!r} is not a token of the tokenizer; pass it as stop.")
    return token
