"""Draws a token from a row of logits, with no sort.

Each cut of the sorted row (the k-th place, the drawn token, the end of the nucleus) is a search.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gatework.pallas_kernels.arrays import from_ordered_bits, ordered_bits
from gatework.pallas_kernels.gpu.registers import load, row_per_warp, store
from gatework.pallas_kernels.gpu.sample.search import Bracket, Exchange, Terms, narrow
from gatework.pallas_kernels.gpu.sample.slabs import FLOAT_TINY, Slab, Slabs

_FLOAT_MAX = float(jnp.finfo(jnp.float32).max)
_PAST_EVERY_POSITION = 2**18
# Distances below the best logit, in temperatures. All tokens past the first together weigh under
# 3e-8 of the best one. A search tries its first pivots within the second.
_NEGLIGIBLE_GAP, _LIKELY_GAP = 30.0, 10.0


class _Row:
    def __init__(self, exchange: Exchange, slabs: Slabs[Slab], temperature: Array) -> None:
        self.exchange, self.temperature, self.turn = exchange, temperature, jnp.int32(0)
        (self.best,) = exchange.max(self.next_turn(), slabs, lambda slab: [slab.values])
        self.sharpness = 1.0 / jnp.maximum(temperature, FLOAT_TINY)
        self.slabs = slabs.map(self._weighed)

    def _weighed(self, slab: Slab) -> Slab:
        if slab.weights_ref is not None:
            store(slab.weights_ref, self.weight(slab.values))
        return slab

    def sum(self, terms: Terms[Slab]) -> list[Array]:
        return self.exchange.sum(self.next_turn(), self.slabs, terms)

    def next_turn(self) -> Array:
        turn, self.turn = self.turn, self.turn + 1
        return turn

    def weight(self, value: Array) -> Array:
        return jnp.where(value == self.best, 1.0, jnp.exp((value - self.best) * self.sharpness))

    def weight_at(self, bits: Array) -> Array:
        return self.weight(from_ordered_bits(bits))

    def counts(self, pivots: Sequence[Array], slab: Slab) -> list[Array]:
        return [slab.at_or_above(pivot).astype(jnp.float32) for pivot in pivots]

    def masses(self, pivots: Sequence[Array], slab: Slab) -> list[Array]:
        counts, kept = self.counts(pivots, slab), slab.weights_ref
        weights = self.weight(slab.values) if kept is None else load(kept, row_per_warp())
        # Not a select: the compare and the multiply-add then run on different pipelines.
        return [count * weights for count in counts]

    def search(
        self,
        bracket: Bracket,
        target: Array | float,
        at_or_above: Callable[[Sequence[Array], Any], list[Array]],
        settled: Callable[[Bracket], Array],
        positions: Slabs[Array] | None = None,
    ) -> Bracket:
        """Among the logits, unless it is given positions."""

        def totals(turn: Array, pivots: Sequence[Array]) -> list[Array]:
            slabs: Slabs[Any] = positions or self.slabs
            return self.exchange.sum(turn, slabs, functools.partial(at_or_above, pivots))

        likely = None if positions else _LIKELY_GAP * self.temperature
        self.turn, bracket = narrow(totals, self.turn, bracket, target, settled, likely)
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
    slabs: Slabs[Slab],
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

    def terms(slab: Slab) -> list[Array]:
        (mass,) = row.masses([low], slab)
        return [
            mass,
            jnp.where(mass >= min_p, mass, 0.0),
            *row.counts([low] if top_k else [], slab),
        ]

    total, limit, *count = row.sum(terms)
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
    from_low, from_high = row.sum(functools.partial(row.masses, [kept.low, kept.high]))
    with_ties = from_high + (top_k - kept.from_high) * row.weight_at(kept.low)
    total = jnp.where(kept.from_low <= top_k, from_low, jnp.minimum(with_ties, from_low))
    return counted._replace(low=kept.low, from_low=from_low), total


def _or_next(row: _Row, drawn: Bracket, needed: Array) -> Bracket:
    """If `needed`, a bracket of the best value below `drawn`, that counts as one token."""

    def below(slab: Slab) -> list[Array]:
        return [jnp.where(~slab.at_or_above(drawn.low), slab.values, -jnp.inf)]

    def best_below() -> Array:
        return ordered_bits(row.exchange.max(row.turn, row.slabs, below)[0])

    low = lax.cond(needed, best_below, lambda: drawn.low)
    row.turn += needed.astype(jnp.int32)
    following = low, drawn.low, drawn.from_low, drawn.from_low
    return Bracket(*(jnp.where(needed, *pair) for pair in zip(following, drawn, strict=True)))


def _among_ties(row: _Row, drawn: Bracket, skipped: Array) -> Array:
    """Equal logits are in order of position: gives the position that follows `skipped` of them."""

    def negated_positions(slab: Slab) -> Array:
        within = slab.at_or_above(drawn.low) & ~slab.at_or_above(drawn.high)
        return jnp.where(within, 0.0 - slab.positions(), -jnp.inf)

    tied = row.slabs.map(negated_positions)

    def counts(pivots: Sequence[Array], x: Array) -> list[Array]:
        return [(x >= pivot.astype(jnp.float32)).astype(jnp.float32) for pivot in pivots]

    zero = jnp.float32(0)
    everywhere = Bracket(jnp.int32(-_PAST_EVERY_POSITION), jnp.int32(1), zero, zero)
    rest = row.search(everywhere, skipped + 0.5, counts, lambda b: b.from_high >= skipped, tied)
    passed = rest.high.astype(jnp.float32)
    first, chosen = row.exchange.max(
        row.next_turn(), tied, lambda x: [x, jnp.where(x < passed, x, -jnp.inf)]
    )
    # Rounding can ask for one more tie than there is, when each is far below the tolerance.
    return -jnp.where(chosen > -jnp.inf, chosen, first)


def _ceil(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest < x, nearest + 1.0, nearest)
