"""The gradient of the gated delta rule on the tensor cores, for bfloat16 inputs.

Within a chunk, with S the state before it, T its inverse, P its decayed scores, and c and e the
decays from its start and to its end:

    B = beta (V - c K S)    U = T B    out = scale (c Q S + P U)    S' = c[-1] S + (e K)^T U

One walk forwards gives each S and U again, and one backwards each dS' and dB. The rest is
parallel over chunks.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Float

from gatework.pallas_kernels.arrays import pad_last, round_up
from gatework.pallas_kernels.gpu import copies
from gatework.pallas_kernels.gpu.gated_delta.chunked import chunked, in_whole_tiles, with_new_values
from gatework.pallas_kernels.gpu.gated_delta.matrices import (
    BETA,
    CHUNK,
    FROM_START,
    TILE,
    TO_END,
    below_diagonal,
    decay_between,
    head_window,
    join_heads,
    tile_along,
)
from gatework.pallas_kernels.gpu.gated_delta.one_token import key_head
from gatework.pallas_kernels.gpu.gated_delta.walk import Chunk, Walked, walk
from gatework.pallas_kernels.gpu.hardware import kernel, shared_bytes, size_of
from gatework.pallas_kernels.gpu.registers import Ref, along, load, options, store, swizzled
from gatework.pallas_kernels.gpu.tensor_cores import Product, multiply
from gatework.pallas_kernels.launch import launcher

_WGMMA = plgpu.Layout.WGMMA
# Rows of a chunk's sums. All but the first are terms of dg. A token's g is a factor of every decay
# that starts before the token and ends at or after it.
_D_BETA, _ENDING, _STARTING, _UNTIL_END, _THROUGH = _SUMS = range(5)


def _step_back(scale: float, chunk: Chunk, d_state: Array) -> tuple[Array, Array]:
    keys, queries = chunk.keys_and_queries.at[:CHUNK], chunk.keys_and_queries.at[CHUNK:]
    d_out, dtype, inverse = chunk.transposed_values(), keys.dtype, chunk.matrices.at[:CHUNK]
    by_state, by_outputs = multiply(
        Product(d_state.astype(dtype), keys, transpose_right=True),
        Product(d_out, chunk.matrices.at[CHUNK:]),
    )
    d_new = by_state * chunk.gate(TO_END) + by_outputs * scale
    # The product with the inverse cancels, so d_new goes as two bfloat16 pieces.
    coarse = d_new.astype(dtype)
    fine = (d_new - coarse.astype(jnp.float32)).astype(dtype)
    from_start, decayed = chunk.gate(FROM_START), d_state * chunk.gates[FROM_START, CHUNK - 1]
    read = (d_out.astype(jnp.float32) * from_start * scale).astype(dtype)
    *pieces, d_state = multiply(
        Product(coarse, inverse), Product(fine, inverse), Product(read, queries, plus=decayed)
    )
    d_surprise = pieces[0] + pieces[1]
    recalled = (d_surprise * from_start * -chunk.gate(BETA)).astype(dtype)
    return multiply(Product(recalled, keys, plus=d_state))[0], d_surprise


def _buffers(key_size: int, value_size: int, dtype: DTypeLike) -> tuple[Any, ...]:
    return (
        [swizzled((CHUNK, key_size), dtype)] * 2,
        [swizzled((CHUNK, value_size), dtype)] * 4,
        [swizzled((value_size, key_size), dtype)] * 2,
        plgpu.SMEM((4, CHUNK), jnp.float32),
        swizzled((2, *TILE), dtype),
    )


def has_room(k: Array, v: Array) -> bool:
    """Whether this GPU's shared memory holds a chunk and two states."""
    key_size, value_size = (round_up(x.shape[-1], CHUNK) for x in (k, v))
    return size_of(_buffers(key_size, value_size, v.dtype)) <= shared_bytes()


