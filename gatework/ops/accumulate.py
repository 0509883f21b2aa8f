"""Products whose running sum is rounded as it goes, in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gatework.formats.floats import wide
from gatework.formats.rounding import key_of, round_rows, widen
from gatework.formats.vocabulary import FormatLike


@jax.named_scope("accumulate")
def accumulated(
    x: Float[Array, "*batch in"],
    weight: Float[Array, "out in"],
    format: FormatLike,
    every: int,
    seed: int | None = None,
) -> Float[Array, "*batch out"]:
    """x @ weight.T. Each run of `every` terms is added in float32, and the total then rounded.

    With a seed, every row of x meets the same noise, so its place in the batch does not matter.
    """
    every, key, dtype = min(every, x.shape[-1]), key_of(seed), wide(x.dtype)

    def in_runs(y: Array) -> Array:
        y = jnp.pad(widen(y), [(0, 0)] * (y.ndim - 1) + [(0, -y.shape[-1] % every)])
        return jnp.moveaxis(y.reshape(*y.shape[:-1], -1, every), -2, 0).astype(dtype)

    def add(total: Array, run: tuple[Array, Array, Array]) -> tuple[Array, None]:
        index, inputs, weights = run
        total += jnp.einsum("...i,oi->...o", inputs, weights, precision="highest")
        if key is None:
            return round_rows(total, format), None
        keys = jnp.broadcast_to(jax.random.fold_in(key, index), x.shape[:-1])
        return round_rows(total, format, key=keys), None

    runs = jnp.arange(-(-x.shape[-1] // every)), in_runs(x), in_runs(weight)
    return lax.scan(add, jnp.zeros((*x.shape[:-1], len(weight)), dtype), runs)[0]
