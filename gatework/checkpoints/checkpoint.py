"""What the reader of each format gives."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from gatework.checkpoints.slabs import Slabs
from gatework.formats import Quantized
from gatework.formats.quantized import Q8_0_BYTES, Q8_0_GROUP
from gatework.formats.schemes import Scheme
from gatework.layers import Decoder

type Shape = tuple[int, ...]
type Part = np.ndarray | Packed
type Stored = Part | tuple[Part, ...] | Slabs
# Before a long download, refuses the arguments of `load` that do not suit a blank model. If it is
# told that the stored weights are dense, it also refuses a model that is too large.
type Check = Callable[[Decoder, bool], None]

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
        bits, group_size = bits_of(self.scheme), self.scheme.group_size
        return Quantized.from_mlx(*self.arrays, bits=bits, group_size=group_size)


def bits_of(scheme: Scheme) -> int:
    return 8 if scheme == Q8_0 else int(scheme.format.removeprefix("affine"))


def packed_bytes(count: int, scheme: Scheme) -> int:
    """For `count` values, with 16-bit scales and biases."""
    return count * bits_of(scheme) // 8 + count // scheme.group_size * (2 if scheme == Q8_0 else 4)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose headers fit its config, and whose weights are not read yet.

    Attributes:
        model: with blank weights.
        dtype: what `dtype=None` means. None keeps each weight's own.
        weights: given the model's dtype, reads each path's value in turn.
        stored_bytes: the size of each weight that keeps its own format.
    """

    model: Decoder
    tokenizer: Any
    dtype: np.dtype | None
    weights: Callable[[np.dtype | None], Iterator[tuple[str, Stored]]]
    stored_bytes: Mapping[str, int]
