"""Gated activations and the logit softcap, with a choice of where they round."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike, Float

from gatework.formats.policy import ROUNDINGS, Rounding
from gatework.formats.rounding import as_stored, narrow, widen
from gatework.graphs.graph import compiled
from gatework.ops import checks

type Kind = Literal["gelu", "silu", "sigmoid"]

_GELU_CUBIC, _GELU_SCALE = 0.044715, 0.7978845608028654
# Past this the sigmoid inside GELU is 0 or 1, and the cube could overflow the gradient.
_GELU_SATURATES = 30.0


@compiled(shapeless=True, static_argnames="rounding")
def geglu(
    gate: Float[ArrayLike, "*#shape"],
    x: Float[ArrayLike, "*#shape"],
    *,
    rounding: Rounding = "stepwise",
) -> Float[Array, "*shape"]:
    """gelu(gate) * x, with GELU's tanh form."""
    return _gated("geglu", "gelu", gate, x, rounding)


@compiled(shapeless=True, static_argnames="rounding")
def swiglu(
    gate: Float[ArrayLike, "*#shape"],
    x: Float[ArrayLike, "*#shape"],
    *,
    rounding: Rounding = "stepwise",
) -> Float[Array, "*shape"]:
    """silu(gate) * x."""
    return _gated("swiglu", "silu", gate, x, rounding)


@compiled(shapeless=True, static_argnames="rounding")
def sigmoid_gate(
    gate: Float[ArrayLike, "*#shape"],
    x: Float[ArrayLike, "*#shape"],
    *,
    rounding: Rounding = "stepwise",
) -> Float[Array, "*shape"]:
    """sigmoid(gate) * x."""
    return _gated("sigmoid_gate", "sigmoid", gate, x, rounding)


@compiled(shapeless=True, shapes="..., 2*n", static_argnames="rounding")
def packed_swiglu(
    gate_up: Float[ArrayLike, "*batch 2*n"], *, rounding: Rounding = "once"
) -> Float[Array, "*batch n"]:
    """SwiGLU of the two halves of the last axis, gate first."""
    gate_up = checks.floats("packed_swiglu", "gate_up", gate_up, min_rank=1)
    half, odd = divmod(gate_up.shape[-1], 2)
    if odd != 0:
        raise ValueError(f"packed_swiglu: gate_up has shape {gate_up.shape}; its last axis is odd.")
    return _gated("packed_swiglu", "silu", gate_up[..., :half], gate_up[..., half:], rounding)


@compiled(shapeless=True, static_argnames="dtype")
def precise_swiglu(
    gate: Float[ArrayLike, "*#shape"],
    x: Float[ArrayLike, "*#shape"],
    *,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*shape"]:
    """silu(gate) * x in float32, rounded once to `dtype` (default: x's)."""
    gate, x = _operands("precise_swiglu", gate=gate, x=x)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"precise_swiglu: dtype={dtype!r} must be a float dtype.")
    return narrow(_unrounded("silu", widen(gate), widen(x)), x.dtype if dtype is None else dtype)


@compiled(shapeless=True)
def logit_softcap(
    x: Float[ArrayLike, "*shape"], cap: float | Float[ArrayLike, "*#shape"]
) -> Float[Array, "*shape"]:
    """cap * tanh(x / cap) in float32, rounded once to x's dtype. A new cap compiles nothing."""
    x, cap = _operands("logit_softcap", x=x, cap=jnp.asarray(cap, jnp.float32))
    return narrow(cap * _tanh(widen(x) / cap), x.dtype)


def _operands(op: str, **named: ArrayLike) -> list[Array]:
    """The arguments as float arrays. A Python number takes the dtype of the other."""
    arrays = {name: jnp.asarray(value) for name, value in named.items()}
    for name, array in arrays.items():
        if not (array.weak_type or jnp.issubdtype(array.dtype, jnp.floating)):
            raise TypeError(f"{op}: {name} has dtype {array.dtype}; cast it to a float dtype.")
    shapes = [array.shape for array in arrays.values()]
    if any(a != b and 1 not in (a, b) for a, b in zip(*(s[::-1] for s in shapes), strict=False)):
        raise ValueError(f"{op}: the shapes of {' and '.join(arrays)}, {shapes}, do not broadcast.")
    common = jnp.result_type(*arrays.values(), float)
    return [array.astype(common) if array.weak_type else array for array in arrays.values()]


def _gated(op: str, kind: Kind, gate: ArrayLike, x: ArrayLike, rounding: Rounding) -> Array:
    checks.one_of(op, "rounding", rounding, ROUNDINGS)
    gate, x = _operands(op, gate=gate, x=x)
    product = _rounded(kind, rounding, gate.dtype, widen(gate), widen(x))
    return narrow(product, jnp.result_type(gate, x))


def _tanh(x: Array) -> Array:
    """XLA's tanh is a few ulps off where this form is within one."""
    size = jnp.abs(x)
    return jnp.where(size < 1, jnp.tanh(x), jnp.copysign(1 - 2 * jax.nn.sigmoid(-2 * size), x))


def _activation(kind: Kind, gate: Array) -> Array:
    if kind == "gelu":
        # (1 + tanh u) / 2 is sigmoid(2u), which does not cancel in the negative tail.
        near = jnp.clip(gate, -_GELU_SATURATES, _GELU_SATURATES)
        return gate * jax.nn.sigmoid(2 * _GELU_SCALE * (near + _GELU_CUBIC * near**3))
    return gate * jax.nn.sigmoid(gate) if kind == "silu" else jax.nn.sigmoid(gate)


def _unrounded(kind: Kind, gate: Array, x: Array) -> Array:
    return _activation(kind, gate) * x


def _stepwise(kind: Kind, gate: Array, dtype: np.dtype) -> Array:
    rounded: Callable[[Array], Array] = functools.partial(as_stored, dtype=dtype)
    if kind == "gelu":
        cubic, scale = (
            float(np.asarray(value).astype(dtype)) for value in (_GELU_CUBIC, _GELU_SCALE)
        )
        inner = rounded(gate + rounded(cubic * rounded(gate**3)))
        one_plus_tanh = rounded(1 + rounded(_tanh(rounded(scale * inner))))
        return rounded(rounded(0.5 * gate) * one_plus_tanh)
    tail = 1 / (1 + rounded(jnp.exp(jnp.abs(gate))))
    sigmoid = rounded(jnp.where(gate < 0, tail, 1 - tail))
    return rounded(gate * sigmoid) if kind == "silu" else sigmoid


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _rounded(kind: Kind, rounding: Rounding, dtype: np.dtype, gate: Array, x: Array) -> Array:
    """The product before its own rounding."""
    if rounding == "stepwise":
        return _stepwise(kind, gate, dtype) * x
    activation = _activation(kind, gate)
    return (as_stored(activation, dtype) if rounding == "activation" else activation) * x


@_rounded.defjvp
def _derivative_of_unrounded(
    kind: Kind,
    rounding: Rounding,
    dtype: np.dtype,
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    tangent = jax.jvp(functools.partial(_unrounded, kind), primals, tangents)[1]
    return _rounded(kind, rounding, dtype, *primals), tangent
