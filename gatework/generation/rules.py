"""Checks a call's options for `steering`, and lays them out as arrays."""

import functools
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from gatework.generation import defaults
from gatework.generation.options import Processor, Settings
from gatework.generation.steering import Ban, History, Penalties, Rules
from gatework.ops import checks

_FLOAT32 = np.finfo(np.float32)
_check_finite = functools.partial(
    checks.within, allowed=lambda x: abs(x) <= _FLOAT32.max, meaning="finite (0 changes nothing)"
)
_check_factor = functools.partial(
    checks.within,
    allowed=lambda x: (x >= _FLOAT32.tiny) & (x <= _FLOAT32.max),
    meaning="finite and above 0 (1 changes nothing)",
)


def rules_for(settings: Settings, lengths: Sequence[int], ends: Collection[int]) -> Rules:
    """For prompts of these lengths."""
    bias: Any = _bias(settings)
    bias[_listed(settings, "suppress_tokens") | _bad_words(settings, ends)] = -np.inf
    if bias.max() == -np.inf:
        raise ValueError(f"{settings.op}: suppress_tokens and logit_bias leave no token to choose.")
    bans = (
        _ban(settings, _mask(settings, ends), lengths, _least_new_tokens(settings, lengths)),
        _ban(settings, _listed(settings, "begin_suppress_tokens"), lengths, [1] * len(lengths)),
    )
    return Rules(
        bias if bias.any() else None,
        tuple(ban for ban in bans if ban is not None),
        _penalties(settings),
        _processor(settings),
    )


def history_for(
    rules: Rules,
    prompts: Sequence[np.ndarray],
    vocabulary: int,
    capacity: int,
    lookup: bool = False,
) -> History:
    """Before the first new token."""
    tally: Any = None
    tokens: Any = None
    if rules.penalties is not None:
        tally = np.zeros((len(prompts), vocabulary), np.int32)
        for row, prompt in zip(tally, prompts, strict=True):
            row[prompt] = 1
    if rules.processor is not None or lookup:
        tokens = np.array([np.pad(row, (0, capacity - len(row))) for row in prompts], np.int32)
    return History(tally, tokens)


def _bias(settings: Settings) -> Float[np.ndarray, " vocabulary"]:
    source, entries = settings.source("logit_bias"), settings.get("logit_bias", {})
    if not isinstance(entries, Mapping):
        raise TypeError(f"{source}: logit_bias={entries!r:.60} must map ids to numbers.")
    # JSON's keys are strings.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in entries]
    ids, values = _ids(source, "logit_bias", keys), list(entries.values())
    settings.model.check_ids(source, "logit_bias's token", np.array(ids))
    checks.within(source, "logit_bias", values, lambda x: x <= _FLOAT32.max, "finite or -inf")
    bias = np.zeros(settings.model.vocabulary, np.float32)
    bias[ids] = values
    return bias


def _listed(settings: Settings, name: str) -> Bool[np.ndarray, " vocabulary"]:
    ids = _ids(settings.source(name), name, settings.get(name, ()))
    if name in settings.given:  # a checkpoint may list ids that only its other parts have
        settings.model.check_ids(settings.op, name, np.array(ids))
    return _mask(settings, ids)


def _bad_words(settings: Settings, ends: Collection[int]) -> Bool[np.ndarray, " vocabulary"]:
    name = "bad_words_ids"
    words = settings.get(name, [])
    if not isinstance(words, list) or not all(isinstance(word, list) for word in words):
        raise TypeError(f"{settings.source(name)}: {name}={words!r:.60} must hold lists of ids.")
    if any(len(word) > 1 for word in words):
        defaults.not_applied(name, " to words of several tokens")
    ids = _ids(settings.source(name), name, [word[0] for word in words if len(word) == 1])
    return _mask(settings, set(ids) - set(ends))  # as in transformers, a row can still end


def _ids(source: str, name: str, values: Any) -> list[int]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    ids: list[Any] = list(listed) if isinstance(listed, Iterable) else [None]
    if not all(
        isinstance(token, numbers.Integral) and not isinstance(token, bool) for token in ids
    ):
        raise TypeError(f"{source}: {name} has {values!r:.60} where it needs a list of token ids.")
    return list(map(int, ids))


def _mask(settings: Settings, ids: Iterable[int]) -> Bool[np.ndarray, " vocabulary"]:
    mask = np.zeros(settings.model.vocabulary, bool)
    mask[[token for token in ids if 0 <= token < len(mask)]] = True
    return mask


def _least_new_tokens(settings: Settings, lengths: Sequence[int]) -> list[int]:
    if settings.get("min_new_tokens", None) is not None:
        return settings.counts("min_new_tokens", 0)
    totals = settings.counts("min_length", 0)
    return [max(total - length, 0) for total, length in zip(totals, lengths, strict=True)]


def _ban(settings: Settings, tokens: Any, lengths: Sequence[int], steps: list[int]) -> Ban | None:
    if not (tokens.any() and any(steps)):
        return None
    until = [min(sum(pair), settings.model.context) for pair in zip(lengths, steps, strict=True)]
    return Ban(tokens, np.array(until, np.int32))  # type: ignore[arg-type]


def _penalties(settings: Settings) -> Penalties | None:
    repetition: Any = settings.floats("repetition_penalty", 1.0, _check_factor)
    presence: Any = settings.floats("presence_penalty", 0.0, _check_finite)
    frequency: Any = settings.floats("frequency_penalty", 0.0, _check_finite)
    used = (repetition != 1).any() or presence.any() or frequency.any()
    return Penalties(repetition, presence, frequency) if used else None


def _processor(settings: Settings) -> Processor | None:
    if (processor := settings.given.get("processor")) is None:
        return None
    if not callable(processor):
        raise TypeError(
            f"{settings.op}: processor={processor!r:.60} must be one function of tokens, length "
            "and logits."
        )
    return jax.tree_util.Partial(processor) if jax.tree_util.all_leaves([processor]) else processor
