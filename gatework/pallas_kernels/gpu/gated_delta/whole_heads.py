"""The chunked delta rule in one kernel, for a batch with about a head for each SM, or more.

There the two kernels wait for memory. Here a block owns a head, and a chunk's matrices never leave
it: one warpgroup fetches and makes them a chunk ahead of two that each walk half of the values.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gatework.pallas_kernels.gpu import copies
from gatework.pallas_kernels.gpu.gated_delta.matrices import (
    CHUNK,
    TILE,
    head_window,
    join_heads,
    make_matrices,
    scratch_of_matrices,
)
from gatework.pallas_kernels.gpu.gated_delta.one_token import key_head
from gatework.pallas_kernels.gpu.gated_delta.walk import Chunk, Step
from gatework.pallas_kernels.gpu.hardware import (
    is_hopper,
    kernel,
    move_registers,
    sm_count,
    store_transposed,
)
from gatework.pallas_kernels.gpu.registers import Ref, load, options, swizzled

_WALKERS = 2
_STAGES = 3  # a chunk is fetched while the one before gets its matrices, and a third is walked
_WALKER_REGISTERS, _MAKER_REGISTERS = 192, 120  # for each thread


def suits(v: Float[Array, "B T H V"]) -> bool:
    batch, _, heads, size = v.shape
    return is_hopper() and size == _WALKERS * CHUNK and _WALKERS * batch * heads > sm_count()


def walk_whole_heads(
    step: Step,
    q: Float[Array, "#B T Hk K"],
    k: Float[Array, "#B T Hk K"],
    v: Float[Array, "B T H 128"],
    gates: Float[Array, "B H N 4 64"],
    state: Float[Array, "B H K 128"],
    *,
    tiled: bool,
) -> tuple[Float[Array, "B T H 128"], Float[Array, "B H K 128"]]:
    (batch, heads, chunks), (key_heads, key_size) = gates.shape[:3], k.shape[2:]

    def delta_heads_kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, gates_ref, state_ref, out_ref, final_ref = refs[:7]
        ring, working, outgoing, loaded, made, walked = refs[7:]
        row, head, group = (lax.axis_index(name) for name in ("batch", "head", "group"))

        def stage_of(chunk: Array) -> Array:
            return lax.rem(jnp.int32(chunk), jnp.int32(_STAGES))

        def values_of(chunk: Array, part: Array | int) -> tuple[Array, pl.Slice, pl.Slice]:
            columns = pl.ds((head * _WALKERS + part) * CHUNK, CHUNK)
            return row, pl.ds(chunk * CHUNK, CHUNK), columns

        def buffers_of(chunk: Array, part: Array | int = 0) -> Chunk:
            stage = stage_of(chunk)
            inputs = ring.keys_and_queries.at[stage], ring.values.at[stage, part]
            return Chunk(*inputs, ring.gates.at[stage], ring.matrices.at[chunk & 1])

        def fetch(chunk: Array) -> None:
            buffers, tokens = buffers_of(chunk), pl.ds(chunk * CHUNK, CHUNK)
            source = key_head(head, key_heads, heads, tiled)
            copy = functools.partial(copies.fetch, barrier=loaded.at[stage_of(chunk)])
            for half, ref in enumerate((k_ref, q_ref)):
                buffer = buffers.keys_and_queries.at[pl.ds(half * CHUNK, CHUNK)]
                copy(ref, head_window(ref, row, tokens, source, key_size), buffer)
            for part in range(_WALKERS):
                copy(v_ref, values_of(chunk, part), buffers_of(chunk, part).values)
            copy(gates_ref, (row, head, chunk), buffers.gates, plain=True)

        def make(chunk: Array) -> None:
            pl.when(chunk >= 2)(lambda: plgpu.barrier_wait(walked.at[chunk & 1]))
            pl.when(chunk + 1 < chunks)(lambda: fetch(chunk + 1))
            plgpu.barrier_wait(loaded.at[stage_of(chunk)])
            both, _, own_gates, matrices = buffers_of(chunk)
            make_matrices(both.at[CHUNK:], both.at[:CHUNK], own_gates, working, matrices)
            copies.commit()
            plgpu.barrier_arrive(made.at[chunk & 1])

        def advance(chunk: Array, state: Float[Array, "64 K"]) -> Float[Array, "64 K"]:
            plgpu.barrier_wait(made.at[chunk & 1])
            state, out = step(buffers_of(chunk, group), state)
            copies.wait_until_sent(only_read=True)
            store_transposed(outgoing.at[group], out)
            copies.send(outgoing.at[group], out_ref.at[values_of(chunk, group)])
            pl.when(chunk + 2 < chunks)(lambda: plgpu.barrier_arrive(walked.at[chunk & 1]))
            return state

        @pl.when(group < _WALKERS)
        def _() -> None:
            move_registers("increase", _WALKER_REGISTERS)
            own = row, head, pl.ds(group * CHUNK, CHUNK)
            start = load(state_ref.at[own], plgpu.Layout.WGMMA)
            final_ref[own] = lax.fori_loop(0, jnp.int32(chunks), advance, start)
            copies.wait_until_sent()

        @pl.when(group == _WALKERS)
        def _() -> None:
            move_registers("decrease", _MAKER_REGISTERS)
            fetch(jnp.int32(0))
            pl.loop(0, jnp.int32(chunks))(make)

    values, state = join_heads(v), state.swapaxes(2, 3)
    out, state = kernel(
        delta_heads_kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (values, state)],
        scratch_types=(
            Chunk(
                swizzled((_STAGES, 2 * CHUNK, key_size), v.dtype),
                swizzled((_STAGES, _WALKERS, *TILE), v.dtype),
                plgpu.SMEM((_STAGES, 4, CHUNK), jnp.float32),
                swizzled((2, 2 * CHUNK, CHUNK), v.dtype),
            ),
            scratch_of_matrices(),
            swizzled((_WALKERS, *TILE), v.dtype),
            plgpu.Barrier(num_arrivals=3 + _WALKERS, num_barriers=_STAGES),
            plgpu.Barrier(num_barriers=2),
            plgpu.Barrier(num_arrivals=_WALKERS, num_barriers=2),
        ),
        grid=(batch, heads),
        grid_names=("batch", "head"),
        num_threads=_WALKERS + 1,
        thread_name="group",
        compiler_params=options(approx_math=True),
    )(join_heads(q), join_heads(k), values, gates, state)
    return out.reshape(v.shape), state.swapaxes(2, 3)
