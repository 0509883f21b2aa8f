"""Rounding that no compiler skips."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, DTypeLike, Float, PRNGKeyArray

from gatework.formats.bitwise import round_bits
from gatework.formats.blocks import BlockFormat, number_format, round_blocks
from gatework.formats.floats import FloatFormat, FormatLike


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
            "mxfp4", "mxfp8" and "nvfp4" scale blocks of the last axis, and always saturate.
        overflow: "saturate" gives the largest finite value. "ieee" gives what a cast does:
            infinity, or NaN in a format that has only that.
        key: rounds stochastically with this key, where the default is to nearest, ties to even.
    """
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"round_to: x has dtype {x.dtype}; cast it to a float dtype first.")
    if overflow not in ("saturate", "ieee"):
        raise ValueError(f"round_to: overflow={overflow!r} must be 'saturate' or 'ieee'.")
    target = number_format(format)
    if isinstance(target, BlockFormat) and overflow != "saturate":
        raise ValueError(f"round_to: format={format!r} always saturates; leave out overflow.")
    return _round_to(x, key, target, overflow == "saturate")


def round_rows(
    x: Float[Array, "*shape"], format: FormatLike, axes: int = 1
) -> Float[Array, "*shape"]:
    """`round_to` of each row by itself, where a row is the last `axes` axes.

    NVFP4 has one scale for a whole array. Inside a model that would let a later token, or another
    row of the batch, change how a token is rounded.
    """
    rounded = functools.partial(round_to, format=format)
    target = number_format(format)
    if isinstance(target, BlockFormat) and target.scale is not None:
        for _ in range(x.ndim - axes):
            rounded = jax.vmap(rounded)  # type: ignore[assignment]
    return rounded(x)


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
def _round(x: Array, key: Array | None, target: FloatFormat | BlockFormat, saturate: bool) -> Array:
    if isinstance(target, BlockFormat):
        return narrow(round_blocks(widen(x), key, target), x.dtype)
    return round_bits(x, key, target, saturate)


@_round.defjvp
def _straight_through(
    target: FloatFormat | BlockFormat,
    saturate: bool,
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    return _round(*primals, target, saturate), tangents[0]


_round_to = jax.jit(_round, static_argnums=(2, 3))
