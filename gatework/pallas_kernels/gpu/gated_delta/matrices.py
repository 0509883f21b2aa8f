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
from gatework.pallas_kernels.gpu.gated_delta.inverse import inverse_of_identity_less
from gatework.pallas_kernels.gpu.gated_delta.one_token import key_head
from gatework.pallas_kernels.gpu.hardware import kernel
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


def make_matrices(q: Ref, k: Ref, gates: Ref, scratch: Ref, out: Ref) -> None:
    """The inverse T above the decayed scores QK^T * D, from and to shared memory."""
    overlaps, scores = multiply(
        Product(k, k, transpose_right=True), Product(q, k, transpose_right=True)
    )
    decay = decay_between(gates)
    out[CHUNK:] = (scores * decay).astype(out.dtype)
    scratch[...] = (-tile_along(0, gates.at[BETA]) * overlaps * decay).astype(scratch.dtype)
    out[:CHUNK] = inverse_of_identity_less(scratch).astype(out.dtype)


def scratch_of_matrices() -> Ref:
    return swizzled(TILE, jnp.float16)


def chunk_matrices(
    q: Float[Array, "#B T Hk K"],
    k: Float[Array, "#B T Hk K"],
    gates: Float[Array, "B H N 4 64"],
    tiled: bool,
) -> Float[Array, "B H N 128 64"]:
    """`make_matrices` for all chunks side by side."""
    batch, heads, chunks = gates.shape[:3]
    key_heads, key_size = k.shape[2:]

    def delta_matrices_kernel(*refs: Ref) -> None:
        q_ref, k_ref, gates_ref, out_ref, *scratch = refs
        q_smem, k_smem, gates_smem, working, out_smem, loaded = scratch
        row, chunk, head = (lax.axis_index(name) for name in ("batch", "chunk", "head"))
        tokens, source = pl.ds(chunk * CHUNK, CHUNK), key_head(head, key_heads, heads, tiled)
        for ref, smem in (q_ref, q_smem), (k_ref, k_smem):
            copies.fetch(ref, head_window(ref, row, tokens, source, key_size), smem, loaded)
        copies.fetch(gates_ref, (row, head, chunk), gates_smem, loaded, plain=True)
        plgpu.barrier_wait(loaded)
        make_matrices(q_smem, k_smem, gates_smem, working, out_smem)
        copies.send(out_smem, out_ref.at[row, head, chunk])
        copies.wait_until_sent()

    return kernel(
        delta_matrices_kernel,
        out_type=jax.ShapeDtypeStruct((batch, heads, chunks, 2 * CHUNK, CHUNK), k.dtype),
        scratch_types=(
            swizzled((CHUNK, key_size), k.dtype),
            swizzled((CHUNK, key_size), k.dtype),
            plgpu.SMEM((4, CHUNK), jnp.float32),
            scratch_of_matrices(),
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
