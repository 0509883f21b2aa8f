"""What a number format must say."""

from typing import Protocol

import numpy as np
from jaxtyping import Array, Bool, Float

type Wide = Float[Array, "*shape"]  # float32 or float64


class Format(Protocol):
    """It is hashable, since it is static under `jit`."""

    @property
    def spans_rows(self) -> bool:
        """Whether one row, along the last axis, can change how another is rounded."""

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        """To nearest, or stochastically with a key. x's values came from an array of `dtype`."""

    def saturated(self, x: Wide) -> Bool[Array, "*shape"] | None:
        """Where x is over half a step past the format's last value. None if that is not known."""
