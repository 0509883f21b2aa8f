"""One token's inputs to the gated delta step: its convolution, unit norms and gates.

XLA makes up to eight kernels of them, each about as long as this one.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gatework.pallas_kernels.gpu.hardware import load_as
from gatework.pallas_kernels.gpu.registers import (
    WARPS,
    Ref,
    along,
    iota,
    load,
    options,
    row_per_warp,
    store,
)
from gatework.pallas_kernels.launch import launcher


@launcher(by_row=2)
def one_token(
    projected: Float[Array, "B columns"],
    history: Float[Array, "B width-1 heads size"],
    taps: Float[Array, "heads size width"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    *,
    eps: float,
) -> tuple[Array, ...]:
    """Gives (heads, g, beta, history). A warp holds one head, and the value heads come last."""
    (batch, _, heads, size), columns, count = history.shape, projected.shape[1], len(a_log)
    shape, layout, first_value = (WARPS, size), row_per_warp(), heads - count
    history_ref = jax.new_ref(history)  # shifted in place, if the caller has no more use for it

    def delta_inputs_kernel(projected_ref: Ref, taps_ref: Ref, *refs: Ref) -> None:
        *table_refs, out_ref, g_ref, beta_ref = refs
        row, first = lax.axis_index("batch"), lax.axis_index("heads") * WARPS
        own, values = pl.ds(first, WARPS), pl.ds(jnp.maximum(first - first_value, 0), WARPS)
        x_ref = projected_ref.at[row, pl.ds(first * size, WARPS * size)]
        gate_refs = (projected_ref.at[row, pl.ds(columns - n * count, count)] for n in (2, 1))
        # Every load comes before the first store, so the block waits for memory once.
        strength, step, rate, bias = (
            load(ref.at[values], layout.reduce(1)).astype(jnp.float32)
            for ref in (*gate_refs, *table_refs)
        )
        past = [history_ref.at[row, age, own] for age in range(history.shape[1])]
        inputs = [*(load(ref, layout) for ref in past), load_as(x_ref, shape, layout)]
        mixed = jnp.float32(0)
        for tap, tile in enumerate(inputs):
            weights = load(taps_ref.at[own, :, tap], layout)
            mixed += tile.astype(jnp.float32) * weights.astype(jnp.float32)
        out = mixed * lax.logistic(mixed)
        unit = out * along(0, lax.rsqrt((out * out).sum(axis=1) + eps), shape, layout)
        out = jnp.where(iota(shape, 0, layout) + first < first_value, unit, out)
        store(out_ref.at[row, own], out.astype(out_ref.dtype))
        for ref, tile in zip(past, inputs[1:], strict=True):
            store(ref, tile)

        @pl.when(first >= first_value)
        def _() -> None:
            store(g_ref.at[row, values], -jnp.exp(rate) * _softplus(step + bias))
            store(beta_ref.at[row, values], lax.logistic(strength))

    gate = jax.ShapeDtypeStruct((batch, count), jnp.float32)
    results = plgpu.kernel(
        delta_inputs_kernel,
        out_type=(jax.ShapeDtypeStruct((batch, heads, size), projected.dtype), gate, gate),
        grid=(batch, heads // WARPS),
        grid_names=("batch", "heads"),
        # The history is shifted in place, which is safe with no barrier: blocks own disjoint heads,
        # and `layout` gives a channel to the same one thread at every age, which loads it first.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(projected, taps, a_log, dt_bias)
    return *results, jax.freeze(history_ref)


def _softplus(x: Array) -> Array:
    """Mosaic has no log1p, and a slow head needs the low bits: log1p(e) = 2 atanh(e / (2 + e))."""
    e = jnp.exp(-jnp.abs(x))
    z, series = e / (2.0 + e), jnp.float32(0)
    for order in range(15, 0, -2):
        series = series * (z * z) + 2 / order
    return jnp.maximum(x, 0.0) + z * series
