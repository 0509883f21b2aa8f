"""The gated delta rule token by token, in float32 arithmetic, with the state in registers.

It serves the decode step, and sequences whose products must not go through the tensor cores.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gatework.pallas_kernels.arrays import pad_last
from gatework.pallas_kernels.gpu.registers import Ref, along, load, options, store
from gatework.pallas_kernels.launch import launcher

_KEY_LANES = 8  # lanes of a warp that share the key axis
_HEADS_TO_FILL_CHIP = 256  # over the whole batch: about two blocks for each SM
_SERIES_BELOW = 0.125  # |g| under which six terms of exp's series reach float32's precision


def key_head(value_head: Array, key_heads: int, value_heads: int, tiled: bool) -> Array:
    if tiled:
        return lax.rem(value_head, jnp.int32(key_heads))
    return lax.div(value_head, jnp.int32(value_heads // key_heads))


def _decay(g: Float[Array, ""]) -> Float[Array, ""]:
    """exp(g). The hardware's is biased near g = 0, and a slow head compounds that bias."""
    series = jnp.float32(1)
    for order in range(6, 0, -1):
        series = 1.0 + series * g * (1 / order)
    return jnp.where(jnp.abs(g) < _SERIES_BELOW, series, jnp.exp(g))


@launcher(by_row=6)
def recurrent(
    q: Float[Array, "#B T Hk K"],
    k: Float[Array, "#B T Hk K"],
    v: Float[Array, "B T Hv V"],
    g: Float[Array, "B T Hv"],
    beta: Float[Array, "B T Hv"],
    state: Float[Array, "B Hv K V"],
    *,
    scale: float,
    tiled: bool,
    trace_every: int | None = None,
) -> tuple[Array, ...]:
    """Gives (out, state), or with `trace_every` (states at that interval, new values, state)."""
    batch, length, heads, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    # Wider loads use the bandwidth better, once there are enough blocks to fill the chip.
    fills_chip = batch * heads >= _HEADS_TO_FILL_CHIP
    vector = 4 if fills_chip and value_size % 64 == 0 and key_size <= 128 else 2
    columns = 128 if vector == 4 and value_size % 128 == 0 else 16 * vector
    q, k, v = pad_last(q, _KEY_LANES), pad_last(k, _KEY_LANES), pad_last(v, columns)
    state = pad_last(state, _KEY_LANES, columns)
    state_ref = jax.new_ref(state)  # updated in place, if the caller has no more use for it
    shape = (state.shape[2], columns)
    # Warps split the columns, so sums over the key axis stay inside a warp.
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((_KEY_LANES, 16 * vector), (_KEY_LANES, 4 * vector), (vector,))),
        warp_dims=(-4,),
        lane_dims=(-3, -2),
        vector_dim=-1,
    )

    def recurrent_delta_kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, g_ref, beta_ref, *trace_refs, out_ref = refs
        row, head = lax.axis_index("batch"), lax.axis_index("head")
        part = pl.ds(lax.axis_index("part") * columns, columns)
        source = key_head(head, key_heads, heads, tiled)

        def keys(ref: Ref, t: Array | int) -> Array:
            vector = load(ref.at[row if ref.shape[0] > 1 else 0, t, source], layout.reduce(1))
            return along(0, vector.astype(jnp.float32), shape, layout)

        def step(t: Array | int, state: Array) -> Array:
            key = keys(k_ref, t)
            value = load(v_ref.at[row, t, head, part], layout.reduce(0)).astype(jnp.float32)
            query = None if trace_every else keys(q_ref, t)
            decay, strength = _decay(g_ref[row, t, head]), beta_ref[row, t, head]
            if trace_every:
                interval = jnp.int32(trace_every)

                @pl.when(lax.rem(jnp.int32(t), interval) == 0)
                def _(before: Array = state) -> None:
                    chunk = lax.div(jnp.int32(t), interval)
                    store(trace_refs[0].at[row, chunk, head, :, part], before)

            state = state * decay
            new_value = (value - (key * state).sum(axis=0)) * strength
            state = state + key * along(1, new_value, shape, layout)
            out = new_value if query is None else (query * state).sum(axis=0) * scale
            store(out_ref.at[row, t, head, part], out.astype(out_ref.dtype))
            return state

        state = load(state_ref.at[row, head, :, part], layout)
        state = step(0, state) if length == 1 else lax.fori_loop(0, length, step, state)
        store(state_ref.at[row, head, :, part], state)

    out_type = [jax.ShapeDtypeStruct(v.shape, v.dtype)]
    if trace_every:
        traced = (batch, pl.cdiv(length, trace_every), *state.shape[1:])
        out_type.insert(0, jax.ShapeDtypeStruct(traced, jnp.float32))
    *traces, out = plgpu.kernel(
        recurrent_delta_kernel,
        out_type=out_type,
        grid=(batch, heads, v.shape[3] // columns),
        grid_names=("batch", "head", "part"),
        # The state is both read and written, which is safe with no barrier: blocks own disjoint
        # parts, and the load and the store share a layout that gives each element to one thread.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(q, k, v, g, beta)
    state = jax.freeze(state_ref)
    unpadded = (..., slice(key_size), slice(value_size))
    return *(trace[unpadded] for trace in traces), out[..., :value_size], state[unpadded]
