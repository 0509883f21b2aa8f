"""What a chunk of the gated delta rule needs that does not depend on the state."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float

from gatework.pallas_kernels.gpu import copies
from gatework.pallas_kernels.gpu.gated_delta.recurrent import key_head
from gatework.pallas_kernels.gpu.registers import Ref, along, iota, load, options, swizzled
from gatework.pallas_kernels.gpu.tensor_cores import Product, multiply

CHUNK = 64
TILE = (CHUNK, CHUNK)
# Rows of a chunk's gates. G is the running sum of g within the chunk.
LOG2_G, BETA, FROM_START, TO_END = range(4)

_WGMMA = plgpu.Layout.WGMMA


def tile_along(axis: int, ref: Ref) -> Float[Array, "64 64"]:
    """A tile that varies along `axis` as the 64 values in `ref` do."""
    return along(axis, load(ref, _WGMMA.reduce(1 - axis)), TILE, _WGMMA)


def below_diagonal() -> Bool[Array, "64 64"]:
    return iota(TILE, 0, _WGMMA) > iota(TILE, 1, _WGMMA)


def decay_between(gates: Ref) -> Float[Array, "64 64"]:
    """D: what is left at each row's token of what each column's token wrote."""
    exponent = tile_along(0, gates.at[LOG2_G]) - tile_along(1, gates.at[LOG2_G])
    return jnp.where(iota(TILE, 0, _WGMMA) >= iota(TILE, 1, _WGMMA), jnp.exp2(exponent), 0.0)


def gates_of(g: Float[Array, "B T H"], beta: Float[Array, "B T H"]) -> Float[Array, "B H N 4 64"]:
    batch, _, heads = g.shape
    g, beta = (x.transpose(0, 2, 1).reshape(batch, heads, -1, CHUNK) for x in (g, beta))
    running = jnp.cumsum(g, axis=-1)
    rows = running / math.log(2), beta, jnp.exp(running), jnp.exp(running[..., -1:] - running)
    return jnp.stack(rows, axis=-2)


def _invert(minus_a: Ref, inverse_smem: Ref, first: Array) -> Float[Array, "64 64"]:
    """(I + A)^-1 for strictly lower A, by doubling the size of the inverted diagonal blocks.

    Each level is an exact block inversion, where squaring A would overflow. It runs in
    float16, which has TF32's precision; the entries are of order 1 for any stable recurrence.
    """
    apart = iota(TILE, 0, _WGMMA) ^ iota(TILE, 1, _WGMMA)
    inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, first, 0.0))
    for level in range(1, 6):
        half = inverse.astype(jnp.float16)
        inverse_smem[...] = half
        copies.commit()
        (left,) = multiply(Product(half, minus_a))
        (corners,) = multiply(Product(left.astype(jnp.float16), inverse_smem))
        inverse = jnp.where(apart >> level == 1, corners, inverse)
    return inverse


def chunk_matrices(
    q: Float[Array, "#B T Hk K"],
    k: Float[Array, "#B T Hk K"],
    gates: Float[Array, "B H N 4 64"],
    tiled: bool,
) -> Float[Array, "B H N 128 64"]:
    """For each chunk, the inverse T above the decayed scores QK^T * D."""
    batch, heads, chunks = gates.shape[:3]
    key_heads, key_size = k.shape[2:]

    def delta_matrices_kernel(*refs: Ref) -> None:
        q_ref, k_ref, gates_ref, out_ref, *scratch = refs
        q_smem, k_smem, gates_smem, minus_a, inverse_smem, out_smem, loaded = scratch
        row, chunk, head = (lax.axis_index(name) for name in ("batch", "chunk", "head"))
        tokens, source = pl.ds(chunk * CHUNK, CHUNK), key_head(head, key_heads, heads, tiled)
        for ref, smem in (q_ref, q_smem), (k_ref, k_smem):
            copies.fetch(ref, head_window(ref, row, tokens, source, key_size), smem, loaded)
        copies.fetch(gates_ref, (row, head, chunk), gates_smem, loaded, plain=True)
        plgpu.barrier_wait(loaded)

        overlaps, scores = multiply(
            Product(k_smem, k_smem, transpose_right=True),
            Product(q_smem, k_smem, transpose_right=True),
        )
        decay = decay_between(gates_smem)
        out_smem[CHUNK:] = (scores * decay).astype(k.dtype)
        lower = jnp.where(
            below_diagonal(), -tile_along(0, gates_smem.at[BETA]) * overlaps * decay, 0.0
        )
        minus_a[...] = lower.astype(jnp.float16)
        out_smem[:CHUNK] = _invert(minus_a, inverse_smem, lower).astype(k.dtype)
        copies.send(out_smem, out_ref.at[row, head, chunk])
        copies.wait_until_sent()

    return plgpu.kernel(
        delta_matrices_kernel,
        out_type=jax.ShapeDtypeStruct((batch, heads, chunks, 2 * CHUNK, CHUNK), k.dtype),
        scratch_types=(
            swizzled((CHUNK, key_size), k.dtype),
            swizzled((CHUNK, key_size), k.dtype),
            plgpu.SMEM((4, CHUNK), jnp.float32),
            swizzled(TILE, jnp.float16),
            swizzled(TILE, jnp.float16),
            swizzled((2 * CHUNK, CHUNK), k.dtype),
            plgpu.Barrier(num_arrivals=3),
        ),
        grid=(batch, chunks, heads),
        grid_names=("batch", "chunk", "head"),
        compiler_params=options(approx_math=True),
    )(join_heads(q), join_heads(k), gates)


def head_window(ref: Ref, row: Array, tokens: pl.Slice, head: Array, size: int) -> tuple[Any, ...]:
    """One head's part of joined heads. A single row stands for all."""
    return row if ref.shape[0] > 1 else 0, tokens, pl.ds(head * size, size)


def join_heads(x: Float[Array, "B T H D"]) -> Float[Array, "B T H*D"]:
    return x.reshape(*x.shape[:2], -1)
