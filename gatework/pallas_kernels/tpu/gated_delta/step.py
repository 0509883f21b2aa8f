"""One token of the gated delta rule. Each state is read once and overwritten, in float32."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from gatework.pallas_kernels.launch import launcher
from gatework.pallas_kernels.tpu.tiles import LANES, SUBLANES, Ref, options

_BLOCK_HEADS, _BLOCK_VALUES = 2 * SUBLANES, LANES


@launcher(by_row=6)
def step(
    q: Float[Array, "B Hv K"],
    k: Float[Array, "B Hv K"],
    v: Float[Array, "B Hv V"],
    g: Float[Array, "B Hv"],
    beta: Float[Array, "B Hv"],
    state: Float[Array, "B Hv K V"],
    *,
    scale: float,
) -> tuple[Float[Array, "B Hv V"], Float[Array, "B Hv K V"]]:
    count, (key_size, value_size) = g.size, state.shape[2:]
    heads, columns = min(count, _BLOCK_HEADS), min(value_size, _BLOCK_VALUES)

    def step_kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, gates_ref, state_ref, out_ref, next_ref = refs
        keys, gates = k_ref[...][:, :, None], gates_ref[...]
        decay = jnp.broadcast_to(jnp.exp(gates[:, :1]), v_ref.shape)
        decayed = state_ref[...] * decay[:, None]
        new_value = gates[:, 1:] * (v_ref[...] - (keys * decayed).sum(axis=1))
        next_ref[...] = updated = decayed + keys * new_value[:, None]
        out_ref[...] = scale * (q_ref[...][:, :, None] * updated).sum(axis=1)

    def of_heads(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((heads, width), lambda h, _: (h, 0))

    values_spec = pl.BlockSpec((heads, columns), lambda h, c: (h, c))
    state_spec = pl.BlockSpec((heads, key_size, columns), lambda h, c: (h, 0, c))
    arrays = q, k, v, jnp.stack([g, beta], axis=-1), state
    flat = [x.astype(jnp.float32).reshape(count, *x.shape[2:]) for x in arrays]
    out, updated = pl.pallas_call(
        step_kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (flat[2], flat[4])],
        grid=(pl.cdiv(count, heads), pl.cdiv(value_size, columns)),
        in_specs=[of_heads(key_size), of_heads(key_size), values_spec, of_heads(2), state_spec],
        out_specs=[values_spec, state_spec],
        # The interpreter cannot overwrite an array that ends in a partial block.
        input_output_aliases={} if count % heads or value_size % columns else {4: 1},
        compiler_params=options("parallel", "parallel"),
    )(*flat)
    return out.reshape(v.shape).astype(v.dtype), updated.reshape(state.shape)
