"""Float32 division that gives the same bits on every device."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike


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
