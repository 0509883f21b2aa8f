"""A call's sampling settings, from its arguments and the checkpoint's defaults."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int32, UInt32

from gatework.generation.options import Settings
from gatework.ops import checks
from gatework.ops.sample import check_setting

# The values that published checkpoints ask for each get the fastest decode step, of their own.
_USUAL_TOP_K = (0, 20, 40, 50, 64)
# Any other is traced, and cuts this many best tokens or the whole row, so programs stay few.
_CANDIDATES = 256


class Draws(NamedTuple):
    """The settings that are traced, so that a new value compiles nothing."""

    keys: UInt32[np.ndarray, "B 2"]
    temperature: Float[np.ndarray, " B"]
    top_p: Float[np.ndarray, " B"]
    min_p: Float[np.ndarray, " B"]
    top_k: Int32[np.ndarray, " B"] | None


def resolve(settings: Settings, n: int = 1) -> tuple[Draws | None, int]:
    """Each sample's traced settings (None for greedy decoding), and the most tokens to keep."""
    batch, vocabulary = settings.batch, settings.model.vocabulary
    samples = settings.get("do_sample", False)
    checks.one_of(settings.source("do_sample"), "do_sample", samples, (False, True))
    # As in transformers a checkpoint is greedy unless it says otherwise, but a cut asks to sample.
    samples = samples or settings.given.keys() & {"temperature", "top_k", "top_p", "min_p"}
    temperature = settings.floats("temperature", 1.0, check_setting) if samples else np.zeros(batch)
    draws = Draws(
        _keys(settings.op, settings.given.get("seed"), batch, n),
        temperature.repeat(n),
        settings.floats("top_p", 1.0, check_setting).repeat(n),
        settings.floats("min_p", 0.0, check_setting).repeat(n),
        None,
    )
    top_k = checks.count(settings.source("top_k"), "top_k", settings.get("top_k", 0), minimum=0)
    if not draws.temperature.any():
        return None, 0
    if top_k >= vocabulary:
        return draws, 0
    if top_k in _USUAL_TOP_K:
        return draws, top_k
    most = min(_CANDIDATES, vocabulary) if top_k <= _CANDIDATES else vocabulary
    return draws._replace(top_k=np.full(batch * n, top_k, np.int32)), most


def _keys(op: str, seed: Any, batch: int, n: int) -> UInt32[np.ndarray, "B 2"]:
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
    # A prompt's first sample is the one that it gives without `n`.
    paths = [(one, [row, sample] if sample else [row]) for one, row in seeds for sample in range(n)]
    return np.array(
        [np.random.SeedSequence(one, spawn_key=p).generate_state(2) for one, p in paths]
    )
