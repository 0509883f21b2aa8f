"""Moves each row's padding to its end and back, so that layers see only a count of tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32


class Packing(NamedTuple):
    counts: Int32[Array, " B"] | None = None
    order: Int32[Array, "B T"] | None = None  # where each packed token came from

    @classmethod
    def of(cls, mask: Bool[Array, "B T"] | None) -> "Packing":
        if mask is None:
            return cls()
        return cls(mask.sum(axis=1, dtype=jnp.int32), jnp.argsort(~mask, axis=1, stable=True))

    def pack[T](self, tree: T, axes: tuple[int, ...] = (1,)) -> T:
        return tree if self.order is None else _permute(tree, self.order, axes)

    def unpack[T](self, tree: T, axes: tuple[int, ...] = (1,)) -> T:
        return tree if self.order is None else _permute(tree, jnp.argsort(self.order, axis=1), axes)


def _permute[T](tree: T, order: Array, axes: tuple[int, ...]) -> T:
    def permuted(x: Array) -> Array:
        for axis in axes:
            x = x.swapaxes(1, axis) if axis > 1 else x
            x = x[jnp.arange(order.shape[0])[:, None], order]
            x = x.swapaxes(1, axis) if axis > 1 else x
        return x

    return jax.tree.map(permuted, tree)
