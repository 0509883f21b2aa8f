"""Top-k expert routing, with a token in each lane, so that no reduction crosses lanes."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.arrays import INT_MIN, ordered_bits
from gatework.pallas_kernels.launch import launcher
from gatework.pallas_kernels.tpu.tiles import LANES, Ref, iota, options

_TAKEN, _NAN_RANK = INT_MIN, INT_MIN + 1


@launcher(by_row=1)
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
    given = {"bias": bias, "expert_scale": expert_scale}
    columns = {name: vector[:, None] for name, vector in given.items() if vector is not None}

    def route_kernel(logits_ref: Ref, refs: dict[str, Ref], ids_ref: Ref, weights_ref: Ref) -> None:
        x = logits_ref[...]
        scores = _sigmoid(x, clamp) if score == "sigmoid" else _softmax(x)
        merit = scores + refs["bias"][...] if "bias" in refs else x
        gained = scores * refs["expert_scale"][...] if "expert_scale" in refs else None
        ids, places = iota(x.shape, 0), iota(ids_ref.shape, 0)

        def take_best(place: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            rank, winners, weights, total = carry
            is_best = rank == rank.max(axis=0, keepdims=True)
            winner = jnp.where(is_best, ids, experts).min(axis=0, keepdims=True)

            def of_winner(values: Array) -> Array:
                return jnp.where(ids == winner, values, 0.0).sum(axis=0, keepdims=True)

            own_score = of_winner(scores)
            weight = own_score if gained is None else of_winner(gained)
            return (
                jnp.where(ids == winner, _TAKEN, rank),
                jnp.where(places == place, winner, winners),
                jnp.where(places == place, weight, weights),
                total + own_score,
            )

        rank = jnp.where(jnp.isnan(merit), _NAN_RANK, ordered_bits(merit))
        start = rank, places, jnp.zeros(places.shape, jnp.float32), jnp.zeros_like(x[:1])
        _, ids_ref[...], weights, total = lax.fori_loop(0, k, take_best, start)
        if divisor is not None:
            weights /= jnp.maximum(total, divisor[0]) + divisor[1]
        weights_ref[...] = weights * scale

    def of_tokens(rows: int) -> pl.BlockSpec:
        return pl.BlockSpec((rows, LANES), lambda block: (0, block))

    ids, weights = pl.pallas_call(
        route_kernel,
        out_shape=[jax.ShapeDtypeStruct((k, tokens), t) for t in (jnp.int32, jnp.float32)],
        grid=(pl.cdiv(tokens, LANES),),
        in_specs=[of_tokens(experts), dict.fromkeys(columns, pl.BlockSpec())],
        out_specs=[of_tokens(k)] * 2,
        compiler_params=options("parallel"),
    )(logits.T.astype(jnp.float32), columns)
    return ids.T, weights.T


def _sigmoid(x: Array, clamp: float) -> Array:
    return jnp.where(jnp.isnan(x), x, 1.0 / (1.0 + jnp.exp(-jnp.clip(x, -clamp, clamp))))


def _softmax(x: Float[Array, "experts tokens"]) -> Float[Array, "experts tokens"]:
    best = jnp.where(jnp.isnan(x), -jnp.inf, x).max(axis=0, keepdims=True)
    scores = jnp.where(x == best, 1.0, jnp.exp(x - best))
    return scores / jnp.where(jnp.isnan(x), 0.0, scores).sum(axis=0, keepdims=True)
