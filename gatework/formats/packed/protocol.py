"""What a format of packed weights must say."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, Shaped

from gatework.formats.division import divide
from gatework.formats.elements import to_whole
from gatework.formats.packing import PLANAR_BITS, RUN

type Groups = Float[Array, "*batch groups group_size"]
type PerGroup = Float[Array, "*batch groups"]
type Values = Float[Array, "*shape"]
type Codes = Int32[Array, "*shape"]
type Factors = Float[Array, "*#shape"]
type FileArrays = Sequence[Array | np.ndarray]


class Fields(NamedTuple):
    """The arrays of a `Quantized`. `outer` multiplies the scales, and then any biases."""

    codes: Shaped[Array, "*batch _"]
    scales: Shaped[Array, "*batch groups"]
    biases: Shaped[Array, "*batch groups"] | None = None
    outer: tuple[Float[Array, "*batch blocks"], ...] = ()

    def factors(self) -> tuple[PerGroup, PerGroup | None]:
        """Each group's scale and bias, in float32."""
        factors = [x.astype(jnp.float32) for x in jax.tree.leaves((self.scales, self.biases))]
        for index, outer in enumerate(self.outer):
            factors[index] *= self.by_group(outer)
        return factors[0], None if self.biases is None else factors[1]

    def by_group(self, outer: Float[Array, "*batch blocks"]) -> PerGroup:
        repeats = self.scales.shape[-1] // max(outer.shape[-1], 1)
        return jnp.repeat(outer.astype(jnp.float32), repeats, axis=-1)


class PackedFormat(Protocol):
    """Unsigned codes, each of which stands for element(code) * scale + bias.

    There is one object for each format, which is static under `jit`.

    Attributes:
        file_arrays: a name for each of the arrays that a file holds.
        integers: whether an element is its code less `zero_code`. Otherwise see `element`.
        block: a weight's width is a multiple of this, as well as of its group size.
        two_levels: whether it has `outer` factors.
        spans_rows: whether one row's scales depend on the other rows.
        trainable: whether each group's scale may be any float.
        for_routers: the format of a model's routers, which need 8 bits, when the rest has this one.
    """

    name: str
    bits: int
    has_biases: bool
    file_arrays: tuple[str, ...]
    group_sizes: tuple[int, ...]
    default_group_size: int
    zero_code: int = 0
    integers: bool = True
    block: int = RUN
    two_levels: bool = False
    spans_rows: bool = False
    trainable: bool = False
    for_routers: str = "affine8"

    @property
    def basic(self) -> bool:
        """Integers in planes, with one level of scales: every product has a fast path for those."""
        return self.bits in PLANAR_BITS and self.integers and not self.two_levels

    def element(self, codes: Codes) -> Values:
        """In float32. Kernels call it, so it keeps to integer and float32 arithmetic."""
        return (codes - self.zero_code).astype(jnp.float32)

    def code(self, elements: Values, key: Array | None) -> Codes:
        """The inverse of `element`: to nearest, or with a key, stochastically."""
        codes = jnp.clip(to_whole(elements, key) + self.zero_code, 0, 2**self.bits - 1)
        return codes.astype(jnp.int32)

    def decode(self, codes: Codes, scales: Factors, biases: Factors | None) -> Values:
        values = self.element(codes) * scales
        return values if biases is None else values + biases

    def values(self, fields: Fields) -> Groups:
        """Of codes that are in groups, as `encode` gives them."""
        scales, biases = jax.tree.map(lambda x: x[..., None], fields.factors())
        if not fields.outer:
            return self.decode(fields.codes, scales, biases)
        # An element times its own scale is exact, so the outer one comes last.
        values = self.decode(fields.codes, fields.scales.astype(jnp.float32)[..., None], None)
        values *= fields.by_group(fields.outer[0])[..., None]
        return values if biases is None else values + biases

    def nearest(
        self, values: Values, scales: Factors, biases: Factors | None, key: Array | None = None
    ) -> Codes:
        """The inverse of `decode`."""
        values = values if biases is None else values - biases
        usable = jnp.abs(scales) >= jnp.finfo(jnp.float32).tiny
        return self.code(jnp.where(usable, divide(values, jnp.where(usable, scales, 1)), 0), key)

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        """The dtype that scales and biases are rounded to, for a weight of this dtype."""

    def encode(self, groups: Groups) -> Fields:
        """Codes in the shape of `groups`, float32 scales and biases, and `outer` as stored."""

    def to_file(self, fields: Fields) -> tuple[Array, ...]:
        """The `file_arrays`. Unlike the layout in memory, theirs never changes."""

    def from_file(self, arrays: FileArrays, group_size: int) -> Fields:
        """The inverse of `to_file`. It raises if the arrays do not fit together."""

    def groups_in_file(self, arrays: FileArrays) -> tuple[int, ...]:
        """The shape of the scales that `from_file` would give."""
        return arrays[1].shape
