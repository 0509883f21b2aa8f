"""A call's sampling settings, from its arguments and the checkpoint's defaults."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from jaxtyping import Float, Int32, UInt32

from gatework.generation import defaults
from gatework.layers import Decoder
from gatework.ops import checks
from gatework.ops.sample import check_setting

# The values that published checkpoints ask for each get the fastest decode step, of their own.
_USUAL_TOP_K = (0, 20, 40, 50, 64)
# Any other is traced, and cuts this many best tokens or the whole row, so programs stay few.
_CANDIDATES = 256


class Options(TypedDict, total=False):
    """The keywords that `generate`, `stream` and `generate_tokens` share. None is the default."""

    max_new_tokens: int | None
    temperature: float | Sequence[float] | None
    top_k: int | None
    top_p: float | Sequence[float] | None
    min_p: float | Sequence[float] | None
    seed: int | Sequence[int] | None


class Draws(NamedTuple):
    """The settings that are traced, so that a new value compiles nothing."""

    keys: UInt32[np.ndarray, "B 2"]
    temperature: Float[np.ndarray, " B"]
    top_p: Float[np.ndarray, " B"]
    min_p: Float[np.ndarray, " B"]
    top_k: Int32[np.ndarray, " B"] | None


def resolve(op: str, model: Decoder, batch: int, options: Options) -> tuple[Draws | None, int]:
    """The traced settings, which are None for greedy decoding, and the most tokens to keep."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"{op}: unknown keyword {min(unknown)!r}; see {list(Options.__annotations__)}."
        )
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    stored = defaults.stored(model)
    checks.one_of(f"{op}: {defaults.FILE}", "do_sample", stored.get("do_sample", 0), (False, True))
    # As in transformers a checkpoint is greedy unless it says otherwise, but a cut asks to sample.
    if not stored.get("do_sample") and not given.keys() & {"top_k", "top_p", "min_p"}:
        stored["temperature"] = 0.0
    settings = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | stored | given

    def source(name: str) -> str:
        return op if name in given else f"{op}: {defaults.FILE}"

    def per_row(name: str) -> np.ndarray:
        check_setting(source(name), name, settings[name])
        values = np.asarray(settings[name], np.float32)
        if values.ndim:
            checks.shape(op, name, values, (batch,), "one value, or one for each prompt")
        return np.full(batch, values)

    keys = _keys(op, given.get("seed"), batch)
    draws = Draws(keys, per_row("temperature"), per_row("top_p"), per_row("min_p"), None)
    top_k = checks.count(source("top_k"), "top_k", settings["top_k"], minimum=0)
    if not draws.temperature.any():
        return None, 0
    if top_k >= model.vocabulary:
        return draws, 0
    if top_k in _USUAL_TOP_K:
        return draws, top_k
    most = min(_CANDIDATES, model.vocabulary) if top_k <= _CANDIDATES else model.vocabulary
    return draws._replace(top_k=np.full(batch, top_k, np.int32)), most


def _keys(op: str, seed: Any, batch: int) -> UInt32[np.ndarray, "B 2"]:
    """A prompt's own seed gives the same stream wherever the prompt stands in a batch."""
    if seed is None:
        seed = np.random.SeedSequence().entropy
    if isinstance(seed, numbers.Number) or not np.ndim(seed):
        streams = [(seed, row) for row in range(batch)]
    elif len(seed) == batch:
        streams = [(one, 0) for one in np.asarray(seed).tolist()]
    else:
        raise ValueError(f"{op}: seed has {len(seed)} entries for {batch} prompts.")
    seeds = [(checks.count(op, "seed", one, minimum=0), row) for one, row in streams]
    return np.stack(
        [np.random.SeedSequence(one, spawn_key=[row]).generate_state(2) for one, row in seeds]
    )
