"""Rotary position embedding."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtyping import Array, Float, Int32

from gatework.ops.prepare_attention import rotated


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
        return rotated(x, positions, self.frequencies, self.gain)
