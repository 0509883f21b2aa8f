"""Padding, ranking and index arithmetic, for the kernels of both devices."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def quotient_and_rest(count: Int32[Array, ""], size: int) -> tuple[Array, Array]:
    """Of a count that is not negative, so with no correction for the sign."""
    return lax.div(count, jnp.int32(size)), lax.rem(count, jnp.int32(size))


def added(terms: Iterable[Array]) -> Array:
    """In order, and with no zero before the first."""
    return functools.reduce(jnp.add, terms)


def pad_last(x: Array, *multiples: int, value: float = 0) -> Array:
    """Pads the last axes, each to a multiple of its number."""
    sizes = x.shape[-len(multiples) :]
    padding = [(0, -size % multiple) for size, multiple in zip(sizes, multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(multiples)) + padding, constant_values=value)


def in_sorting_order(logits: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Values that `lax.top_k` ranks by our rule. It would put NaN first, and -0 below 0."""
    x = logits.astype(jnp.float32)
    return jnp.where(jnp.isnan(x), -jnp.inf, jnp.where(x == 0, 0.0, x))


def ordered_bits(x: Float[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """Integers that order as the float32 values do, with -0 equal to 0."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, INT_MIN - bits, bits)


def from_ordered_bits(key: Int32[Array, "*shape"]) -> Float[Array, "*shape"]:
    return lax.bitcast_convert_type(jnp.where(key < 0, INT_MIN - key, key), jnp.float32)
