"""What a format of packed weights must say."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float, UInt

type Groups = Float[Array, "*batch groups group_size"]
type PerGroup = Float[Array, "*batch groups 1"]


class Fields(NamedTuple):
    """The arrays of a `Quantized`."""

    codes: UInt[Array, "*batch words"]
    scales: Float[Array, "*batch groups"]
    biases: Float[Array, "*batch groups"] | None


class PackedFormat(Protocol):
    """Unsigned codes of `bits` bits, with a scale and perhaps a bias for each group of columns.

    It is hashable, since it is static under `jit`.
    """

    @property
    def name(self) -> str: ...

    @property
    def bits(self) -> int: ...

    @property
    def group_sizes(self) -> tuple[int, ...]:
        """Multiples of 32, so that a group fills whole words."""

    @property
    def default_group_size(self) -> int: ...

    @property
    def has_biases(self) -> bool: ...

    @property
    def for_routers(self) -> str:
        """The format of a model's routers, which need 8 bits, when the rest has this one."""

    @property
    def fusable(self) -> bool:
        """Whether a product may read the codes itself, in place of calling `decode`.

        They must lie in planes, and a value must be code * scale + bias, or with no biases
        (code - zero_code) * scale.
        """

    @property
    def zero_code(self) -> int: ...

    @property
    def file_arrays(self) -> tuple[str, ...]:
        """A name for each of the arrays that a file holds."""

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        """The dtype that scales and biases are rounded to, for a weight of this dtype."""

    def encode(self, groups: Groups) -> tuple[Groups, PerGroup, PerGroup | None]:
        """The codes, scales and biases of float32 values, all in float32."""

    def decode(self, codes: Groups, scales: PerGroup, biases: PerGroup | None) -> Groups:
        """The inverse of `encode`, in float32."""

    def to_file(self, fields: Fields) -> tuple[Array, ...]:
        """The `file_arrays`. Unlike the layout in memory, theirs never changes."""

    def from_file(self, arrays: Sequence[Array | np.ndarray], group_size: int) -> Fields:
        """The inverse of `to_file`. It raises if the arrays do not fit together."""

    def groups_in_file(self, arrays: Sequence[Array | np.ndarray]) -> tuple[int, ...]:
        """The shape of the scales that `from_file` would give."""