def _chunk_gradients(
    q: Float[Array, "#B T Hk K"],
    k: Float[Array, "#B T Hk K"],
    v: Float[Array, "B T H V"],
    d_out: Float[Array, "B T H V"],
    gates: Float[Array, "B H N 4 64"],
    forwards: Walked,
    backwards: Walked,
    scale: float,
    tiled: bool,
) -> list[Array]:
    """dq and dk for each value head, dv, and the sums [B, H, N, 5, 64]."""
    batch, heads, chunks = gates.shape[:3]
    (key_heads, key_size), value_size, dtype = k.shape[2:], v.shape[3], v.dtype

    def delta_gradients_kernel(*refs: Ref) -> None:
        key_refs, value_refs, state_refs, gates_ref, *results, sums_ref = refs[:8]
        key_smem, value_smem, state_smem, gate, tiles, loaded, states_loaded = refs[8:]
        row, chunk, head = (lax.axis_index(name) for name in ("batch", "chunk", "head"))
        tokens, sums = pl.ds(chunk * CHUNK, CHUNK), sums_ref.at[row, head, chunk]

        source = key_head(head, key_heads, heads, tiled)
        for ref, smem in zip(key_refs, key_smem, strict=True):
            copies.fetch(ref, head_window(ref, row, tokens, source, key_size), smem, loaded)
        for ref, smem in zip(value_refs, value_smem, strict=True):
            copies.fetch(ref, head_window(ref, row, tokens, head, value_size), smem, loaded)
        copies.fetch(gates_ref, (row, head, chunk), gate, loaded, plain=True)
        for ref, smem in zip(state_refs, state_smem, strict=True):
            copies.fetch(ref, (row, chunk, head), smem, states_loaded)
        (queries, keys), (values, d_out, new, d_surprise) = key_smem, value_smem
        state, d_state = state_smem

        def wide(ref: Ref) -> Array:
            return plgpu.load(ref, layout=_WGMMA).astype(jnp.float32)

        def gated(row: int, x: Array) -> Array:
            return x * along(0, load(gate.at[row], _WGMMA.reduce(1)), x.shape, _WGMMA)

        def send(value: Array, buffer: Ref, target: Ref) -> None:
            buffer[...] = value.astype(dtype)
            copies.send(buffer, target.at[head_window(target, row, tokens, head, value.shape[1])])

        plgpu.barrier_wait(loaded)
        d_beta = (wide(d_surprise) * wide(values)).sum(axis=1)
        send(gated(BETA, wide(d_surprise)), values, results[2])

        d_scores, d_overlaps, scores, overlaps = multiply(
            *(Product(left, new, transpose_right=True) for left in (d_out, d_surprise)),
            *(Product(left, keys, transpose_right=True) for left in (queries, keys)),
        )
        decay = decay_between(gate)
        d_scores *= decay * scale
        d_overlaps = jnp.where(below_diagonal(), -d_overlaps * decay, 0.0)
        d_beta += (d_overlaps * overlaps).sum(axis=1)
        d_overlaps *= tile_along(0, gate.at[BETA])
        d_decay = jnp.where(below_diagonal(), d_scores * scores, 0.0) + d_overlaps * overlaps
        ending = d_decay.sum(axis=1)
        store(sums.at[_STARTING], d_decay.sum(axis=0))
        tiles[0], tiles[1] = d_scores.astype(dtype), d_overlaps.astype(dtype)
        copies.commit()

        plgpu.barrier_wait(states_loaded)
        by_recall, by_state = multiply(Product(d_surprise, state), Product(new, d_state))
        by_recall, by_state = gated(FROM_START, by_recall), gated(TO_END, by_state)
        recalled = (by_recall * wide(keys)).sum(axis=1)
        store(sums.at[_D_BETA], d_beta - recalled)
        ending -= recalled * load(gate.at[BETA], _WGMMA.reduce(1))
        store(sums.at[_UNTIL_END], (by_state * wide(keys)).sum(axis=1))
        across = [plgpu.load(tiles.at[index].T, layout=_WGMMA) for index in range(2)]
        (d_k,) = multiply(Product(across[0], queries, plus=by_state - gated(BETA, by_recall)))
        both_ways = across[1] + plgpu.load(tiles.at[1], layout=_WGMMA)  # they do not overlap
        d_k, by_read = multiply(Product(both_ways, keys, plus=d_k), Product(d_out, state))
        by_read = gated(FROM_START, by_read) * scale
        store(sums.at[_ENDING], ending + (by_read * wide(queries)).sum(axis=1))
        send(d_k, queries, results[1])
        send(multiply(Product(tiles.at[0], keys, plus=by_read))[0], keys, results[0])

        parts = (pl.ds(first, CHUNK) for first in range(0, value_size, CHUNK))
        through = sum((wide(state.at[part]) * wide(d_state.at[part])).sum(axis=1) for part in parts)
        store(sums.at[_THROUGH], through * gate[FROM_START, CHUNK - 1])
        copies.wait_until_sent()

    sizes = key_size, key_size, value_size
    return kernel(
        delta_gradients_kernel,
        out_type=[
            *(jax.ShapeDtypeStruct((batch, chunks * CHUNK, heads * n), dtype) for n in sizes),
            jax.ShapeDtypeStruct((batch, heads, chunks, len(_SUMS), CHUNK), jnp.float32),
        ],
        scratch_types=(
            *_buffers(key_size, value_size, dtype),
            plgpu.Barrier(num_arrivals=7),
            plgpu.Barrier(num_arrivals=2),
        ),
        grid=(batch, chunks, heads),
        grid_names=("batch", "chunk", "head"),
        compiler_params=options(approx_math=True),
    )(
        [join_heads(x) for x in (q, k)],
        [join_heads(x) for x in (v, d_out, forwards.out, backwards.out)],
        [forwards.chunk_states, backwards.chunk_states],
        gates,
    )


