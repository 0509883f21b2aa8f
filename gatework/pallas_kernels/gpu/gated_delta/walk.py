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

from gatework.pallas_kernels.gpu import copies
from gatework.pallas_kernels.gpu.gated_delta.matrices import (
    CHUNK,
    TILE,
    head_window,
    join_heads,
    tile_along,
)
from gatework.pallas_kernels.gpu.gated_delta.one_token import key_head
from gatework.pallas_kernels.gpu.hardware import (
    is_hopper,
    kernel,
    shared_bytes,
    size_of,
    store_transposed,
)
from gatework.pallas_kernels.gpu.registers import Ref, load, options, store, swizzled

_WGMMA = plgpu.Layout.WGMMA
_MOST_STAGES = 3  # chunks in flight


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

    def ring(stages: int) -> Chunk:
        return Chunk(
            swizzled((stages, 2 * CHUNK, key_size), dtype),
            swizzled((stages, *TILE), dtype),
            plgpu.SMEM((stages, 4, CHUNK), jnp.float32),
            swizzled((stages, 2 * CHUNK, CHUNK), dtype),
        )

    # Without TMA, states go out straight from the registers.
    staged = keep is not None and is_hopper()
    outgoing = (
        swizzled((2, *TILE), dtype),
        swizzled((CHUNK, key_size), keep or dtype) if staged else None,
    )
    stages = min((shared_bytes() - size_of(outgoing)) // size_of(ring(1)), _MOST_STAGES)

    def delta_walk_kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, gates_ref, matrices_ref, state_ref, out_ref, final_ref = refs[:8]
        *kept_ref, rings, out_smem, kept_smem, loaded, consumed = refs[8:]
        row, head, group = (lax.axis_index(name) for name in ("batch", "head", "group"))
        own_values = pl.ds(lax.axis_index("part") * CHUNK, CHUNK)
        value_columns = pl.ds(head * value_size + own_values.start, CHUNK)

        def place(turn: Array) -> tuple[Array, Array, Chunk]:
            stage = lax.rem(jnp.int32(turn), jnp.int32(stages))
            chunk = chunks - 1 - turn if backwards else turn
            return chunk, stage, Chunk(*(ring.at[stage] for ring in rings))

        def fetch(turn: Array) -> None:
            chunk, stage, buffers = place(turn)
            tokens = pl.ds(chunk * CHUNK, CHUNK)
            pl.when(turn >= stages)(lambda: plgpu.barrier_wait(consumed.at[stage]))
            source = key_head(head, key_heads, heads, tiled)
            copy = functools.partial(copies.fetch, barrier=loaded.at[stage])
            for half, ref in enumerate((k_ref, q_ref)):
                buffer = buffers.keys_and_queries.at[pl.ds(half * CHUNK, CHUNK)]
                copy(ref, head_window(ref, row, tokens, source, key_size), buffer)
            copy(v_ref, (row, tokens, value_columns), buffers.values)
            copy(gates_ref, (row, head, chunk), buffers.gates, plain=True)
            copy(matrices_ref, (row, head, chunk), buffers.matrices)

        def keep_state(state: Array, target: Ref) -> None:
            if not staged:
                store(target, state.astype(target.dtype))
                return
            copies.wait_until_sent(1, only_read=True)
            kept_smem[...] = state.astype(target.dtype)
            copies.send(kept_smem, target)

        def advance(turn: Array, state: Float[Array, "64 K"]) -> Float[Array, "64 K"]:
            chunk, stage, buffers = place(turn)
            if keep:
                keep_state(state, kept_ref[0].at[row, chunk, head, own_values])
            plgpu.barrier_wait(loaded.at[stage])
            state, out = step(buffers, state)
            # Two buffers alternate, so one copy may stay in flight.
            buffer = out_smem.at[0 if staged else turn & 1]
            copies.wait_until_sent(1, only_read=True)
            store_transposed(buffer, out)
            copies.send(buffer, out_ref.at[row, pl.ds(chunk * CHUNK, CHUNK), value_columns])
            pl.when(turn + stages < chunks)(lambda: plgpu.barrier_arrive(consumed.at[stage]))
            return state

        @pl.when(group == 0)
        def _() -> None:
            start = load(state_ref.at[row, head, own_values], _WGMMA)
            final_ref[row, head, own_values] = lax.fori_loop(0, chunks, advance, start)
            copies.wait_until_sent()

        @pl.when(group == 1)
        def _() -> None:
            pl.loop(0, chunks)(fetch)
            copies.finish_fetching()

    v, state = join_heads(v), state.swapaxes(2, 3)
    out_type = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, state)]
    if keep:
        out_type.append(jax.ShapeDtypeStruct((batch, chunks, *state.shape[1:]), keep))
    out, state, *kept = kernel(
        delta_walk_kernel,
        out_type=out_type,
        scratch_types=(
            ring(stages),
            *outgoing,
            plgpu.Barrier(num_arrivals=5, num_barriers=stages),
            plgpu.Barrier(num_barriers=stages),
        ),
        grid=(batch, heads, value_size // CHUNK),
        grid_names=("batch", "head", "part"),
        num_threads=2,
        thread_name="group",
        compiler_params=options(),
    )(join_heads(q), join_heads(k), v, gates, matrices, state)
    out = out.reshape(batch, -1, heads, value_size)
    return Walked(out, state.swapaxes(2, 3), kept[0] if keep else None)
