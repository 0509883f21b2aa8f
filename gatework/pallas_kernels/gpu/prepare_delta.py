"""The inputs to the gated delta rule: their convolution, unit norms and gates.

For one token XLA makes up to eight kernels of them, each about as long as this one. A token gives
the same bits in a call of any length.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from gatework.pallas_kernels.gpu.hardware import fused, in_place, kernel, load_as
from gatework.pallas_kernels.gpu.registers import (
    WARPS,
    Layout,
    Ref,
    along,
    iota,
    load,
    options,
    row_per_warp,
    store,
    zeros,
)
from gatework.pallas_kernels.launch import launcher


@launcher(by_row=2)
def few_tokens(
    projected: Float[Array, "B T columns"],
    history: Float[Array, "B width-1 heads size"],
    taps: Float[Array, "heads size width"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    *,
    eps: float,
) -> tuple[Array, ...]:
    """Gives q, k, v, g, beta and the history. A warp holds one head, and heads come in fours."""
    (batch, length, columns), (heads, size, width), count = projected.shape, taps.shape, len(a_log)
    shape, layout, first_value = (WARPS, size), row_per_warp(), heads - count
    history_ref = in_place(history)

    def delta_inputs_kernel(projected_ref: Ref, taps_ref: Ref, *refs: Ref) -> None:
        table_refs, out_refs, (g_ref, beta_ref) = refs[:2], refs[2:5], refs[5:]
        row, first = lax.axis_index("batch"), lax.axis_index("heads") * WARPS
        own, values = pl.ds(first, WARPS), pl.ds(jnp.maximum(first - first_value, 0), WARPS)

        def by_head(ref: Ref) -> Array:
            return load(ref.at[values], layout.reduce(1))

        # For one token every load comes before the first store, so the block waits for memory once.
        rate, bias = map(by_head, table_refs)
        past = [history_ref.at[row, age, own] for age in range(width - 1)]
        weights = [load(taps_ref.at[own, :, tap], layout) for tap in range(width)]

        def token(t: Array | int, inputs: list[Array]) -> list[Array]:
            x_ref = projected_ref.at[row, t, pl.ds(first * size, WARPS * size)]
            ends = (projected_ref.at[row, t, pl.ds(columns - n * count, count)] for n in (2, 1))
            (strength, step), inputs = map(by_head, ends), [*inputs, load_as(x_ref, shape, layout)]
            out = activated(inputs, weights, layout)
            squares = fused(out, out, zeros(shape, layout), layout).sum(axis=1)
            unit = out * along(0, lax.rsqrt(squares + eps), shape, layout)
            out = jnp.where(iota(shape, 0, layout) + first < first_value, unit, out)
            for ref, start in zip(out_refs, (0, first_value // 2, first_value), strict=True):

                @pl.when((first >= start) & (first < start + ref.shape[2]))
                def _(ref: Ref = ref, start: int = start) -> None:
                    store(ref.at[row, t, pl.ds(first - start, WARPS)], out.astype(ref.dtype))

            @pl.when(first >= first_value)
            def _() -> None:
                g, beta = gates(strength, step, rate, bias)
                store(g_ref.at[row, t, values], g)
                store(beta_ref.at[row, t, values], beta)

            return inputs[1:]

        inputs = [load(ref, layout) for ref in past]
        inputs = token(0, inputs) if length == 1 else lax.fori_loop(0, length, token, inputs)
        for ref, tile in zip(past, inputs, strict=True):
            store(ref, tile)

    gate = jax.ShapeDtypeStruct((batch, length, count), jnp.float32)
    counts = first_value // 2, first_value // 2, count
    outs = (jax.ShapeDtypeStruct((batch, length, n, size), projected.dtype) for n in counts)
    results = kernel(
        delta_inputs_kernel,
        out_type=(*outs, gate, gate),
        grid=(batch, heads // WARPS),
        grid_names=("batch", "heads"),
        # The history is shifted in place, which is safe with no barrier: blocks own disjoint heads,
        # and `layout` gives a channel to the same one thread at every age, which loads it first.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(projected, taps, a_log, dt_bias)
    return *results, jax.freeze(history_ref)


def activated(inputs: list[Array], taps: list[Array], layout: Layout) -> Array:
    """The convolution and its SiLU, in float32."""
    mixed = zeros(inputs[0].shape, layout)
    for x, tap in zip(inputs, taps, strict=True):
        mixed = fused(x.astype(jnp.float32), tap.astype(jnp.float32), mixed, layout)
    return mixed * lax.logistic(mixed)


def gates(*arrays: Array) -> tuple[Array, Array]:
    """g and beta, from the last two parts of the projection, `a_log` and `dt_bias`."""
    strength, step, rate, bias = (x.astype(jnp.float32) for x in arrays)
    return -jnp.exp(rate) * _softplus(step + bias), lax.logistic(strength)


def _softplus(x: Array) -> Array:
    """Mosaic has no log1p, and a slow head needs the low bits: log1p(e) = 2 atanh(e / (2 + e))."""
    e = jnp.exp(-jnp.abs(x))
    z, series = e / (2.0 + e), jnp.float32(0)
    for order in range(15, 0, -2):
        series = series * (z * z) + 2 / order
    return jnp.maximum(x, 0.0) + z * series
