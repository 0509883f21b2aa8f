"""Where each row ends: after how many tokens, and at which."""

from collections.abc import Iterable, Sequence
from typing import Any

from gatework.generation import defaults
from gatework.layers import Decoder
from gatework.layers.inputs import past_context
from gatework.ops import checks

type Ends = int | str | Iterable[int | str] | None

_DEFAULT_NEW_TOKENS = 256


def most_new_tokens(op: str, model: Decoder, lengths: Sequence[int], requested: Any) -> list[int]:
    """For prompts of these lengths."""
    longest = max(lengths, default=0)
    room, stored = model.context - longest, defaults.stored(model)
    if requested is not None:
        if checks.count(op, "max_new_tokens", requested, minimum=0) > room:
            what = f"{op}: max_new_tokens={requested} after a prompt of {longest} tokens"
            raise ValueError(f"{past_context(model, what)} Ask for {room} or fewer.")
        return [requested] * len(lengths)
    source = f"{op}: {defaults.FILE}"
    if "max_new_tokens" in stored or "max_length" not in stored:
        count = stored.get("max_new_tokens", _DEFAULT_NEW_TOKENS)
        return [min(checks.count(source, "max_new_tokens", count, minimum=1), room)] * len(lengths)
    total = checks.count(source, "max_length", stored["max_length"], minimum=1)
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
