"""Sums whose bits do not depend on the order in which XLA adds."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gatework.formats.rounding import widen

_FEW_TERMS = 16  # are added one by one


@functools.partial(jax.jit, static_argnums=1, inline=True)
def exact_sum(x: Float[Array, "*shape"], axes: tuple[int, ...]) -> Float[Array, "*rest"]:
    """In at least float32, and within two ulps of the largest term or of the sum.

    Integers add alike in any order. So the terms are cut into a few integers each, at places that
    the largest term sets. Many terms give NaN if one is over half the dtype's largest value.
    """
    x, count = widen(x), math.prod(x.shape[axis] for axis in axes)
    if count <= _FEW_TERMS:
        shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
        terms = jnp.moveaxis(x, axes, range(len(axes))).reshape(count, *shape)
        return functools.reduce(jnp.add, terms, jnp.zeros(shape, x.dtype))
    info, headroom = jnp.finfo(x.dtype), (count - 1).bit_length()
    integer, bias = jnp.dtype(f"int{info.bits}"), info.maxexp - 1
    bits = info.bits - 2 - headroom  # in each cut
    if bits < 1:
        raise ValueError(f"An invariant sum of {count} terms is too long; add them in parts.")

    def power(biased: Array) -> Array:
        return lax.bitcast_convert_type(biased << info.nmant, x.dtype)

    peak = jnp.abs(x).max(axes, keepdims=True)
    exponent = jnp.clip(lax.bitcast_convert_type(peak, integer) >> info.nmant, 1, 2 * bias - 1)
    rest, sums = x * power(2 * bias - exponent), []  # below 2
    for _ in range(-(-(info.nmant + 1 + headroom) // bits)):
        rest *= 2.0**bits
        cut = rest.astype(integer)
        sums.append(cut.sum(axes, integer, keepdims=True).astype(x.dtype))
        rest -= cut.astype(x.dtype)
    # Products with powers of two are exact, so fusing them into the sums changes nothing.
    total = functools.reduce(lambda low, high: low * 2.0**-bits + high, sums[::-1]) * 2.0**-bits
    return jnp.where(peak < 2.0**bias, total * power(exponent), jnp.nan).squeeze(axes)
