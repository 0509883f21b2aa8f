"""Walks the chunks of the gated delta rule, forwards or backwards.

The transposed state stays in the accumulator registers, so every left operand comes from
registers. A block owns 64 of a head's values: one warpgroup computes, and the other fetches.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Float

from gatework.pallas_kernels.gpu.gated_delta.matrices import CHUNK, TILE, join_heads, tile_along
from gatework.pallas_kernels.gpu.gated_delta.recurrent import key_head
from gatework.pallas_kernels.gpu.registers import Ref, load, options, swizzled

_WGMMA = plgpu.Layout.WGMMA
_STAGES = 3  # chunks in flight


class Chunk(NamedTuple):
    """One chunk's operands, in shared memory."""

    keys_and_queries: Ref  # [128, K]
    values: Ref
    gates: Ref
    matrices: Ref  # the inverse above the decayed scores

    def gate(self, row: int) -> Float[Array, "64 64"]:
        return tile_along(1, self.gates.at[row])

    def transposed_values(self) -> Float[Array, "64 64"]:
        return plgpu.load(self.values.T, layout=_WGMMA)


# Gives the next state, and a result for each of the chunk's tokens. Both have a row for each value.
type Step = Callable[[Chunk, Float[Array, "64 K"]], tuple[Array, Float[Array, "64 64"]]]


class Walked(NamedTuple):
    out: Float[Array, "B T H V"]
    state: Float[Array, "B H K V"]
    chunk_states: Float[Array, "B N H V K"] | None  # transposed, as each chunk began


def walk(
    step: Step,
    q: Float[Array, "#B T Hk K"],
    k: Float[Array, "#B T Hk K"],
    v: Float[Array, "B T H V"],
    gates: Float[Array, "B H N 4 64"],
    matrices: Float[Array, "B H N 128 64"],
    state: Float[Array, "B H K V"],
    *,
    tiled: bool,
    backwards: bool = False,
    keep: DTypeLike | None = None,
) -> Walked:
    """With `keep`, states are also written out, in that dtype."""
    batch, heads, chunks = gates.shape[:3]
    key_heads, key_size = k.shape[2:]
    value_size, dtype = v.shape[3], v.dtype

    def delta_walk_kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, gates_ref, matrices_ref, state_ref, out_ref, final_ref = refs[:8]
        *kept_ref, rings, out_smem, kept_smem, loaded, consumed = refs[8:]
        row, head, group = (lax.axis_index(name) for name in ("batch", "head", "group"))
        own_values = pl.ds(lax.axis_index("part") * CHUNK, CHUNK)
        value_columns = pl.ds(head * value_size + own_values.start, CHUNK)

        def place(turn: Array) -> tuple[Array, Array, Chunk]:
            stage = lax.rem(jnp.int32(turn), jnp.int32(_STAGES))
            chunk = chunks - 1 - turn if backwards else turn
            return chunk, stage, Chunk(*(ring.at[stage] for ring in rings))

        def fetch(turn: Array) -> None:
            chunk, stage, buffers = place(turn)
            tokens = pl.ds(chunk * CHUNK, CHUNK)
            pl.when(turn >= _STAGES)(lambda: plgpu.barrier_wait(consumed.at[stage]))
            columns = pl.ds(key_head(head, key_heads, heads, tiled) * key_size, key_size)
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=loaded.at[stage])
            for half, ref in enumerate((k_ref, q_ref)):
                window = ref.at[row if ref.shape[0] > 1 else 0, tokens, columns]
                copy(window, buffers.keys_and_queries.at[pl.ds(half * CHUNK, CHUNK)])
            copy(v_ref.at[row, tokens, value_columns], buffers.values)
            copy(gates_ref.at[row, head, chunk], buffers.gates)
            copy(matrices_ref.at[row, head, chunk], buffers.matrices)

        def send(value: Array, buffer: Ref, target: Ref, transpose: bool = False) -> None:
            # Two buffers alternate, so one store may stay in flight.
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            (buffer.T if transpose else buffer)[...] = value.astype(buffer.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, target)

        def advance(turn: Array, state: Float[Array, "64 K"]) -> Float[Array, "64 K"]:
            chunk, stage, buffers = place(turn)
            if keep:
                send(state, kept_smem, kept_ref[0].at[row, chunk, head, own_values])
            plgpu.barrier_wait(loaded.at[stage])
            state, out = step(buffers, state)
            target = out_ref.at[row, pl.ds(chunk * CHUNK, CHUNK), value_columns]
            send(out, out_smem.at[0 if keep else turn & 1], target, transpose=True)
            pl.when(turn + _STAGES < chunks)(lambda: plgpu.barrier_arrive(consumed.at[stage]))
            return state

        @pl.when(group == 0)
        def _() -> None:
            start = load(state_ref.at[row, head, own_values], _WGMMA)
            final_ref[row, head, own_values] = lax.fori_loop(0, chunks, advance, start)
            plgpu.wait_smem_to_gmem(0)

        @pl.when(group == 1)
        def _() -> None:
            pl.loop(0, chunks)(fetch)

    v, state = join_heads(v), state.swapaxes(2, 3)
    out_type = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, state)]
    if keep:
        out_type.append(jax.ShapeDtypeStruct((batch, chunks, *state.shape[1:]), keep))
    out, state, *kept = plgpu.kernel(
        delta_walk_kernel,
        out_type=out_type,
        scratch_types=(
            Chunk(
                swizzled((_STAGES, 2 * CHUNK, key_size), dtype),
                swizzled((_STAGES, *TILE), dtype),
                plgpu.SMEM((_STAGES, 4, CHUNK), jnp.float32),
                swizzled((_STAGES, 2 * CHUNK, CHUNK), dtype),
            ),
            swizzled((2, *TILE), dtype),
            swizzled((CHUNK, key_size), keep) if keep else None,
            plgpu.Barrier(num_arrivals=5, num_barriers=_STAGES),
            plgpu.Barrier(num_barriers=_STAGES),
        ),
        grid=(batch, heads, value_size // CHUNK),
        grid_names=("batch", "head", "part"),
        num_threads=2,
        thread_name="group",
        compiler_params=options(),
    )(join_heads(q), join_heads(k), v, gates, matrices, state)
    out = out.reshape(batch, -1, heads, value_size)
    return Walked(out, state.swapaxes(2, 3), kept[0] if keep else None)
