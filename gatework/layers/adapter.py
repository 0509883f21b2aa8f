"""A low-rank adapter, which a linear layer or a stack of experts adds to its product."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from gatework import ops
from gatework.formats.floats import wide
from gatework.layers.weights import Blank
from gatework.ops.backends import invariant

# Set where state cannot be carried, as in generation. Adapters then drop nothing.
without_dropout = jax.make_user_context(False)

_KEYS = "threefry2x32"  # whatever JAX's default is, since the key is saved


def _times(x: Array, weight: Array) -> Array:
    if invariant.value:
        return ops.linear(x, weight)
    return jnp.einsum("...i,oi->...o", x, weight, precision="highest")


class Settings(NamedTuple):
    rank: int
    alpha: float
    dropout: float = 0.0


class Adapter(nnx.Module):
    """Stands for alpha / rank * b @ a, a change to a weight of `shape`.

    Attributes:
        key: dropout's random key, as integers so that it is saved like any weight.
        deterministic: no dropout. `model.eval()` sets it, and `model.train()` clears it.
    """

    def __init__(self, shape: tuple[int, ...], settings: Settings) -> None:
        *experts, outputs, inputs = shape
        self.a = nnx.LoRAParam(Blank((*experts, settings.rank, inputs)), float32=True)
        self.b = nnx.LoRAParam(Blank((*experts, outputs, settings.rank)), float32=True)
        key: Any = Blank((2,))
        self.key = nnx.RngState(key) if settings.dropout else None
        self.rank, self.alpha, self.dropout = settings
        self.deterministic = True

    @property
    def settings(self) -> Settings:
        return Settings(self.rank, self.alpha, self.dropout)

    def __call__(
        self, x: Float[Array, "*batch in"], times: Callable[[Array, Array], Array] = _times
    ) -> Float[Array, "*batch out"]:
        """In float32. `times(x, weight)` is the product with `a` or `b`."""
        x = x.astype(wide(x.dtype))
        if self.key is not None and not (self.deterministic or without_dropout.value):
            now, later = jax.random.split(jax.random.wrap_key_data(self.key[...], impl=_KEYS))
            self.key.set_value(jax.random.key_data(later))
            kept = jax.random.bernoulli(now, 1 - self.dropout, x.shape)
            x = jnp.where(kept, x / (1 - self.dropout), 0)
        return times(times(x, self.a[...]) * (self.alpha / self.rank), self.b[...])

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def change(self) -> Float[Array, "*experts out in"]:
        return jnp.matmul(self.b[...], self.a[...], precision="highest") * (self.alpha / self.rank)
