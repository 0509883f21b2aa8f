"""What the reader of each format gives."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from gatework.checkpoints.slabs import Slabs
from gatework.formats import Quantized
from gatework.formats.quantized import from_file, to_file
from gatework.formats.schemes import Scheme
from gatework.layers import Decoder

type Shape = tuple[int, ...]
type Part = np.ndarray | Packed
type Stored = Part | tuple[Part, ...] | Slabs
# Before a long download, refuses the arguments of `load` that do not suit a blank model. If it is
# told that the stored weights are dense, it also refuses a model that is too large.
type Check = Callable[[Decoder, bool], None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A quantized weight as files hold it: its format's `file_arrays`."""

    arrays: tuple[Any, ...]
    scheme: Scheme = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(weight: Quantized) -> "Packed":
        return Packed(to_file(weight), Scheme(weight.format, weight.group_size))

    @property
    def shape(self) -> Shape:
        *leading, groups = self.scheme.packed_format.groups_in_file(self.arrays)
        return *leading, groups * self.scheme.group_size

    def quantized(self) -> Quantized:
        return from_file(self.arrays, self.scheme.packed_format, self.scheme.group_size)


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
