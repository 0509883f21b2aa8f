"""The gated delta rule on the tensor cores, in chunks of 64 tokens, for 16-bit inputs.

Two kernels. The first, parallel over chunks, builds the two 64 x 64 matrices that do not depend
on the state. The second walks the chunks, and no state goes to memory. A large batch has one
kernel for both: see `whole_heads`.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from gatework.pallas_kernels.arrays import pad_last
from gatework.pallas_kernels.gpu.gated_delta import whole_heads
from gatework.pallas_kernels.gpu.gated_delta.matrices import (
    BETA,
    CHUNK,
    FROM_START,
    TO_END,
    chunk_matrices,
    gates_of,
)
from gatework.pallas_kernels.gpu.gated_delta.walk import Chunk, walk
from gatework.pallas_kernels.gpu.tensor_cores import Product, multiply
from gatework.pallas_kernels.launch import launcher


def _new_values(chunk: Chunk, recalled: Float[Array, "64 64"]) -> Float[Array, "64 64"]:
    values = chunk.transposed_values()
    surprise = (values.astype(jnp.float32) - recalled * chunk.gate(FROM_START)) * chunk.gate(BETA)
    inverse = chunk.matrices.at[:CHUNK]
    return multiply(Product(surprise.astype(values.dtype), inverse, transpose_right=True))[0]


def _next_state(chunk: Chunk, state: Array, new_values: Array) -> Product:
    at_end = (new_values * chunk.gate(TO_END)).astype(chunk.values.dtype)
    decayed = state * chunk.gates[FROM_START, CHUNK - 1]
    return Product(at_end, chunk.keys_and_queries.at[:CHUNK], plus=decayed)


def _with_outputs(scale: float, chunk: Chunk, state: Array) -> tuple[Array, Array]:
    dtype = chunk.values.dtype
    (read,) = multiply(Product(state.astype(dtype), chunk.keys_and_queries, transpose_right=True))
    new_values = _new_values(chunk, read[:, :CHUNK])
    carried = read[:, CHUNK:] * chunk.gate(FROM_START)
    state, out = multiply(
        _next_state(chunk, state, new_values),
        Product(
            new_values.astype(dtype), chunk.matrices.at[CHUNK:], plus=carried, transpose_right=True
        ),
    )
    return state, out * scale


def with_new_values(chunk: Chunk, state: Array) -> tuple[Array, Array]:
    keys = chunk.keys_and_queries.at[:CHUNK]
    new_values = _new_values(
        chunk, *multiply(Product(state.astype(keys.dtype), keys, transpose_right=True))
    )
    return multiply(_next_state(chunk, state, new_values))[0], new_values


def in_whole_tiles(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array
) -> tuple[Array, ...]:
    """Gives q, k, v, the gates and the state."""
    q, k, v = (pad_last(x, CHUNK, 1, CHUNK) for x in (q, k, v))
    gates = gates_of(pad_last(g, CHUNK, 1), pad_last(beta, CHUNK, 1))
    return q, k, v, gates, pad_last(state, CHUNK, CHUNK)


@launcher(by_row=6)
def chunked(
    q: Float[Array, "#B T Hk K"],
    k: Float[Array, "#B T Hk K"],
    v: Float[Array, "B T Hv V"],
    g: Float[Array, "B T Hv"],
    beta: Float[Array, "B T Hv"],
    state: Float[Array, "B Hv K V"],
    *,
    scale: float,
    tiled: bool,
    trace: bool = False,
) -> tuple[tuple[Array, ...], Float[Array, "B Hv N 128 64"]]:
    """Gives the results, and the matrices, which the gradient uses again.

    The results are (out, state), or with `trace` (states before each chunk, new values, state).
    `g` must be finite.
    """
    _, length, _, value_size = v.shape
    unpadded = (..., slice(k.shape[3]), slice(value_size))
    step = with_new_values if trace else functools.partial(_with_outputs, scale)
    q, k, v, gates, state = in_whole_tiles(q, k, v, g, beta, state)
    matrices, keep = chunk_matrices(q, k, gates, tiled), "float32" if trace else None
    if whole_heads.suits(v) and not trace:  # XLA then drops `matrices`, unless a gradient follows
        states = None
        out, state = whole_heads.walk_whole_heads(step, q, k, v, gates, state, tiled=tiled)
    else:
        out, state, states = walk(step, q, k, v, gates, matrices, state, tiled=tiled, keep=keep)
    results = out[:, :length, :, :value_size], state[unpadded]
    return results if states is None else (states.swapaxes(3, 4)[unpadded], *results), matrices
