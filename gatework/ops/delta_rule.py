"""The gated delta rule in plain JAX: one token, and chunks of tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def for_value_heads(x: Array, value_heads: int, tiled: bool) -> Array:
    repeats = value_heads // x.shape[-2]
    return jnp.tile(x, (repeats, 1)) if tiled else jnp.repeat(x, repeats, axis=-2)


def step(
    q: Float[Array, "#B Hk K"],
    k: Float[Array, "#B Hk K"],
    v: Float[Array, "B Hv V"],
    g: Float[Array, "B Hv"],
    beta: Float[Array, "B Hv"],
    state: Float[Array, "B Hv K V"],
    *,
    scale: float,
    tiled: bool,
) -> tuple[Float[Array, "B Hv V"], Float[Array, "B Hv K V"]]:
    q, k = (for_value_heads(x.astype(state.dtype), v.shape[1], tiled)[..., None] for x in (q, k))
    state = state * jnp.exp(g)[..., None, None]
    new_value = beta[..., None] * (v.astype(state.dtype) - (k * state).sum(axis=-2))
    state = state + k * new_value[..., None, :]
    return (scale * (q * state).sum(axis=-2)).astype(v.dtype), state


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
    chunks, dtype = (length + chunk_size - 1) // chunk_size, v.dtype
    if length == 0:  # `lax.scan` refuses no steps under `jax.disable_jit`
        return (state[:, None][:, :0], v, state) if trace else (v, state)
    # 16-bit operands are held in float32 here; TF32 products are finer than they are.
    precision = "highest" if jnp.float32 in (q.dtype, k.dtype, dtype) else "high"

    def in_chunks(x: Array) -> Float[Array, "N B H C ..."]:
        x = jnp.broadcast_to(x.astype(state.dtype), (batch, *x.shape[1:]))
        x = jnp.pad(x, [(0, 0), (0, chunks * chunk_size - length)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(batch, chunks, chunk_size, *x.shape[2:]), (1, 2), (0, 3))

    def dot(a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=precision)

    q, k = (in_chunks(for_value_heads(x, heads, tiled)) for x in (q, k))
    v, g, beta = in_chunks(v), in_chunks(g), in_chunks(beta)[..., None]
    # Each span of g is summed by itself: a difference of running sums loses the small terms.
    lower = jnp.tri(chunk_size, dtype=state.dtype)
    spans = jnp.matmul(lower * g[..., None, :], jnp.tril(lower, -1), precision="highest")
    decay = jnp.exp(spans) * lower
    from_start = jnp.exp(spans[..., :1] + g[..., :1, None])

    inverse = jax.scipy.linalg.solve_triangular(
        beta * dot(k, k.mT) * decay,
        jnp.broadcast_to(jnp.eye(chunk_size, dtype=state.dtype), decay.shape),
        lower=True,
        unit_diagonal=True,
    )
    u, w = dot(inverse, beta * v), dot(inverse, beta * from_start * k)
    keys_at_end = k.mT * decay[..., -1:, :]

    def advance(state: Array, chunk: Any) -> tuple[Array, Any]:
        u, w, keys_at_end, chunk_decay = chunk
        new_values = u - dot(w, state)
        return chunk_decay * state + dot(keys_at_end, new_values), (state, new_values)

    per_chunk = u, w, keys_at_end, from_start[..., -1:, :]
    # Under shard_map the carry must vary over the same devices as the chunks.
    state += jnp.zeros_like(u, shape=())
    scanned: Any = lax.scan(advance, state, per_chunk)
    state, (states, new_values) = scanned

    def in_tokens(x: Array) -> Float[Array, "B T Hv V"]:
        x = jnp.moveaxis(x, (0, 3), (1, 2)).reshape(batch, chunks * chunk_size, heads, value_size)
        return lax.slice_in_dim(x, 0, length, axis=1).astype(dtype)

    if trace:
        return states.swapaxes(0, 1), in_tokens(new_values), state
    out = dot(from_start * q, states) + dot(dot(q, k.mT) * decay, new_values)
    return in_tokens(scale * out), state
