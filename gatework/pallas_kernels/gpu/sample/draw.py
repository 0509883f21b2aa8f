"""Draws a token from a row of logits on the chip, with no sort.

Each cut of the sorted row (the k-th place, the drawn token, the end of the nucleus) is a search.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gatework.pallas_kernels.arrays import from_ordered_bits, ordered_bits
from gatework.pallas_kernels.gpu.registers import Ref, load, row_per_warp, store
from gatework.pallas_kernels.gpu.sample.search import Bracket, Exchange, Terms, narrow

FLOAT_TINY = float(jnp.finfo(jnp.float32).tiny)

_FLOAT_MAX = float(jnp.finfo(jnp.float32).max)
_PAST_EVERY_POSITION = 2**18
# Distances below the best logit, in temperatures. All tokens past the first together weigh under
# 3e-8 of the best one. A search tries its first pivots within the second.
_NEGLIGIBLE_GAP, _LIKELY_GAP = 30.0, 10.0


class Slab(NamedTuple):
    """A few tiles of the row. No value is NaN or subnormal."""

    values: Float[Array, "tiles 4 32"]
    weights_ref: Ref
    positions: Callable[[], Float[Array, "tiles 4 32"]]

    def weights(self) -> Float[Array, "tiles 4 32"]:
        return load(self.weights_ref, row_per_warp())

    def at_or_above(self, pivot: Array) -> Array:
        # The interpreter would flush a subnormal threshold.
        threshold = from_ordered_bits(pivot)
        return self.values >= jnp.where(pivot > 0, jnp.maximum(threshold, FLOAT_TINY), threshold)


class _Row:
    def __init__(self, exchange: Exchange, slabs: Sequence[Slab], temperature: Array) -> None:
        self.exchange, self.slabs, self.temperature = exchange, slabs, temperature
        self.turn = jnp.int32(0)
        (self.best,) = exchange.max(self.next_turn(), ([slab.values] for slab in slabs))
        self.sharpness = 1.0 / jnp.maximum(temperature, FLOAT_TINY)
        for slab in slabs:
            store(slab.weights_ref, self.weight(slab.values))

    def next_turn(self) -> Array:
        turn, self.turn = self.turn, self.turn + 1
        return turn

    def weight(self, value: Array) -> Array:
        return jnp.where(value == self.best, 1.0, jnp.exp((value - self.best) * self.sharpness))

    def weight_at(self, bits: Array) -> Array:
        return self.weight(from_ordered_bits(bits))

    def counts(self, pivots: Sequence[Array]) -> Terms:
        return ([slab.at_or_above(p).astype(jnp.float32) for p in pivots] for slab in self.slabs)

    def masses(self, pivots: Sequence[Array]) -> Terms:
        for slab, counts in zip(self.slabs, self.counts(pivots), strict=True):
            weights = slab.weights()
            # Not a select: the compare and the multiply-add then run on different pipelines.
            yield [count * weights for count in counts]

    def search(
        self,
        bracket: Bracket,
        target: Array | float,
        at_or_above: Callable[[Sequence[Array]], Terms],
        settled: Callable[[Bracket], Array],
        by_value: bool = True,
    ) -> Bracket:
        likely = _LIKELY_GAP * self.temperature if by_value else None
        self.turn, bracket = narrow(
            self.exchange, self.turn, bracket, target, at_or_above, settled, likely
        )
        return bracket

    def one_token(self, bracket: Bracket) -> Array:
        return bracket.from_low - bracket.from_high < 1.5 * self.weight_at(bracket.low)

    def ties_needed(self, bracket: Bracket, target: Array) -> Array:
        ties = _ceil((target - bracket.from_high) / self.weight_at(bracket.low))
        return jnp.where(self.one_token(bracket), 1.0, ties)

    def reached(self, bracket: Bracket, target: Array) -> Array:
        """The running mass at the first token that reaches `target`."""
        ties = self.ties_needed(bracket, target) * self.weight_at(bracket.low)
        with_ties = jnp.minimum(bracket.from_high + ties, bracket.from_low)
        return jnp.where(self.one_token(bracket), bracket.from_low, with_ties)


def draw(
    exchange: Exchange,
    slabs: Sequence[Slab],
    settings: Sequence[Array],
    top_k: int,
    cuts_nucleus: bool,
    slack: float,
) -> Array:
    """The drawn position as a float32 scalar, or -1."""
    uniform, temperature, top_p, min_p = settings
    row, zero = _Row(exchange, slabs, temperature), jnp.float32(0)
    greedy = (temperature < FLOAT_TINY) | (jnp.abs(row.best) == jnp.inf)
    lightest = jnp.maximum(row.best - _NEGLIGIBLE_GAP * temperature, -_FLOAT_MAX)
    low, high = ordered_bits(jnp.where(greedy, row.best, lightest)), ordered_bits(row.best) + 1
    terms = (
        [mass, jnp.where(mass >= min_p, mass, 0.0), *(count if top_k else ())]
        for (mass,), count in zip(row.masses([low]), row.counts([low]), strict=True)
    )
    total, limit, *count = exchange.sum(row.next_turn(), terms)
    whole = Bracket(low, high, total, zero)
    if top_k:
        whole, total = _best(row, Bracket(low, high, count[0], zero), top_k)

    def target_in(nucleus: Array) -> Array:
        # The best token weighs 1, so every target up to 1 means the same; 0.5 keeps it positive.
        return jnp.maximum(uniform * jnp.minimum(jnp.minimum(nucleus, total), limit) * slack, 0.5)

    uncut = (top_p >= 1.0) | greedy
    least = jnp.where(uncut, total, jnp.maximum(top_p * total * slack, 0.5))
    target = target_in(least)
    drawn = row.search(whole, target, row.masses, row.one_token)
    if cuts_nucleus:
        # The nucleus's mass exceeds `least` by less than its last token's weight, which can move
        # the draw on by one token. The search for its end stops once it cannot change the draw.
        reached = row.reached(drawn, target)

        def harmless(end: Bracket) -> Array:
            most = jnp.minimum(least + row.weight_at(end.high - 1), end.from_low)
            return uncut | (target_in(most) <= reached)

        rest = whole._replace(high=drawn.high, from_high=drawn.from_high)
        end = row.search(rest, least, row.masses, lambda b: row.one_token(b) | harmless(b))
        target = jnp.where(harmless(end), target, target_in(row.reached(end, least)))
        drawn = _or_next(row, drawn, target > drawn.from_low)

    skipped = jnp.where(greedy, 0.0, row.ties_needed(drawn, target) - 1.0)
    position = _among_ties(row, drawn, skipped)
    return jnp.where((row.best > -jnp.inf) & (uniform == uniform), position, -1.0)


def _best(row: _Row, counted: Bracket, top_k: int) -> tuple[Bracket, Array]:
    """A bracket of masses that holds the `top_k` best tokens, and the mass of those alone."""
    kept = row.search(counted, float(top_k), row.counts, lambda b: b.from_low <= top_k)
    from_low, from_high = row.exchange.sum(row.next_turn(), row.masses([kept.low, kept.high]))
    with_ties = from_high + (top_k - kept.from_high) * row.weight_at(kept.low)
    total = jnp.where(kept.from_low <= top_k, from_low, jnp.minimum(with_ties, from_low))
    return counted._replace(low=kept.low, from_low=from_low), total


def _or_next(row: _Row, drawn: Bracket, needed: Array) -> Bracket:
    """If `needed`, a bracket of the best value below `drawn`, that counts as one token."""

    def best_below() -> Array:
        terms = ([jnp.where(~s.at_or_above(drawn.low), s.values, -jnp.inf)] for s in row.slabs)
        return ordered_bits(row.exchange.max(row.turn, terms)[0])

    low = lax.cond(needed, best_below, lambda: drawn.low)
    row.turn += needed.astype(jnp.int32)
    following = low, drawn.low, drawn.from_low, drawn.from_low
    return Bracket(*(jnp.where(needed, *pair) for pair in zip(following, drawn, strict=True)))


def _among_ties(row: _Row, drawn: Bracket, skipped: Array) -> Array:
    """Equal logits are in order of position: gives the position that follows `skipped` of them."""

    def negated_positions(slab: Slab) -> Array:
        within = slab.at_or_above(drawn.low) & ~slab.at_or_above(drawn.high)
        return jnp.where(within, 0.0 - slab.positions(), -jnp.inf)

    tied = [*map(negated_positions, row.slabs)]

    def counts(pivots: Sequence[Array]) -> Terms:
        return ([(x >= p.astype(jnp.float32)).astype(jnp.float32) for p in pivots] for x in tied)

    zero = jnp.float32(0)
    everywhere = Bracket(jnp.int32(-_PAST_EVERY_POSITION), jnp.int32(1), zero, zero)
    rest = row.search(
        everywhere, skipped + 0.5, counts, lambda b: b.from_high >= skipped, by_value=False
    )
    passed = rest.high.astype(jnp.float32)
    terms = ([x, jnp.where(x < passed, x, -jnp.inf)] for x in tied)
    first, chosen = row.exchange.max(row.next_turn(), terms)
    # Rounding can ask for one more tie than there is, when each is far below the tolerance.
    return -jnp.where(chosen > -jnp.inf, chosen, first)


def _ceil(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest < x, nearest + 1.0, nearest)
