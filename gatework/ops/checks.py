"""Argument checks whose messages name the op, the argument and the cure."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gatework.formats import Quantized

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)  # float64 is for references


def floats(op: str, name: str, value: ArrayLike, min_rank: int = 0) -> Array:
    array = jnp.asarray(value)
    if array.dtype not in FLOATS:
        raise TypeError(
            f"{op}: {name} has dtype {array.dtype}; cast it to float32, bfloat16 or float16."
        )
    if array.ndim < min_rank:
        raise ValueError(f"{op}: {name} has shape {array.shape}; it needs {min_rank} or more axes.")
    return array


def weight(op: str, name: str, value: ArrayLike | Quantized, min_rank: int) -> Array | Quantized:
    if not isinstance(value, Quantized):
        return floats(op, name, value, min_rank)
    if value.ndim < min_rank:
        raise ValueError(f"{op}: {name} has shape {value.shape}; it needs {min_rank} or more axes.")
    return value


def integers(op: str, name: str, value: ArrayLike) -> Array:
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} has dtype {array.dtype}; pass integers.")
    return array.astype(jnp.int32)


def booleans(op: str, name: str, value: ArrayLike) -> Array:
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(f"{op}: {name} has dtype {array.dtype}; pass booleans, false on padding.")
    return array.astype(bool)


def shape(
    op: str, name: str, array: Array | np.ndarray | Quantized, expected: Sequence[Any], meaning: str
) -> None:
    if array.shape != tuple(expected):
        raise ValueError(
            f"{op}: {name} has shape {array.shape}; expected {meaning} = {tuple(expected)}."
        )


def one_of(op: str, name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise ValueError(f"{op}: {name}={value!r} must be one of {', '.join(map(repr, options))}.")


def count(op: str, name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{op}: {name}={value!r} must be a Python int (static under jit).")
    if value < minimum:
        raise ValueError(f"{op}: {name}={value} must be at least {minimum}.")
    return int(value)


def within(op: str, name: str, value: Any, allowed: Callable[[Any], Any], meaning: str) -> None:
    """Checks a value that is known now. A traced one is the caller's to handle."""
    if is_traced(value):
        return
    values = np.asarray(value)
    if not jnp.issubdtype(values.dtype, jnp.number):
        raise TypeError(f"{op}: {name}={value!r} must be a number, {meaning}.")
    values = values.astype(np.float64)
    if (wrong := values[~allowed(values)]).size:
        raise ValueError(f"{op}: {name}={wrong[0]:g} must be {meaning}.")


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
