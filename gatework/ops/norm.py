"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gatework.formats.floats import wide


@jax.named_scope("rms_norm")
def rms_norm(x: Float[Array, "*batch size"], eps: float) -> Float[Array, "*batch size"]:
    """x over its root mean square, in float32."""
    x = x.astype(wide(x.dtype))
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
