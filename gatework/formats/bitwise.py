"""Float formats in integer arithmetic, which no compiler skips or flushes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.formats.floats import FloatFormat, float_format


def round_bits(
    x: Float[Array, "*shape"],
    key: Array | None,
    target: FloatFormat,
    saturate: bool = True,
    power: Int32[Array, "*#shape"] | None = None,
) -> Float[Array, "*shape"]:
    """Rounds to the values of `target`, or to 2**power times those if a power is given."""
    wide = np.dtype(np.float64 if x.dtype == jnp.float64 else np.float32)
    unsigned, width = np.dtype(f"u{wide.itemsize}").type, 8 * wide.itemsize
    mantissa, bias = jnp.finfo(wide).nmant, jnp.finfo(wide).maxexp - 1

    def pattern(value: float) -> np.ndarray:
        return np.array(value, wide).view(unsigned)

    min_exponent: Array | int = target.min_exponent
    smallest: Array | np.ndarray = pattern(2.0 ** (target.min_exponent - target.mantissa_bits))
    largest: Array | np.ndarray = pattern(_largest_in_both(target, float_format(x.dtype)))
    if power is not None:
        min_exponent += power
        field = min_exponent - target.mantissa_bits + bias  # 0 or less for a subnormal
        smallest = jnp.maximum(field, 1).astype(unsigned) << mantissa
        smallest >>= jnp.maximum(1 - field, 0).astype(unsigned)
        largest += power.astype(unsigned) << mantissa

    bits = lax.bitcast_convert_type(x.astype(wide), unsigned)
    sign = bits & pattern(-0.0)
    magnitude = bits ^ sign
    exponent = jnp.maximum(magnitude >> mantissa, 1)
    offset = (exponent - 1) << mantissa
    significand = magnitude - offset
    # The source's subnormals may be normal in a target of wider range: count their leading zeros.
    leading = lax.clz(significand).astype(jnp.int32) - (width - 1 - mantissa)
    below_normal = min_exponent + bias - exponent.astype(jnp.int32)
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
    rounded = jnp.where(kept == 0, kept, jnp.where(dropped > mantissa, smallest, offset + kept))

    beyond = largest
    if not saturate and target.has_nan:
        beyond = pattern(np.inf if target.has_infinity else np.nan)
    rounded = jnp.where(rounded > largest, beyond, rounded)
    first_special = pattern(np.inf) + unsigned(not target.has_infinity)
    rounded = jnp.where(magnitude >= first_special, magnitude, rounded)
    if not target.has_negative_zero:
        sign = jnp.where(rounded == 0, rounded, sign)
    return lax.bitcast_convert_type(rounded | sign, wide).astype(x.dtype)


def _largest_in_both(first: FloatFormat, second: FloatFormat) -> float:
    fraction, exponent = math.frexp(min(first.largest, second.largest))
    digits = min(first.mantissa_bits, second.mantissa_bits) + 1
    return math.ldexp(math.floor(math.ldexp(fraction, digits)), exponent - digits)


def from_bits(bits: Int32[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """The float32 values of a narrow float's bits, even inside a kernel that lacks its dtype."""
    info = jnp.finfo(dtype)
    if info.nmant == 0:  # e8m0 is float32's own exponent
        return jnp.where(bits == 255, jnp.nan, lax.bitcast_convert_type(bits << 23, jnp.float32))
    format, sign = float_format(dtype), 2 ** (info.bits - 1)
    magnitude = bits & sign - 1
    rebased = (magnitude << 23 - info.nmant) + (126 + info.minexp << 23)
    subnormal = magnitude.astype(jnp.float32) * float(info.smallest_subnormal)
    normal = lax.bitcast_convert_type(rebased, jnp.float32)
    value = jnp.where(magnitude < 2**info.nmant, subnormal, normal)
    if format.has_infinity:
        value = jnp.where(magnitude == sign - 2**info.nmant, jnp.inf, value)
    if format.has_nan:
        last = sign - 2**info.nmant if format.has_infinity else sign - 2
        value = jnp.where(magnitude > last, jnp.nan, value)
    return jnp.where(bits >= sign, -value, value)


def bits_of(values: Float[Array, "*shape"], dtype: DTypeLike) -> Int32[Array, "*shape"]:
    """The inverse of `from_bits`, for finite float32 values that a signed `dtype` holds."""
    info, magnitude = jnp.finfo(dtype), jnp.abs(values)
    rebased = lax.bitcast_convert_type(magnitude, jnp.int32) - (126 + info.minexp << 23)
    subnormal = (magnitude / float(info.smallest_subnormal)).astype(jnp.int32)
    bits = jnp.where(magnitude < float(info.tiny), subnormal, rebased >> 23 - info.nmant)
    return bits | jnp.signbit(values).astype(jnp.int32) << info.bits - 1
