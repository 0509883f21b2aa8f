"""What a number format must say."""

from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Array, Bool, Float, Int32

type Wide = Float[Array, "*shape"]  # float32 or float64
type Codes = Int32[Array, "*shape"]
type Factors = tuple[Float[Array, "*rows groups"], ...]


class Format(Protocol):
    """It is hashable, since it is static under `jit`."""

    @property
    def spans_rows(self) -> bool:
        """Whether one row, along the last axis, can change how another is rounded."""

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        """To nearest, or stochastically with a key. x's values came from an array of `dtype`."""

    def saturated(self, x: Wide) -> Bool[Array, "*shape"] | None:
        """Where x is over half a step past the format's last value. None if that is not known."""


@runtime_checkable
class Coded(Protocol):
    """A format that can also give its rounded values as small codes, and factors for each group."""

    @property
    def bits(self) -> int | None:
        """Of a code. None if this format has no codes after all."""

    @property
    def group(self) -> int | None:
        """The neighbours that share their factors. None is a whole row."""

    def encoded(self, x: Wide, key: Array | None, dtype: np.dtype) -> tuple[Codes, Factors]:
        """What `rounded` gives. Factors are in the dtype to keep them in, and carry any NaN."""

    def decoded(self, codes: Codes, factors: tuple[Wide, ...], dtype: np.dtype) -> Wide:
        """Here the factors are float32, and repeated for each code."""
