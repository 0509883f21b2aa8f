"""A user's function as a format."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gatework.formats.fingerprints import Keyed
from gatework.formats.protocol import Wide


@dataclasses.dataclass(frozen=True, repr=False)
class Function:
    """Equal to another only if both compute the same. See `Keyed`."""

    keyed: Keyed
    spans_rows = True

    @classmethod
    def of(cls, function: Callable[..., Array]) -> "Function":
        return function if isinstance(function, cls) else cls(Keyed.of(function))

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        return self.keyed.value(*args, **kwargs)

    def __repr__(self) -> str:
        return getattr(self.keyed.value, "__name__", None) or repr(self.keyed.value)

    @property
    def takes_key(self) -> bool:
        try:
            return "key" in inspect.signature(self.keyed.value).parameters
        except ValueError:  # a builtin with no signature
            return False

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        if self.keyed.reusable and Keyed.of(self.keyed.value) != self.keyed:
            raise ValueError(
                f"format={self!r} reads a value that has changed since its Precision was made. "
                "Make a new Precision from the function."
            )
        if key is not None and not self.takes_key:
            raise ValueError(
                f"format={self!r} cannot round stochastically. Give the function a `key` "
                "parameter, or leave out the key or seed."
            )
        result = self(x) if key is None else self(x, key=key)
        if (shape := getattr(result, "shape", None)) != x.shape:
            raise ValueError(f"format={self!r} must give an array of shape {x.shape}, not {shape}.")
        return jnp.asarray(result).astype(x.dtype)

    def saturated(self, x: Wide) -> None:
        return None
