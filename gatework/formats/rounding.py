"""Rounding to a float format in integer arithmetic, which no compiler skips or flushes."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, DTypeLike, Float, PRNGKeyArray

from gatework.formats.floats import FloatFormat, FormatLike, float_format


def round_to(
    x: Float[ArrayLike, "*shape"],
    format: FormatLike,
    *,
    overflow: Literal["saturate", "ieee"] = "saturate",
    key: PRNGKeyArray | None = None,
) -> Float[Array, "*shape"]:
    """Rounds x's values to `format` and returns them in x's dtype. The gradient is 1.

    Args:
        format: a float dtype or its name, or (exponent bits, mantissa bits) in IEEE style.
        overflow: "saturate" gives the largest finite value. "ieee" gives what a cast does:
            infinity, or NaN in a format that has only that.
        key: rounds stochastically with this key, where the default is to nearest, ties to even.
    """
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"round_to: x has dtype {x.dtype}; cast it to a float dtype first.")
    if overflow not in ("saturate", "ieee"):
        raise ValueError(f"round_to: overflow={overflow!r} must be 'saturate' or 'ieee'.")
    return _round_to(x, key, float_format(format), overflow == "saturate")


def as_stored(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """x in at least float32, holding exactly the values that a cast to `dtype` would.

    On GPUs XLA drops a cast down that is followed by a cast up. It cannot drop this.
    """
    x = x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)
    if jnp.finfo(dtype).bits >= jnp.finfo(x.dtype).bits:
        return x
    if dtype == jnp.bfloat16 and x.dtype == jnp.float32:
        return _to_bfloat16(x)
    return round_to(x, dtype, overflow="ieee")


def widen(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x in at least float32, without the extra bits that XLA may carry from an earlier step."""
    return as_stored(x, x.dtype)


def narrow(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """A cast to `dtype` that still rounds if the caller casts back up."""
    return as_stored(x, dtype).astype(dtype)


@jax.custom_jvp
def _to_bfloat16(x: Array) -> Array:
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


_to_bfloat16.defjvps(lambda tangent, _, __: tangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _round_bits(x: Array, key: Array | None, target: FloatFormat, saturate: bool) -> Array:
    wide = np.dtype(np.float64 if x.dtype == jnp.float64 else np.float32)
    unsigned, width = np.dtype(f"u{wide.itemsize}").type, 8 * wide.itemsize
    mantissa, bias = jnp.finfo(wide).nmant, jnp.finfo(wide).maxexp - 1

    def bits_of(value: float) -> np.ndarray:
        return np.array(value, wide).view(unsigned)

    bits = lax.bitcast_convert_type(x.astype(wide), unsigned)
    sign = bits & bits_of(-0.0)
    magnitude = bits ^ sign
    exponent = jnp.maximum(magnitude >> mantissa, 1)
    offset = (exponent - 1) << mantissa
    significand = magnitude - offset
    # The source's subnormals may be normal in a target of wider range: count their leading zeros.
    leading = lax.clz(significand).astype(jnp.int32) - (width - 1 - mantissa)
    below_normal = target.min_exponent + bias - exponent.astype(jnp.int32)
    dropped = mantissa - target.mantissa_bits + jnp.maximum(below_normal, -leading)
    dropped = jnp.maximum(dropped, 0).astype(unsigned)
    shift = jnp.minimum(dropped, width - 2)
    significand >>= jnp.minimum(dropped - shift, width - 1)
    low_bits = (unsigned(1) << shift) - 1
    if key is None:
        nudge = ((low_bits >> 1) + ((significand >> shift) & 1)) & low_bits
    else:
        nudge = jax.random.bits(key, x.shape, unsigned) & low_bits
    kept = (significand + nudge) & ~low_bits
    smallest = bits_of(math.ldexp(1, target.min_exponent - target.mantissa_bits))
    rounded = jnp.where(kept == 0, kept, jnp.where(dropped > mantissa, smallest, offset + kept))

    largest = bits_of(_largest_in_both(target, float_format(x.dtype)))
    beyond = largest
    if not saturate and target.has_nan:
        beyond = bits_of(np.inf if target.has_infinity else np.nan)
    rounded = jnp.where(rounded > largest, beyond, rounded)
    first_special = bits_of(np.inf) + unsigned(not target.has_infinity)
    rounded = jnp.where(magnitude >= first_special, magnitude, rounded)
    if not target.has_negative_zero:
        sign = jnp.where(rounded == 0, rounded, sign)
    return lax.bitcast_convert_type(rounded | sign, wide).astype(x.dtype)


@_round_bits.defjvp
def _straight_through(
    target: FloatFormat, saturate: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _round_bits(*primals, target, saturate), tangents[0]


_round_to = jax.jit(_round_bits, static_argnums=(2, 3))


def _largest_in_both(first: FloatFormat, second: FloatFormat) -> float:
    fraction, exponent = math.frexp(min(first.largest, second.largest))
    digits = min(first.mantissa_bits, second.mantissa_bits) + 1
    return math.ldexp(math.floor(math.ldexp(fraction, digits)), exponent - digits)
