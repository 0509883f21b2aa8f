"""The GPU's product for single rows, as a call that `fusion` can find in a trace."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.ops.backends import kernels
from gatework.ops.row_sums import Weight

# By the name of such a call: the pytree of x, the weight and the experts.
structures: dict[str, Any] = {}


def each_row(
    x: Float[Array, "tokens in"],
    stack: Weight,
    experts: Int32[Array, "tokens k"] | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens k out"]:
    arrays = x, stack, experts
    return _named(jax.tree.structure(arrays), jnp.dtype(dtype))(*arrays)


@functools.cache
def _named(structure: Any, dtype: DTypeLike) -> Callable[..., Array]:
    def call(*arrays: Any) -> Array:
        return kernels("gpu", "products").each_row(*arrays, dtype)

    call.__name__ = f"each_row.{zlib.crc32(str(structure).encode()):08x}"
    structures[call.__name__] = structure
    return jax.jit(call)
