"""What the reader of each format gives."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from gatework.formats import Quantized
from gatework.formats.quantized import Q8_0_BYTES, Q8_0_GROUP
from gatework.formats.schemes import Scheme
from gatework.layers import Decoder

type Shape = tuple[int, ...]
type Part = np.ndarray | Packed
type Stored = Part | tuple[Part, ...]
# Refuses the arguments of `load` that do not suit a blank model, before a long download.
type Check = Callable[[Decoder], None]

Q8_0 = Scheme("q8_0", Q8_0_GROUP)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A quantized weight as files hold it: GGUF's blocks, or MLX's weight, scales and biases."""

    arrays: tuple[Any, ...]
    scheme: Scheme = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(weight: Quantized) -> "Packed":
        scheme = Scheme(weight.format, weight.group_size)
        return Packed((weight.to_q8_0(),) if scheme == Q8_0 else weight.to_mlx(), scheme)

    @property
    def shape(self) -> Shape:
        *leading, last = self.arrays[-1].shape
        groups = last // Q8_0_BYTES if self.scheme == Q8_0 else last
        return *leading, groups * self.scheme.group_size

    def quantized(self) -> Quantized:
        if self.scheme == Q8_0:
            return Quantized.from_q8_0(*self.arrays)
        bits = int(self.scheme.format.removeprefix("affine"))
        return Quantized.from_mlx(*self.arrays, bits=bits, group_size=self.scheme.group_size)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose headers fit its config, and whose weights are not read yet.

    Attributes:
        model: with blank weights.
        dtype: what `dtype=None` means. None keeps each weight's own.
        weights: given the model's dtype, reads each path's value in turn.
    """

    model: Decoder
    tokenizer: Any
    dtype: np.dtype | None
    weights: Callable[[np.dtype | None], Iterator[tuple[str, Stored]]]
