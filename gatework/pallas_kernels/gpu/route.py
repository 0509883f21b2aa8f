"""Top-k expert routing. One warp holds a token's experts and picks with integer warp reductions."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.arrays import INT_MIN, ordered_bits
from gatework.pallas_kernels.gpu.hardware import kernel
from gatework.pallas_kernels.gpu.registers import (
    LANES,
    WARPS,
    Ref,
    along,
    in_every_warp,
    iota,
    load,
    options,
    row_per_warp,
    store,
)

_TAKEN = INT_MIN
_NAN_RANK = INT_MIN + 1


@functools.partial(jax.jit, static_argnames=("k", "score", "clamp", "divisor", "scale"))
def route(
    logits: Float[Array, "tokens experts"],
    bias: Float[Array, " experts"] | None,
    expert_scale: Float[Array, " experts"] | None,
    *,
    k: int,
    score: str,
    clamp: float,
    divisor: tuple[float, float] | None,
    scale: float,
) -> tuple[Int32[Array, "tokens k"], Float[Array, "tokens k"]]:
    """`divisor` is (floor, eps): weights are divided by max(sum, floor) + eps."""
    tokens, experts = logits.shape
    padding = -experts % LANES
    width = experts + padding
    # NaN ranks last and ties go to the lower index, so padding is never chosen.
    logits = jnp.pad(logits, ((0, 0), (0, padding)), constant_values=jnp.nan)
    given = {"bias": bias, "expert_scale": expert_scale}
    vectors = {name: jnp.pad(v, (0, padding)) for name, v in given.items() if v is not None}

    rows = WARPS if tokens % WARPS == 0 else 1
    vector = next(n for n in (4, 2, 1) if width % (n * LANES) == 0)
    layout = row_per_warp(vector) if rows == WARPS else in_every_warp(vector)
    shape = (rows, width) if rows == WARPS else (width,)

    def spread(per_row: Array) -> Array:
        return per_row if rows == 1 else along(0, per_row, shape, layout)

    def per_expert(ref: Ref) -> Array:
        if rows == 1:
            return load(ref, layout).astype(jnp.float32)
        return along(1, load(ref, layout.reduce(0)).astype(jnp.float32), shape, layout)

    def pick(values: Array, chosen: Array) -> Array:
        bits = jnp.where(chosen, lax.bitcast_convert_type(values, jnp.int32), 0)
        return lax.bitcast_convert_type(bits.sum(axis=-1, dtype=jnp.int32), jnp.float32)

    def route_kernel(logits_ref: Ref, refs: dict[str, Ref], ids_ref: Ref, weights_ref: Ref) -> None:
        first = lax.axis_index("block") * rows
        block = first if rows == 1 else pl.ds(first, rows)
        x = load(logits_ref.at[block], layout).astype(jnp.float32)
        if score == "sigmoid":
            clamped = jnp.where(x > clamp, clamp, jnp.where(x < -clamp, -clamp, x))
            scores = 1.0 / (1.0 + jnp.exp(-clamped))
        else:
            best = spread(jnp.where(x == x, x, -jnp.inf).max(axis=-1))
            scores = jnp.where(x == best, 1.0, jnp.exp(x - best))
            scores /= spread(jnp.where(x == x, scores, 0.0).sum(axis=-1))
        merit = scores + per_expert(refs["bias"]) if "bias" in refs else x
        rank = jnp.where(merit == merit, ordered_bits(merit), _NAN_RANK)
        # Negated, because the hardware reduces a maximum in one instruction.
        minus_id = -iota(shape, len(shape) - 1, layout)
        gains = per_expert(refs["expert_scale"]) if "expert_scale" in refs else None

        picked_scores, picked_gains = [], []
        for place in range(k):
            winner = jnp.where(rank == spread(rank.max(axis=-1)), minus_id, INT_MIN).max(axis=-1)
            chosen = minus_id == spread(winner)
            # The array comes first: after where(c, constant, array) Mosaic compares unsigned.
            rank = jnp.where(~chosen, rank, _TAKEN)
            store(ids_ref.at[block, place], -winner)
            picked_scores.append(pick(scores, chosen))
            picked_gains.append(None if gains is None else pick(gains, chosen))

        factor: Array | float = scale
        if divisor is not None:
            total = functools.reduce(jnp.add, picked_scores)
            factor = scale / (jnp.maximum(total, divisor[0]) + divisor[1])
        for place, (weight, gain) in enumerate(zip(picked_scores, picked_gains, strict=True)):
            weight = weight * factor if gain is None else weight * factor * gain
            store(weights_ref.at[block, place], weight)

    return kernel(
        route_kernel,
        out_type=tuple(jax.ShapeDtypeStruct((tokens, k), t) for t in (jnp.int32, jnp.float32)),
        grid=(tokens // rows,),
        grid_names=("block",),
        # Safe: the inputs are only read, and the outputs are only written.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(logits, vectors)
