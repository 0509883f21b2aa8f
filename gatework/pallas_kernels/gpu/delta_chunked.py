"""The gated delta rule on the tensor cores, in chunks of 64 tokens, for 16-bit inputs.

Two kernels. The first, parallel over chunks, builds the two 64 x 64 matrices that do not depend
on the state. The second walks the chunks with the transposed state in its accumulator
registers: every left operand then comes from registers, and no state goes to memory.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gatework.pallas_kernels.arrays import pad_last
from gatework.pallas_kernels.gpu.delta_recurrent import key_head
from gatework.pallas_kernels.gpu.hardware import Product, Ref, multiply
from gatework.pallas_kernels.gpu.registers import along, iota, load, options, swizzled

CHUNK = 64

_TILE = (CHUNK, CHUNK)
_WGMMA = plgpu.Layout.WGMMA
_STAGES = 3
# Rows of a chunk's gates. G is the running sum of g within the chunk.
_LOG2_G, _BETA, _FROM_START, _TO_END = range(4)


def _along(axis: int, ref: Ref) -> Float[Array, "64 64"]:
    """A tile that varies along `axis` as the 64 values in `ref` do."""
    return along(axis, load(ref, _WGMMA.reduce(1 - axis)), _TILE, _WGMMA)


def _gates(g: Float[Array, "B T H"], beta: Float[Array, "B T H"]) -> Float[Array, "B H N 4 64"]:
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
    apart = iota(_TILE, 0, _WGMMA) ^ iota(_TILE, 1, _WGMMA)
    inverse = jnp.where(apart == 0, 1.0, jnp.where(apart == 1, first, 0.0))
    for level in range(1, 6):
        half = inverse.astype(jnp.float16)
        inverse_smem[...] = half
        plgpu.commit_smem()
        (left,) = multiply(Product(half, minus_a))
        (corners,) = multiply(Product(left.astype(jnp.float16), inverse_smem))
        inverse = jnp.where(apart >> level == 1, corners, inverse)
    return inverse


def _chunk_matrices(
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
            columns = pl.ds(source * key_size, key_size)
            window = ref.at[row if ref.shape[0] > 1 else 0, tokens, columns]
            plgpu.copy_gmem_to_smem(window, smem, loaded)
        plgpu.copy_gmem_to_smem(gates_ref.at[row, head, chunk], gates_smem, loaded)
        plgpu.barrier_wait(loaded)

        overlaps, scores = multiply(
            Product(k_smem, k_smem, transpose_right=True),
            Product(q_smem, k_smem, transpose_right=True),
        )
        later_by = iota(_TILE, 0, _WGMMA) - iota(_TILE, 1, _WGMMA)
        exponent = _along(0, gates_smem.at[_LOG2_G]) - _along(1, gates_smem.at[_LOG2_G])
        decay = jnp.where(later_by >= 0, jnp.exp2(exponent), 0.0)
        out_smem[CHUNK:] = (scores * decay).astype(k.dtype)
        lower = jnp.where(later_by > 0, -_along(0, gates_smem.at[_BETA]) * overlaps * decay, 0.0)
        minus_a[...] = lower.astype(jnp.float16)
        out_smem[:CHUNK] = _invert(minus_a, inverse_smem, lower).astype(k.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_ref.at[row, head, chunk])
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        delta_matrices_kernel,
        out_type=jax.ShapeDtypeStruct((batch, heads, chunks, 2 * CHUNK, CHUNK), k.dtype),
        scratch_types=(
            swizzled((CHUNK, key_size), k.dtype),
            swizzled((CHUNK, key_size), k.dtype),
            plgpu.SMEM((4, CHUNK), jnp.float32),
            swizzled(_TILE, jnp.float16),
            swizzled(_TILE, jnp.float16),
            swizzled((2 * CHUNK, CHUNK), k.dtype),
            plgpu.Barrier(num_arrivals=3),
        ),
        grid=(batch, chunks, heads),
        grid_names=("batch", "chunk", "head"),
        compiler_params=options(approx_math=True),
    )(_join_heads(q), _join_heads(k), gates)


def _join_heads(x: Float[Array, "B T H D"]) -> Float[Array, "B T H*D"]:
    return x.reshape(*x.shape[:2], -1)


def _walk_chunks(
    q: Float[Array, "#B T Hk K"],
    k: Float[Array, "#B T Hk K"],
    v: Float[Array, "B T H V"],
    gates: Float[Array, "B H N 4 64"],
    matrices: Float[Array, "B H N 128 64"],
    state: Float[Array, "B H K V"],
    scale: float,
    tiled: bool,
    trace: bool,
) -> list[Array]:
    batch, heads, chunks = gates.shape[:3]
    key_heads, key_size = k.shape[2:]
    value_size, dtype = v.shape[3], v.dtype

    def delta_walk_kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, gates_ref, matrices_ref, state_ref = refs[:6]
        *trace_refs, out_ref, final_ref = refs[6:-7]
        kq_smem, v_smem, gates_smem, matrices_smem, out_smem, loaded, consumed = refs[-7:]
        row, head, group = (lax.axis_index(name) for name in ("batch", "head", "group"))
        # A block owns 64 of a head's values. One warpgroup computes; the other fetches.
        own_values = pl.ds(lax.axis_index("part") * CHUNK, CHUNK)
        value_columns = pl.ds(head * value_size + own_values.start, CHUNK)

        def fetch(chunk: Array) -> None:
            stage, tokens = (
                lax.rem(jnp.int32(chunk), jnp.int32(_STAGES)),
                pl.ds(chunk * CHUNK, CHUNK),
            )
            pl.when(chunk >= _STAGES)(lambda: plgpu.barrier_wait(consumed.at[stage]))
            columns = pl.ds(key_head(head, key_heads, heads, tiled) * key_size, key_size)
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=loaded.at[stage])
            for half, ref in enumerate((k_ref, q_ref)):
                window = ref.at[row if ref.shape[0] > 1 else 0, tokens, columns]
                copy(window, kq_smem.at[stage, pl.ds(half * CHUNK, CHUNK)])
            copy(v_ref.at[row, tokens, value_columns], v_smem.at[stage])
            copy(gates_ref.at[row, head, chunk], gates_smem.at[stage])
            copy(matrices_ref.at[row, head, chunk], matrices_smem.at[stage])

        def advance(chunk: Array, state: Float[Array, "64 K"]) -> Float[Array, "64 K"]:
            stage = lax.rem(jnp.int32(chunk), jnp.int32(_STAGES))
            gate, matrix = gates_smem.at[stage], matrices_smem.at[stage]
            if trace:
                trace_refs[0][row, chunk, head, own_values] = state
            plgpu.barrier_wait(loaded.at[stage])
            (read,) = multiply(Product(state.astype(dtype), kq_smem.at[stage], None, True))
            from_start = _along(1, gate.at[_FROM_START])
            values = plgpu.load(v_smem.at[stage].T, layout=_WGMMA).astype(jnp.float32)
            surprise = (values - read[:, :CHUNK] * from_start) * _along(1, gate.at[_BETA])
            (new_values,) = multiply(Product(surprise.astype(dtype), matrix.at[:CHUNK], None, True))
            at_end = (new_values * _along(1, gate.at[_TO_END])).astype(dtype)
            carried = read[:, CHUNK:] * from_start
            state, out = multiply(
                Product(at_end, kq_smem.at[stage, :CHUNK], state * gate[_FROM_START, CHUNK - 1]),
                Product(new_values.astype(dtype), matrix.at[CHUNK:], carried, True),
            )
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            outgoing = out_smem.at[chunk & 1]
            outgoing.T[...] = (new_values if trace else out * scale).astype(dtype)
            plgpu.commit_smem()
            pl.when(chunk + _STAGES < chunks)(lambda: plgpu.barrier_arrive(consumed.at[stage]))
            target = out_ref.at[row, pl.ds(chunk * CHUNK, CHUNK), value_columns]
            plgpu.copy_smem_to_gmem(outgoing, target)
            return state

        @pl.when(group == 0)
        def _() -> None:
            start = load(state_ref.at[row, head, own_values], _WGMMA)
            final_ref[row, head, own_values] = lax.fori_loop(0, chunks, advance, start)
            plgpu.wait_smem_to_gmem(0)

        @pl.when(group == 1)
        def _() -> None:
            pl.loop(0, chunks)(fetch)

    v, state = _join_heads(v), state.swapaxes(2, 3)
    out_type = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, state)]
    if trace:
        out_type.insert(0, jax.ShapeDtypeStruct((batch, chunks, *state.shape[1:]), jnp.float32))
    *traces, out, state = plgpu.kernel(
        delta_walk_kernel,
        out_type=out_type,
        scratch_types=(
            swizzled((_STAGES, 2 * CHUNK, key_size), dtype),
            swizzled((_STAGES, *_TILE), dtype),
            plgpu.SMEM((_STAGES, 4, CHUNK), jnp.float32),
            swizzled((_STAGES, 2 * CHUNK, CHUNK), dtype),
            swizzled((2, *_TILE), dtype),
            plgpu.Barrier(num_arrivals=5, num_barriers=_STAGES),
            plgpu.Barrier(num_barriers=_STAGES),
        ),
        grid=(batch, heads, value_size // CHUNK),
        grid_names=("batch", "head", "part"),
        num_threads=2,
        thread_name="group",
        compiler_params=options(),
    )(_join_heads(q), _join_heads(k), v, gates, matrices, state)
    out = out.reshape(batch, -1, heads, value_size)
    return [*(states.swapaxes(3, 4) for states in traces), out, state.swapaxes(2, 3)]


@functools.partial(jax.jit, static_argnames=("scale", "tiled", "trace"))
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
) -> tuple[Array, ...]:
    """Gives (out, state), or with `trace` (states before each chunk, new values, state).

    `g` must be finite.
    """
    _, length, _, value_size = v.shape
    unpadded = (..., slice(k.shape[3]), slice(value_size))
    q, k, v = (pad_last(x, CHUNK, 1, CHUNK) for x in (q, k, v))
    gates = _gates(pad_last(g, CHUNK, 1), pad_last(beta, CHUNK, 1))
    matrices = _chunk_matrices(q, k, gates, tiled)
    state = pad_last(state, CHUNK, CHUNK)
    *traces, out, state = _walk_chunks(q, k, v, gates, matrices, state, scale, tiled, trace)
    return (
        *(states[unpadded] for states in traces),
        out[:, :length, :, :value_size],
        state[unpadded],
    )
