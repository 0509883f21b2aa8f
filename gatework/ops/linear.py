"""A matrix product with a weight stored [out, in]."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, DTypeLike, Float

from gatework.ops import checks
from gatework.ops.backends import Backend, dispatch

_SLICES = 8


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
    if math.prod(x.shape[:-1]) != 1:
        return _dot(x, weight, dtype if dtype == x.dtype == weight.dtype else jnp.float32).astype(
            dtype
        )
    return _one_row(x, weight).astype(dtype)


def multiply_and_sum(
    x: Float[Array, "*batch in"], columns: Callable[[slice], Float[Array, "*#batch out some"]]
) -> Float[Array, "*batch out"]:
    """Each row times its own weight, which is read once and as it is stored.

    Given one row, XLA's dot first copies the whole weight to float32. `columns` gives a range of
    the weight's columns, so that a gather of experts fuses in too.
    """
    width = x.shape[-1]

    def terms(part: slice) -> Array:
        return x[..., None, part].astype(jnp.float32) * columns(part).astype(jnp.float32)

    def whole() -> Array:
        return terms(slice(None)).sum(axis=-1)

    def in_slices() -> Array:
        # On a CPU a plain sum makes that copy as well. Adding slices is one vectorised loop.
        step = width // _SLICES
        partial_sums = sum(terms(slice(n * step, (n + 1) * step)) for n in range(_SLICES))
        return lax.optimization_barrier(partial_sums).sum(axis=-1)

    return whole() if width % _SLICES != 0 else lax.platform_dependent(cpu=in_slices, default=whole)


def _dot(x: Array, weight: Array, result: DTypeLike = jnp.float32) -> Array:
    common = jnp.promote_types(x.dtype, weight.dtype)
    return jnp.einsum(
        "...i,oi->...o",
        x.astype(common),
        weight.astype(common),
        precision="highest" if common == jnp.float32 else "default",
        preferred_element_type=result,
    )


# Under vmap or a derivative, one row is many again, and a dot is the better form.
@jax.custom_batching.custom_vmap
def _unbatched_row(x: Array, weight: Array) -> Array:
    return multiply_and_sum(x, lambda part: weight[:, part])


@_unbatched_row.def_vmap
def _many_rows(_: int, batched: list[bool], x: Array, weight: Array) -> tuple[Array, bool]:
    return jax.vmap(_dot, tuple(0 if mapped else None for mapped in batched))(x, weight), True


@jax.custom_jvp
def _one_row(x: Array, weight: Array) -> Array:
    return _unbatched_row(x, weight)


@_one_row.defjvp
def _derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jax.jvp(_dot, primals, tangents)
