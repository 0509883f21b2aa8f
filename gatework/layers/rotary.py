"""Rotary position embedding."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from gatework.formats.floats import wide


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns the pairs (i, i + n) of a head, for n frequencies. The rest of it is unchanged."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    gain: float = 1.0
    # The config's entries that gave it, for a writer to state again.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __call__(
        self, x: Float[Array, "B T H D"], positions: Int32[Array, "#B T"]
    ) -> Float[Array, "B T H D"]:
        pairs, dtype = len(self.frequencies), wide(x.dtype)
        angles = positions[..., None, None].astype(dtype) * np.array(self.frequencies, dtype)
        cos, sin = self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        turned = first * cos - second * sin, second * cos + first * sin
        return jnp.concatenate([*(half.astype(x.dtype) for half in turned), rest], axis=-1)
