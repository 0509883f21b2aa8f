"""Rounding that no compiler skips."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, DTypeLike, Float, PRNGKeyArray

from gatework.formats.bitwise import round_bits
from gatework.formats.elements import Floats
from gatework.formats.functions import Function
from gatework.formats.protocol import Format
from gatework.formats.vocabulary import FormatLike, number_format


def round_to(
    x: Float[ArrayLike, "*shape"],
    format: FormatLike,
    *,
    overflow: Literal["saturate", "ieee"] = "saturate",
    key: PRNGKeyArray | None = None,
) -> Float[Array, "*shape"]:
    """Rounds x's values to `format` and returns them in x's dtype. The gradient is 1.

    Args:
        format: a float dtype or its name; (exponent bits, mantissa bits) in IEEE style; a block
            format such as "mxfp4" or "nvfp4"; a packed one such as "q8_0" or ("affine4", 32); a
            `Scaled`; a tuple of values; or a function from array to array.
        overflow: "saturate" gives the largest finite value. "ieee" gives what a cast does:
            infinity, or NaN in a format that has only that. Only float formats take it.
        key: rounds stochastically with this key, where the default is to nearest, ties to even.
    """
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"round_to: x has dtype {x.dtype}; cast it to a float dtype first.")
    if overflow not in ("saturate", "ieee"):
        raise ValueError(f"round_to: overflow={overflow!r} must be 'saturate' or 'ieee'.")
    target = number_format(format)
    if not isinstance(target, Floats) and overflow != "saturate":
        raise ValueError(f"round_to: format={format!r} always saturates; leave out overflow.")
    if x.size == 0:
        return x
    if isinstance(target, Function):  # outside jit, since it may read traced values
        return _in_place_of(x, _through(target, lax.stop_gradient(x), key))
    return _round_to(x, key, target, overflow == "saturate")


def round_rows(
    x: Float[Array, "*shape"], format: FormatLike, axes: int = 1, key: PRNGKeyArray | None = None
) -> Float[Array, "*shape"]:
    """`round_to` of each row by itself, where a row is the last `axes` axes.

    NVFP4 has one scale for a whole array, and a function may do anything. Inside a model that would
    let a later token, or another row of the batch, change how a token is rounded.

    Args:
        key: has some of x's leading axes, and is split along the rest.
    """
    return by_rows(round_to, x, format, axes, key)


def by_rows[T](
    function: Callable[..., T], x: Array, format: FormatLike, axes: int, key: PRNGKeyArray | None
) -> T:
    if x.ndim <= axes or (key is None and not number_format(format).spans_rows):
        return function(x, format, key=key)
    if key is not None and key.ndim == 0:
        key = jax.random.split(key, x.shape[0])
    return jax.vmap(lambda x, key: by_rows(function, x, format, axes, key))(x, key)


def key_of(seed: int | None) -> PRNGKeyArray | None:
    return None if seed is None else jax.random.key(seed, impl="threefry2x32")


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


def _through(target: Format, x: Array, key: Array | None) -> Array:
    return narrow(target.rounded(widen(x), key, x.dtype), x.dtype)


@jax.custom_jvp
def _in_place_of(x: Array, rounded: Array) -> Array:
    return rounded


_in_place_of.defjvp(lambda primals, tangents: (_in_place_of(*primals), tangents[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _round(x: Array, key: Array | None, target: Format, saturate: bool) -> Array:
    if isinstance(target, Floats):  # on x's own bits, which keeps the result within its dtype
        return round_bits(x, key, target.format, saturate)
    return _through(target, x, key)


@_round.defjvp
def _straight_through(
    target: Format,
    saturate: bool,
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    return _round(*primals, target, saturate), tangents[0]


_round_to = jax.jit(_round, static_argnums=(2, 3))
