"""The GPU's products that take a formula along, as calls that `fusion` can find in a trace."""

import functools
import zlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.ops.backends import kernels
from gatework.ops.row_sums import Weight


class Fusable(NamedTuple):
    file: str  # of kernels, which has a `fused_rows`
    structure: Any  # the pytree of x and the other arguments
    settings: tuple[tuple[str, Hashable], ...]
    by_row: bool  # only such a kernel takes an epilogue, and the following weight

    def run(self, inputs: list[Array], *others: Any, **formulas: Any) -> tuple[Array, ...]:
        """`inputs` are x alone, or the arrays of the formula `before`."""
        kernel = kernels("gpu", self.file).fused_rows
        return kernel(inputs, *others, **dict(self.settings), **formulas)


by_name: dict[str, Fusable] = {}


def fusable(file: str, *arrays: Any, by_row: bool, **settings: Hashable) -> Array:
    product = Fusable(file, jax.tree.structure(arrays), tuple(settings.items()), by_row)
    return _named(product)(*arrays)


def each_row(
    x: Float[Array, "tokens in"],
    stack: Weight,
    experts: Int32[Array, "tokens k"] | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens k out"]:
    """An expert out of range is read as the nearest. With no `experts`, a token takes the first."""
    arrays = x, stack, experts, None
    return fusable("products", *arrays, by_row=True, dtype=jnp.dtype(dtype))


def mixed_rows(
    x: Float[Array, "tokens*k in"],
    stack: Weight,
    experts: Int32[Array, "tokens k"],
    shares: Float[Array, "tokens k"],
    absent: float,
) -> Float[Array, "tokens 1 out"]:
    """Each pair's product times its share, summed. An expert out of range adds `absent`."""
    settings = {"dtype": x.dtype, "absent": str(absent)}  # NaN would not equal itself
    return fusable("products", x, stack, experts, shares, by_row=True, **settings)


@functools.cache
def _named(product: Fusable) -> Callable[..., Array]:
    def call(x: Array, *others: Any) -> Array:
        return product.run([x], *others)[0]

    call.__name__ = f"fusable.{zlib.crc32(str(product).encode()):08x}"
    by_name[call.__name__] = product
    return jax.jit(call)
