"""The short causal convolution of each channel by itself."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from gatework.formats.floats import wide

type History = Float[Array, "B width-1 channels"]


@jax.named_scope("convolve")
def convolve(
    x: Float[Array, "B T channels"],
    history: History,
    taps: Float[Array, "channels 1 width"],
    bias: Float[Array, " channels"] | None = None,
    counts: Int32[Array, " B"] | None = None,
) -> tuple[Float[Array, "B T channels"], History]:
    """Gives a float32 result, and the history after each row's first `counts` tokens."""
    length, width = x.shape[1], taps.shape[2]
    inputs, taps = jnp.concatenate([history, x], axis=1), taps.astype(wide(x.dtype))
    out = jnp.zeros((), taps.dtype) if bias is None else bias
    for tap in range(width):
        out += inputs[:, tap : tap + length] * taps[:, 0, tap]
    if counts is None:
        return out, inputs[:, length:]
    latest = counts[:, None] + jnp.arange(width - 1)
    return out, jnp.take_along_axis(inputs, latest[..., None], axis=1, mode="clip")
