"""Quantizes an array, code for code as gguf and MLX do."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gatework.formats import packing
from gatework.formats.packing import in_runs, joined_runs
from gatework.formats.quantized import AFFINE_BITS, GROUP_SIZES, Q8_0_GROUP, Q8_0_ZERO, Quantized
from gatework.formats.rounding import widen

FORMATS = ("q8_0", *(f"affine{bits}" for bits in AFFINE_BITS))
_LEAST_SCALE = 1e-7


class Scheme(NamedTuple):
    format: str
    group_size: int


def scheme(format: object, group_size: int | None = None) -> Scheme:
    if not isinstance(format, str) or format.lower() not in FORMATS:
        raise ValueError(f"quantize: format={format!r} must be one of {', '.join(FORMATS)}.")
    format = format.lower()
    sizes, default = ((Q8_0_GROUP,), Q8_0_GROUP) if format == "q8_0" else (GROUP_SIZES, 64)
    if group_size is not None and group_size not in sizes:
        raise ValueError(f"quantize: group_size={group_size!r} must be in {sizes} for {format}.")
    return Scheme(format, int(group_size or default))


def quantize_array(
    weight: Float[ArrayLike, "*batch in"], scheme: Scheme, name: str = "the array"
) -> Quantized:
    """No gradient passes. Under jit, a weight that cannot be stored gives NaN or inf scales."""
    weight = jnp.asarray(weight)
    if weight.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise TypeError(
            f"quantize: {name} has dtype {weight.dtype}; cast it to float32, bfloat16 or float16."
        )
    if weight.ndim == 0 or weight.shape[-1] % scheme.group_size:
        raise ValueError(
            f"quantize: {name} has shape {weight.shape}, and group_size={scheme.group_size} must "
            "divide its last axis. Pad that axis, or choose a smaller group."
        )
    result, storable = _quantize(weight, scheme)
    if isinstance(storable, jax.core.Tracer) or storable:
        return result
    if not jnp.isfinite(weight).all():
        raise ValueError(f"quantize: {name} holds NaN or infinity; replace those values first.")
    raise ValueError(
        f"quantize: {name} reaches {float(jnp.abs(weight).max()):g}, so a scale of {scheme.format} "
        f"overflows {result.scales.dtype}. Scale it down, or quantize a float32 copy to affine8."
    )


@functools.partial(jax.jit, static_argnums=1)
def _quantize(weight: Array, scheme: Scheme) -> tuple[Quantized, Array]:
    groups = in_runs(widen(lax.stop_gradient(weight)), scheme.group_size)
    if scheme.format == "q8_0":
        bits, dtype, (codes, *factors) = 8, jnp.dtype("float16"), _q8_0(groups)
    else:
        bits, dtype = int(scheme.format.removeprefix("affine")), weight.dtype
        codes, *factors = _affine(groups, bits)
    finite = jnp.isfinite(groups).all(axis=-1, keepdims=True)
    scales, *biases = (jnp.where(finite, x, jnp.nan)[..., 0].astype(dtype) for x in factors)
    words = packing.pack(joined_runs(codes).astype(jnp.uint32), bits)
    result = Quantized(words, scales, biases[0] if biases else None, bits, scheme.group_size)
    return result, jnp.isfinite(widen(scales)).all()


def _q8_0(groups: Float[Array, "*batch 32"]) -> tuple[Array, ...]:
    scales = divide(jnp.abs(groups).max(axis=-1, keepdims=True), 127)
    inverse = jnp.where(scales >= jnp.finfo(jnp.float32).tiny, divide(1, scales), 0)
    return lax.round(groups * inverse, lax.RoundingMethod.AWAY_FROM_ZERO) + Q8_0_ZERO, scales


def _affine(groups: Float[Array, "*batch group"], bits: int) -> tuple[Array, ...]:
    """Code 0 is the group's end of larger magnitude, and the scale is nudged so that 0 is exact."""
    top = 2**bits - 1
    low, high = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
    step, from_low = jnp.maximum(divide(high - low, top), _LEAST_SCALE), abs(low) > abs(high)
    step, anchor = jnp.where(from_low, step, -step), jnp.where(from_low, low, high)
    steps_to_zero = jnp.rint(divide(anchor, step))
    scales = jnp.where(steps_to_zero == 0, step, divide(anchor, steps_to_zero))
    biases = jnp.where(steps_to_zero == 0, 0, anchor)
    return jnp.clip(jnp.rint(divide(groups - biases, scales)), 0, top), scales, biases


def divide(a: ArrayLike, b: ArrayLike) -> Array:
    """IEEE division. XLA multiplies by the inverse of a constant, and accelerators approximate."""
    a, b = jnp.broadcast_arrays(jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32))
    b = lax.optimization_barrier(b)
    return lax.platform_dependent(a, b, cpu=lax.div, default=lambda a, b: corrected(a / b, a, b))


def corrected(quotient: Array, a: Array, b: Array) -> Array:
    """One Newton step on a quotient that is a few places off, from its remainder."""
    remainder = a
    for quotient_half in _halves(quotient):
        for divisor_half in _halves(b):
            remainder -= quotient_half * divisor_half
    return jnp.where(jnp.isfinite(remainder), quotient + remainder / b, quotient)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two terms of 12 bits each, whose products are exact in float32."""
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -4096, jnp.float32)
    return high, x - high
