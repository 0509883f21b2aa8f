"""One token's queries, keys and values: their norms, their rotation, and their place in the cache.

XLA makes six kernels of them. Here a block takes one head.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.arrays import added, quotient_and_rest
from gatework.pallas_kernels.gpu.hardware import in_place, kernel
from gatework.pallas_kernels.gpu.registers import Ref, in_every_warp, load, options, store
from gatework.pallas_kernels.launch import launcher

type Norm = tuple[float, float] | None


@launcher(by_row=4)
def one_token(
    projected: Float[Array, "B 1 heads D"],
    keys: Float[Array, "B slots Hk D"],
    values: Float[Array, "B slots Hk D"],
    positions: Int32[Array, " B"],
    weights: tuple[Float[Array, " D"] | None, ...],
    *,
    heads: int,
    gated: bool,
    q_norm: Norm,
    k_norm: Norm,
    value_eps: float | None,
    frequencies: tuple[float, ...],
    gain: float,
    wraps: bool,
) -> tuple[Array, Array, Array]:
    """`ops.prepare_attention`. The pairs, and what is left of a head, come in multiples of 32."""
    (batch, slots, count, size), pairs, dtype = keys.shape, len(frequencies), projected.dtype
    spans = [pl.ds(0, pairs), pl.ds(pairs, pairs), pl.ds(2 * pairs, size - 2 * pairs)]
    spans = [span for span in spans if span.size]
    keys_ref, values_ref = in_place(keys), in_place(values)

    def wide(ref: Ref) -> Array:
        return load(ref, in_every_warp()).astype(jnp.float32)

    def normed(source: Ref, norm: Norm, weight: Ref | None) -> list[Array]:
        parts = [wide(source.at[span]) for span in spans]
        if norm is None:
            return parts
        scales = [1.0 if weight is None else wide(weight.at[span]) + norm[1] for span in spans]
        factor = lax.rsqrt(added((x * x).sum() for x in parts) * (1 / size) + norm[0])
        # Not rounded before the rotation: XLA drops that cast too, so a prefill's keys are alike.
        return [x * factor * y for x, y in zip(parts, scales, strict=True)]

    def write(target: Ref, parts: list[Array], angles: Array | None) -> None:
        if angles is not None:
            (first, second), cos, sin = parts[:2], gain * jnp.cos(angles), gain * jnp.sin(angles)
            parts[:2] = first * cos - second * sin, second * cos + first * sin
        for span, x in zip(spans, parts, strict=True):
            store(target.at[span], x.astype(dtype))

    def attention_inputs_kernel(
        projected_ref: Ref, positions_ref: Ref, table: Ref | None, weights: list[Ref], q_ref: Ref
    ) -> None:
        row, block = lax.axis_index("batch"), lax.axis_index("head")
        source, position = projected_ref.at[row, 0], positions_ref[row]
        angles = None if table is None else wide(table) * position.astype(jnp.float32)
        slot, key = quotient_and_rest(position, slots)[1] if wraps else position, block - heads

        @pl.when(key < 0)
        def _() -> None:
            parts = normed(source.at[block * (1 + gated)], q_norm, weights[0])
            write(q_ref.at[row, 0, block], parts, angles)

        @pl.when((key >= 0) & (key < count) & (slot < slots))
        def _() -> None:
            parts = normed(source.at[heads * (1 + gated) + key], k_norm, weights[1])
            write(keys_ref.at[row, slot, key], parts, angles)

        @pl.when((key >= count) & (slot < slots))
        def _() -> None:
            norm = None if value_eps is None else (value_eps, 0.0)
            parts = normed(source.at[projected.shape[2] - 2 * count + key], norm, None)
            write(values_ref.at[row, slot, key - count], parts, None)

    q = kernel(
        attention_inputs_kernel,
        out_type=jax.ShapeDtypeStruct((batch, 1, heads, size), dtype),
        grid=(batch, heads + 2 * count),
        grid_names=("batch", "head"),
        # Safe: the inputs are only read, and the queries and the cache only written.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(projected, positions, np.float32(frequencies) if pairs else None, weights)
    return q, jax.freeze(keys_ref), jax.freeze(values_ref)
