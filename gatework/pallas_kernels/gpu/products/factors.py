"""A packed weight's scales, biases and outer factors, as a kernel takes them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from gatework.formats import Quantized
from gatework.formats.bitwise import from_bits


def factors_of(weight: Quantized) -> list[Shaped[Array, "*batch _"]]:
    """In that order. Mosaic cannot convert every 8-bit float, so those go as their bits."""
    leaves = jax.tree.leaves(weight)[1:]
    return [lax.bitcast_convert_type(x, jnp.uint8) if _is_small_float(x) else x for x in leaves]


def columns_of_factors(weight: Quantized) -> list[int]:
    """How many columns share one entry of each."""
    return [weight.shape[-1] // leaf.shape[-1] for leaf in jax.tree.leaves(weight)[1:]]


def scale_and_bias(
    weight: Quantized, loaded: Sequence[Shaped[Array, "*shape"]]
) -> list[Float[Array, "*shape"]]:
    """From the entries of `factors_of` at one group: its scale, and its bias if it has one."""
    count, leaves = 1 + weight.packed_format.has_biases, jax.tree.leaves(weight)[1:]
    values = [
        from_bits(x.astype(jnp.int32), leaf.dtype) if _is_small_float(leaf) else x
        for x, leaf in zip(loaded, leaves, strict=True)
    ]
    for index, outer in enumerate(values[count:]):
        values[index] = values[index].astype(jnp.float32) * outer.astype(jnp.float32)
    return values[:count]


def _is_small_float(x: Array) -> bool:
    return x.dtype.itemsize == 1 and jnp.issubdtype(x.dtype, jnp.floating)
