"""The log probabilities of a step's tokens."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.arrays import in_sorting_order

_FEWEST_TOP_TOKENS = 16  # every k up to this shares one program
_TILE = 128  # tokens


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
    # In the steps of `log_softmax`, so that these are the bits of `gw.log_probs`.
    peak = logits.max(axis=-1, keepdims=True)
    total = jnp.log(jnp.exp(logits - peak).sum(axis=-1, keepdims=True))
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=-1)
    best, places = likeliest(logits, k) if k else (logits[:, :0], tokens[:, None][:, :0])
    return Scores((chosen - peak - total)[:, 0], places, best - peak - total)


def likeliest(
    logits: Float[Array, "B vocabulary"], k: int
) -> tuple[Float[Array, "B k"], Int32[Array, "B k"]]:
    """`lax.top_k`, which is slow on a long row. The k best lie in the k tiles of best maxima."""
    batch, vocabulary = logits.shape
    if 2 * k * _TILE > vocabulary:
        return lax.top_k(logits, k)
    tiles = jnp.pad(logits, ((0, 0), (0, -vocabulary % _TILE)), constant_values=-jnp.inf)
    tiles = tiles.reshape(batch, -1, _TILE)
    chosen = jnp.sort(lax.top_k(tiles.max(axis=-1), k)[1])  # in order, so the lower id wins a tie
    best, places = lax.top_k(jnp.take_along_axis(tiles, chosen[..., None], 1).reshape(batch, -1), k)
    return best, jnp.take_along_axis(chosen, places // _TILE, 1) * _TILE + places % _TILE