@launcher(by_row=4)
def _gradients(
    arrays: tuple[Array, ...],
    matrices: Float[Array, "B Hv N 128 64"],
    d_out: Float[Array, "B T Hv V"],
    d_state: Float[Array, "B Hv K V"],
    *,
    scale: float,
    tiled: bool,
) -> tuple[Array, ...]:
    """One for each of `arrays`: q, k, v, g, beta and the state, as `chunked` takes them.

    Rows that share q or k each get their own part of its gradient.
    """
    q, k, v, gates, state = in_whole_tiles(*arrays)
    d_out, d_state = pad_last(d_out, CHUNK, 1, CHUNK), pad_last(d_state, CHUNK, CHUNK)
    along_chunks = functools.partial(walk, tiled=tiled, keep=v.dtype.name)
    forwards = along_chunks(with_new_values, q, k, v, gates, matrices, state)
    step = functools.partial(_step_back, scale)
    backwards = along_chunks(step, q, k, d_out, gates, matrices, d_state, backwards=True)
    d_q, d_k, d_v, sums = _chunk_gradients(q, k, v, d_out, gates, forwards, backwards, scale, tiled)

    def shared(gradient: Array, like: Array) -> Array:
        *_, key_heads, size = like.shape
        groups = (-1, key_heads) if tiled else (key_heads, -1)
        gradient = gradient.reshape(*v.shape[:2], *groups, size)
        return gradient.sum(2 if tiled else 3, jnp.float32).astype(like.dtype)

    d_beta, ending, starting, until_end, through = jnp.unstack(sums, axis=3)
    # Two running sums in one. XLA fails to compile some fusions of a pair of `cumsum`.
    at_or_after = jnp.tri(CHUNK, dtype=bool)
    terms = jnp.where(at_or_after, (ending - starting)[..., None], until_end[..., None])
    d_g = terms.sum(axis=3) + through.sum(axis=3, keepdims=True)
    d_g, d_beta = (x.reshape(*x.shape[:2], -1).swapaxes(1, 2) for x in (d_g, d_beta))
    padded = shared(d_q, q), shared(d_k, k), d_v.reshape(v.shape), d_g, d_beta, backwards.state
    return tuple(x[:, *map(slice, y.shape[1:])] for x, y in zip(padded, arrays, strict=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def differentiable(scale: float, tiled: bool, *arrays: Array) -> tuple[Array, ...]:
    """`chunked`'s results, with this gradient."""
    return _forward(scale, tiled, *arrays)[0]


def _forward(scale: float, tiled: bool, *arrays: Array) -> tuple[tuple[Array, ...], Any]:
    results, matrices = chunked(*arrays, scale=scale, tiled=tiled)
    return results, (arrays, matrices)


def _backward(scale: float, tiled: bool, saved: Any, cotangents: Any) -> tuple[Array, ...]:
    pairs = zip(_gradients(*saved, *cotangents, scale=scale, tiled=tiled), saved[0], strict=True)
    return tuple(d if len(d) == len(x) else d.sum(axis=0, keepdims=True) for d, x in pairs)


differentiable.defvjp(_forward, _backward)
