"""A warpgroup's part of a row of logits, as slabs of a few tiles."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gatework.pallas_kernels.arrays import from_ordered_bits
from gatework.pallas_kernels.gpu.registers import Ref

FLOAT_TINY = float(jnp.finfo(jnp.float32).tiny)

type Totals = list[Array]


class Slab(NamedTuple):
    """No value is NaN or subnormal."""

    values: Float[Array, "tiles 4 32"]
    weights_ref: Ref | None  # where their weights can be kept
    positions: Callable[[], Float[Array, "tiles 4 32"]]

    def at_or_above(self, pivot: Array) -> Array:
        # The interpreter would flush a subnormal threshold.
        threshold = from_ordered_bits(pivot)
        return self.values >= jnp.where(pivot > 0, jnp.maximum(threshold, FLOAT_TINY), threshold)


class Slabs[T](Protocol):
    def map[U](self, function: Callable[[T], U]) -> "Slabs[U]": ...

    def fold(
        self, totals: Callable[[T], Totals], add: Callable[[Totals, Totals], Totals]
    ) -> Totals:
        """A slab is finished before the next begins, or the registers would spill."""


class Held[T](NamedTuple):
    """In registers, from the first pass on."""

    slabs: Sequence[T]

    def map[U](self, function: Callable[[T], U]) -> "Held[U]":
        return Held([*map(function, self.slabs)])

    def fold(
        self, totals: Callable[[T], Totals], add: Callable[[Totals, Totals], Totals]
    ) -> Totals:
        return functools.reduce(add, map(totals, self.slabs))


class Streamed[T](NamedTuple):
    """Read from memory again in every pass."""

    slab: Callable[[Array], T]
    length: int

    def map[U](self, function: Callable[[T], U]) -> "Streamed[U]":
        return Streamed(lambda index: function(self.slab(index)), self.length)

    def fold(
        self, totals: Callable[[T], Totals], add: Callable[[Totals, Totals], Totals]
    ) -> Totals:
        def with_next(index: Array, so_far: Totals) -> Totals:
            return add(so_far, totals(self.slab(index)))

        first = totals(self.slab(jnp.int32(0)))
        return lax.fori_loop(jnp.int32(1), jnp.int32(self.length), with_next, first)
