"""A matrix product with a weight stored [out, in]."""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, DTypeLike, Float

from gatework.ops import checks
from gatework.ops.backends import Backend, dispatch


def linear(
    x: Float[ArrayLike, "*batch in"],
    weight: Float[ArrayLike, "out in"],
    *,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Float[Array, "*batch out"]:
    """x @ weight.T, accumulated in float32 and rounded to `out_dtype` (default: x's dtype)."""
    x, weight = checks.floats("linear", "x", x, 1), checks.floats("linear", "weight", weight, 2)
    checks.shape("linear", "weight", weight, (weight.shape[0], x.shape[-1]), "[out, in]")
    dtype = jnp.dtype(x.dtype if out_dtype is None else out_dtype)
    if dtype not in checks.FLOATS:
        raise TypeError(f"linear: out_dtype={dtype} must be float32, bfloat16 or float16.")
    return dispatch("linear", backend, (x, weight), dtype, xla=product)


def product(
    dtype: DTypeLike, x: Float[Array, "*batch in"], weight: Float[Array, "out in"]
) -> Float[Array, "*batch out"]:
    dot = functools.partial(_dot, dtype)
    if math.prod(x.shape[:-1]) != 1:
        return dot(x, weight)
    # For one row, XLA's CPU dot is about a third as fast as a fused multiply and sum.
    cpu = functools.partial(_multiply_and_sum, dtype)
    return lax.platform_dependent(x, weight, cpu=cpu, default=dot)


def _dot(dtype: DTypeLike, x: Array, weight: Array) -> Array:
    common = jnp.promote_types(x.dtype, weight.dtype)
    return jnp.einsum(
        "...i,oi->...o",
        x.astype(common),
        weight.astype(common),
        precision="highest" if common == jnp.float32 else "default",
        preferred_element_type=jnp.float32,
    ).astype(dtype)


def _multiply_and_sum(dtype: DTypeLike, x: Array, weight: Array) -> Array:
    sums = (x.reshape(-1).astype(jnp.float32) * weight.astype(jnp.float32)).sum(axis=-1)
    return sums.reshape(*x.shape[:-1], weight.shape[0]).astype(dtype)
