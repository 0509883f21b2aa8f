"""The log probabilities of a step's tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.arrays import in_sorting_order

_FEWEST_TOP_TOKENS = 16  # every k up to this shares one program


class Scores(NamedTuple):
    logprobs: Float[Array, "*rows"]
    top_tokens: Int32[Array, "*rows k"]
    top_logprobs: Float[Array, "*rows k"]


def blank_scores(rows: int, k: int, vocabulary: int) -> Scores:
    """Memory for a step's scores. Its width is a power of two, so that programs stay few."""
    width = k and min(max(_FEWEST_TOP_TOKENS, 1 << (k - 1).bit_length()), vocabulary)
    shapes = ((rows,), np.float32), ((rows, width), np.int32), ((rows, width), np.float32)
    arrays: list[Any] = [np.zeros(*each) for each in shapes]
    return Scores(*arrays)


def scored(k: int, logits: Float[Array, "B vocabulary"], tokens: Int32[Array, " B"]) -> Scores:
    logits = in_sorting_order(logits)  # NaN counts as -inf, as it does for the sampler
    total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=-1)
    best, places = lax.top_k(logits, k) if k else (logits[:, :0], tokens[:, None][:, :0])
    return Scores((chosen - total)[:, 0], places, best - total)
