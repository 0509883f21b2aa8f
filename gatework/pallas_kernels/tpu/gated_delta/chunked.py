"""The gated delta rule in chunks. The grid walks the chunks, and the state stays in VMEM."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from gatework.pallas_kernels.arrays import pad_last
from gatework.pallas_kernels.launch import launcher
from gatework.pallas_kernels.tpu.tiles import LANES, Ref, iota, multiply, operand_dtype, options

# Value heads of one key head run together, to share its products and overlap their latencies.
_BLOCK_HEADS, _BLOCK_VALUES = 4, 2 * LANES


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
    chunk_size: int,
    trace: bool,
) -> tuple[Array, ...]:
    """Gives (out, state), or with `trace` (states before each chunk, new values, state).

    `g` must be finite.
    """
    batch, length, heads, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    chunks, group = pl.cdiv(length, chunk_size), heads // key_heads
    together, columns = math.gcd(group, _BLOCK_HEADS), min(value_size, _BLOCK_VALUES)
    dtype = operand_dtype(q.dtype, k.dtype, v.dtype)

    def regroup(x: Array, axis: int, runs: int) -> Array:
        """Turns tiled value heads into grouped ones, or back."""
        if not tiled:
            return x
        split = x.reshape(*x.shape[:axis], runs, -1, *x.shape[axis + 1 :])
        return split.swapaxes(axis, axis + 1).reshape(x.shape)

    def in_chunks(x: Float[Array, "B T H n"]) -> Float[Array, "B chunks H C n"]:
        x = pad_last(x, chunk_size, 1, 1)
        return x.reshape(len(x), chunks, chunk_size, *x.shape[2:]).swapaxes(2, 3)

    def delta_kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, gates_ref, start_ref, out_ref, state_ref, *states_ref = refs

        @pl.when(pl.program_id(3) == 0)
        def begin() -> None:
            state_ref[...] = start_ref[...]

        before = state_ref[...]
        out, new_values, state_ref[...] = _chunk(
            q_ref[...], k_ref[...], v_ref[...], gates_ref[...], before
        )
        out_ref[...] = (new_values if trace else scale * out).astype(dtype)
        if trace:
            states_ref[0][...] = before

    def of_key_head(x: Array) -> pl.BlockSpec:
        rows = len(x)
        return pl.BlockSpec(
            (None, None, None, chunk_size, key_size),
            lambda b, h, _, n: (b if rows > 1 else 0, n, lax.div(h, group // together), 0, 0),
        )

    def of_chunk(rows: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, together, rows, columns), lambda b, h, c, n: (b, n, h, 0, c)
        )

    gates_spec = pl.BlockSpec(
        (None, None, together, 2, chunk_size), lambda b, h, _, n: (b, n, h, 0, 0)
    )
    state_spec = pl.BlockSpec((None, together, key_size, columns), lambda b, h, c, _: (b, h, 0, c))
    values = in_chunks(regroup(v, 2, group).astype(dtype))
    gates = in_chunks(regroup(jnp.stack([g, beta], axis=-1), 2, group)).mT
    shapes = [
        jax.ShapeDtypeStruct(values.shape, dtype),
        jax.ShapeDtypeStruct(state.shape, jnp.float32),
        jax.ShapeDtypeStruct((batch, chunks, *state.shape[1:]), jnp.float32),
    ]
    out, state, *states = pl.pallas_call(
        delta_kernel,
        out_shape=shapes[: 2 + trace],
        grid=(batch, heads // together, pl.cdiv(value_size, columns), chunks),
        in_specs=[of_key_head(q), of_key_head(k), of_chunk(chunk_size), gates_spec, state_spec],
        out_specs=[of_chunk(chunk_size), state_spec, of_chunk(key_size)][: 2 + trace],
        compiler_params=options("parallel", "parallel", "parallel", "arbitrary"),
    )(*(in_chunks(x.astype(dtype)) for x in (q, k)), values, gates, regroup(state, 1, group))
    out = out.swapaxes(2, 3).reshape(batch, -1, heads, value_size)[:, :length].astype(v.dtype)
    return *(regroup(x, 2, key_heads) for x in (*states, out)), regroup(state, 1, key_heads)


def _chunk(
    q: Float[Array, "C K"],
    k: Float[Array, "C K"],
    v: Float[Array, "H C V"],
    gates: Float[Array, "H 2 C"],
    state: Float[Array, "H K V"],
) -> tuple[Float[Array, "H C V"], Float[Array, "H C V"], Float[Array, "H K V"]]:
    """The unscaled outputs, the values that the tokens write, and the next state."""
    heads, size, _ = v.shape
    row, column = (iota((heads, size, size), axis) for axis in (1, 2))
    g = gates[:, :1]

    def summed(chosen: Array, per_token: Array) -> Float[Array, "H C 1"]:
        return jnp.where(chosen, per_token, 0.0).sum(axis=2, keepdims=True)

    def times(subscripts: str, shared: Array, right: Array) -> Array:
        return multiply(subscripts, jnp.broadcast_to(shared, (heads, *k.shape)), right, k.dtype)

    # Each span of g is summed by itself: a difference of running sums loses the small terms.
    spans = _times(jnp.where(column <= row, g, 0.0), jnp.where(column < row, 1.0, 0.0))
    decay = jnp.where(column <= row, jnp.exp(spans), 0.0)
    from_start, to_end = jnp.exp(summed(column <= row, g)), jnp.exp(summed(column > row, g))
    beta = summed(column == row, gates[:, 1:])
    overlaps, scores = (multiply("ik,jk->ij", x, k, k.dtype) * decay for x in (k, q))

    recalled = from_start * times("hik,hkv->hiv", k, state)
    new_values = _times(_inverse(beta * overlaps), beta * (v.astype(jnp.float32) - recalled))
    out = from_start * times("hik,hkv->hiv", q, state)
    out += multiply("hij,hjv->hiv", scores, new_values, k.dtype)
    written = times("hik,hiv->hkv", k, to_end * new_values)
    return out, new_values, jnp.exp(g.sum(axis=2, keepdims=True)) * state + written


def _times(left: Array, right: Array) -> Array:
    return multiply("hij,hjk->hik", left, right)


def _inverse(matrix: Float[Array, "H C C"]) -> Float[Array, "H C C"]:
    """Inverts I + the strictly lower part, by doubling the size of the inverted diagonal blocks.

    Every intermediate is a part of the result. Powers of the matrix would overflow.
    """
    row, column = iota(matrix.shape, 1), iota(matrix.shape, 2)

    def joining(level: Array | int) -> Array:
        """The entries between two blocks of size 2**level that merge."""
        return jnp.where(((row ^ column) >> level == 1) & (column < row), matrix, 0.0)

    def merge(level: Array, inverse: Array) -> Array:
        return inverse - _times(_times(inverse, joining(level)), inverse)

    pairs = jnp.where(row == column, 1.0, -joining(0))
    return lax.fori_loop(1, (matrix.shape[1] - 1).bit_length(), merge, pairs)
