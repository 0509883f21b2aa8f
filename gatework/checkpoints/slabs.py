"""Large weights, worked a few rows at a time, so that memory peaks near what is kept."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

# Dequantizing or quantizing a slab takes about 10 bytes of scratch for each of its weights.
SLAB_WEIGHTS = 2**20
# XLA on a CPU adopts a host buffer with this alignment, where it would copy any other.
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Slabs:
    """A weight that is not read yet. `read_rows` gives a range of its first axis."""

    shape: tuple[int, ...]
    read_rows: Callable[[slice], Any]

    def joined(self, convert: Callable[[Any], Any] = lambda slab: slab) -> Any:
        """The whole weight on the host. `convert` gives an array, or a pytree of them, by rows."""
        whole: list[np.ndarray] = []
        for rows in _ranges(self.shape):
            arrays, structure = jax.tree.flatten(convert(self.read_rows(rows)))
            whole = whole or [empty((self.shape[0], *x.shape[1:]), x.dtype) for x in arrays]
            for target, values in zip(whole, arrays, strict=True):
                target[rows] = values
        return jax.tree.unflatten(structure, whole)


def _ranges(shape: tuple[int, ...]) -> Iterator[slice]:
    step = max(SLAB_WEIGHTS // math.prod(shape[1:]), 1)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
