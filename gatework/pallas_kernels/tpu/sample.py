"""Sampling with no sort. A row stays in VMEM as whole tiles, and bisection finds each cut."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.arrays import INT_MAX, INT_MIN, ordered_bits, pad_last
from gatework.pallas_kernels.launch import launcher
from gatework.pallas_kernels.tpu.tiles import LANES, SUBLANES, Ref, iota, options

# Short rows share a block, so that one's reductions overlap another's.
_BLOCK_ROWS, _BLOCK_TOKENS = 8, 2**16
_TINY = float(np.finfo(np.float32).tiny)


class _Prefix(NamedTuple):
    """The start of a stably sorted row: all that rank above `rank`, and the first `ties` at it."""

    rank: Int32[Array, "rows 1 1"]
    ties: Float[Array, "rows 1 1"]
    mass: Float[Array, "rows 1 1"]


@launcher(by_row=3)
def sample(
    logits: Float[Array, "rows vocabulary"],
    settings: Float[Array, "rows 4"],
    labels: Int32[Array, "rows vocabulary"] | None,
    *,
    top_k: int,
    cuts_nucleus: bool,
    slack: float,
) -> Int32[Array, " rows"]:
    """`settings` holds uniform, temperature, top_p and min_p. A NaN uniform gives -1."""
    # Bits that a 16-bit logit cannot have would cost a pass each.
    spare_bits = jnp.finfo(jnp.float32).nmant - jnp.finfo(logits.dtype).nmant
    tiled = pad_last(logits.astype(jnp.float32), SUBLANES * LANES, value=-np.inf)
    rows = min(len(logits), _BLOCK_ROWS, pl.cdiv(_BLOCK_TOKENS, tiled.shape[1]))
    tiled = tiled.reshape(len(logits), -1, LANES)

    def sample_kernel(logits_ref: Ref, settings_ref: Ref, token_ref: Ref) -> None:
        uniform, temperature, top_p, min_p = (settings_ref[index] for index in range(4))
        x = logits_ref[...]
        x = jnp.where(jnp.isnan(x), -jnp.inf, x)
        best, ranks = _greatest(x), ordered_bits(x) >> spare_bits
        weights = jnp.where(x == best, 1.0, jnp.exp((x - best) / jnp.maximum(temperature, _TINY)))
        weights = jnp.where(x > -jnp.inf, weights, 0.0)

        def reaching(mass: Array, within: _Prefix) -> _Prefix:
            # The best token weighs 1, so a target of a half chooses it.
            return _reaching(ranks, weights, weights, jnp.maximum(mass * slack, 0.5), within)

        kept = _all_of(weights > 0, ranks, weights)
        if top_k:
            kept = _reaching(ranks, weights, jnp.ones_like(x), jnp.full_like(best, top_k), kept)
        if cuts_nucleus:
            kept = reaching(top_p * kept.mass, kept)
        heavy = _all_of(weights >= min_p, ranks, weights)
        kept = _Prefix(
            *(jnp.where(heavy.rank > kept.rank, *pair) for pair in zip(heavy, kept, strict=True))
        )
        greedy = (temperature < _TINY) | (best == jnp.inf)
        token = _last_of(reaching(jnp.where(greedy, 0.0, uniform) * kept.mass, kept), ranks)
        token_ref[...] = jnp.where((best > -jnp.inf) & ~jnp.isnan(uniform), token, -1)

    places = pl.pallas_call(
        sample_kernel,
        out_shape=jax.ShapeDtypeStruct((len(logits), 1, 1), jnp.int32),
        grid=(pl.cdiv(len(logits), rows),),
        in_specs=[
            pl.BlockSpec((rows, *tiled.shape[1:]), lambda block: (block, 0, 0)),
            pl.BlockSpec((4, rows, 1, 1), lambda block: (0, block, 0, 0)),
        ],
        out_specs=pl.BlockSpec((rows, 1, 1), lambda block: (block, 0, 0)),
        compiler_params=options("parallel"),
    )(tiled, settings.T[..., None, None])[:, 0]
    if labels is not None:
        places = jnp.where(places < 0, -1, jnp.take_along_axis(labels, places, axis=1))
    return places[:, 0]


# Each reduces down the tiles first, so that only one tile crosses lanes.
def _greatest(x: Array) -> Array:
    return x.max(axis=1, keepdims=True).max(axis=2, keepdims=True)


def _least_where(chosen: Array, x: Int32[Array, "..."]) -> Array:
    return jnp.where(chosen, x, INT_MAX).min(axis=1, keepdims=True).min(axis=2, keepdims=True)


def _sum_where(chosen: Array, x: Array | float) -> Array:
    return jnp.where(chosen, x, 0.0).sum(axis=1, keepdims=True).sum(axis=2, keepdims=True)


def _all_of(chosen: Array, ranks: Array, weights: Array) -> _Prefix:
    rank = _least_where(chosen, ranks)
    return _Prefix(rank, _sum_where(ranks == rank, 1.0), _sum_where(chosen, weights))


def _reaching(
    ranks: Array, weights: Array, amounts: Array, target: Array, within: _Prefix
) -> _Prefix:
    """The shortest prefix whose `amounts` reach `target`. Rounding cannot take it past `within`."""
    rank = _highest_reaching(ranks, amounts, target, within.rank)
    above, tied = ranks > rank, ranks == rank
    amount, weight = (_greatest(jnp.where(tied, x, 0.0)) for x in (amounts, weights))
    needed = jnp.ceil((target - _sum_where(above, amounts)) / amount)
    ties = jnp.clip(needed, 1.0, jnp.where(rank == within.rank, within.ties, _sum_where(tied, 1.0)))
    return _Prefix(rank, ties, _sum_where(above, weights) + ties * weight)


def _last_of(prefix: _Prefix, ranks: Array) -> Int32[Array, "rows 1 1"]:
    """The place in the row of a prefix's last token. With no tie, the search takes no pass."""
    tied, places = ranks == prefix.rank, iota(ranks.shape, 1) * LANES + iota(ranks.shape, 2)
    earliness = jnp.where(tied, -places, INT_MIN)
    return -_highest_reaching(earliness, 1.0, prefix.ties, _least_where(tied, earliness))


def _highest_reaching(ranks: Array, amounts: Array | float, target: Array, lowest: Array) -> Array:
    """The highest rank, down to `lowest`, at and above which `amounts` sum to `target`."""

    def is_open(bracket: tuple[Array, Array]) -> Array:
        return jnp.where(bracket[0] < bracket[1], 1.0, 0.0).max() > 0

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)  # rounds up, and cannot overflow
        reaches = _sum_where(ranks >= middle, amounts) >= target
        closed = low >= high
        return jnp.where(reaches & ~closed, middle, low), jnp.where(
            reaches | closed, high, middle - 1
        )

    return lax.while_loop(is_open, halve, (lowest, _greatest(ranks)))[0]
