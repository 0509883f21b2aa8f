"""Searches a row that one block or a cluster of them shares, by narrowing a bracket of values.

A round tries three pivots, with one exchange of sums among all the warps.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gatework.pallas_kernels.arrays import from_ordered_bits, ordered_bits
from gatework.pallas_kernels.gpu.hardware import ClusterMemory
from gatework.pallas_kernels.gpu.registers import (
    LANES,
    WARPS,
    Ref,
    in_every_warp,
    iota,
    load,
    store,
)
from gatework.pallas_kernels.gpu.sample.slabs import Slabs

# The terms of each result, in one slab.
type Terms[T] = Callable[[T], Sequence[Float[Array, "tiles 4 32"]]]

# Pivots evenly spaced in value suit logits. Later ones, even in bits, bound the worst case.
_ROUNDS_BY_VALUE = 12


class Exchange:
    """Reduces a few kinds of terms to scalars over every warp of the cluster."""

    def __init__(self, mailbox: ClusterMemory, barrier: Ref, blocks: int, groups: int) -> None:
        self.mailbox, self.barrier, self.blocks, self.groups = mailbox, barrier, blocks, groups
        self.block, self.group = lax.axis_index("block"), lax.axis_index("group")

    def sum[T](self, turn: Array, slabs: Slabs[T], terms: Terms[T]) -> list[Array]:
        return self._reduce(turn, slabs, terms, jnp.sum, jnp.add, 0.0)

    def max[T](self, turn: Array, slabs: Slabs[T], terms: Terms[T]) -> list[Array]:
        return self._reduce(turn, slabs, terms, jnp.max, jnp.maximum, -jnp.inf)

    def leave(self) -> None:
        """Waits until no warp of the cluster can still read this block's shared memory."""
        if self.blocks > 1:
            plgpu.commit_smem()  # for its warpgroup barrier
            self._synchronize()

    def _synchronize(self) -> None:
        """A barrier over the cluster. A barrier over the warpgroup must come just before it.

        One thread arrives at each block for its whole warpgroup, and Mosaic does not make it wait
        for the other warps. They could still be reading, or miss a phase of the barrier.
        """
        plgpu.barrier_arrive(self.barrier)
        plgpu.barrier_wait(self.barrier)

    def _reduce[T](
        self,
        turn: Array,
        slabs: Slabs[T],
        terms: Terms[T],
        reduce: Callable[..., Array],
        combine: Callable[[Array, Array], Array],
        neutral: float,
    ) -> list[Array]:
        by_thread = slabs.fold(
            lambda slab: [reduce(tiles, axis=0) for tiles in terms(slab)],
            lambda a, b: [*map(combine, a, b)],
        )
        partials = [reduce(values, axis=1) for values in by_thread]
        # Turns alternate between two sides: a slow warp may still be reading the last one.
        side, warps = turn & 1, self.groups * WARPS
        for slot, partial in enumerate(partials):
            own = pl.ds(slot * warps + self.group * WARPS, WARPS)
            store(self.mailbox.own(self.block).at[side, own], partial)
        self._synchronize()  # Mosaic ends each store with a warpgroup barrier
        layout = in_every_warp(self.mailbox.shared.shape[1] // LANES)
        posted = [load(self.mailbox.of(block).at[side], layout) for block in range(self.blocks)]
        merged = functools.reduce(combine, posted)
        slots = lax.div(iota(merged.shape, 0, layout), jnp.int32(warps))
        return [reduce(jnp.where(slots == slot, merged, neutral)) for slot in range(len(partials))]


class Bracket(NamedTuple):
    """Values [low, high) as ordered bits, with the total at or above each end."""

    low: Array
    high: Array
    from_low: Array
    from_high: Array


def narrow(
    totals: Callable[[Array, Sequence[Array]], list[Array]],
    turn: Array,
    bracket: Bracket,
    target: Array | float,
    settled: Callable[[Bracket], Array],
    likely_within: Array | None,
) -> tuple[Array, Bracket]:
    """Shrinks the bracket, keeping from_high < target <= from_low, until it is settled.

    Args:
        totals: in some turn, what lies at or above each pivot.
        likely_within: how far below its top a bracket of floats is tried. None for integers.
    """
    last_by_value = turn + _ROUNDS_BY_VALUE

    def unsettled(carry: tuple[Array, Bracket]) -> Array:
        bracket = carry[1]
        return (bracket.high - 1 > bracket.low) & ~settled(bracket)

    def pivot_at(quarter: int, turn: Array, low: Array, high: Array) -> Array:
        pivot = low + ((high >> 2) - (low >> 2)) * quarter
        if likely_within is not None:
            top, share = from_ordered_bits(high), quarter / 4
            bottom = jnp.maximum(from_ordered_bits(low), top - likely_within)
            by_value = ordered_bits(bottom * (1 - share) + top * share)
            pivot = jnp.where(turn < last_by_value, by_value, pivot)
        return jnp.minimum(jnp.maximum(pivot, low + 1), high - 1)

    def one_round(carry: tuple[Array, Bracket]) -> tuple[Array, Bracket]:
        turn, bracket = carry
        pivots = [pivot_at(quarter, turn, bracket.low, bracket.high) for quarter in (1, 2, 3)]
        for pivot, total in zip(pivots, totals(turn, pivots), strict=True):
            raises = (total >= target) & (pivot > bracket.low)
            lowers = ~(total >= target) & (pivot < bracket.high)  # NaN too, or it would never end
            bracket = Bracket(
                jnp.where(raises, pivot, bracket.low),
                jnp.where(lowers, pivot, bracket.high),
                jnp.where(raises, total, bracket.from_low),
                jnp.where(lowers, total, bracket.from_high),
            )
        return turn + 1, bracket

    return lax.while_loop(unsettled, one_round, (turn, bracket))
