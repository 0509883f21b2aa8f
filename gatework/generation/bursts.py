"""How many tokens one call of the decode program makes."""

import math

import jax

from gatework.formats.sizes import bytes_of
from gatework.layers import Decoder
from gatework.layers.weights import named_modules
from gatework.ops.backends import AMPERE

# XLA's time on the host to start a program grows with the model's arrays, and their kernels.
_HOST_SECONDS_FOR_AN_ARRAY = 13e-6
_BYTES_IN_A_SECOND = 2.8e12  # of weights, in the fastest steps
_LONGEST, _LONGEST_IN_A_BATCH = 10, 6  # where a row that has ended waits for the others


def burst_length(model: Decoder, rows: int = 1) -> int:
    """Enough steps to keep the device busy while the host starts the next call."""
    if AMPERE.why_absent():
        return 1
    starting = _HOST_SECONDS_FOR_AN_ARRAY * len(jax.tree.leaves(model))
    steps = math.ceil(starting * _BYTES_IN_A_SECOND / active_bytes(model))
    return min(steps, _LONGEST if rows == 1 else _LONGEST_IN_A_BATCH)


def active_bytes(model: Decoder) -> float:
    """Of the weights that one token reads."""
    unread: float = bytes_of(model.embed) if model.head else 0
    for layer in model.layers:
        if experts := getattr(layer.ffn, "experts", None):
            k = next(module.k for _, module in named_modules(layer.ffn) if hasattr(module, "k"))
            unread += bytes_of(experts) * (1 - k / experts.count)
    return bytes_of(model) - unread
