"""Weights held as small integer codes, with a scale for each group of columns."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike, Float, Int32, Shaped, UInt, UInt8, UInt32

from gatework.formats import packing
from gatework.formats.packed import FORMATS
from gatework.formats.packed.affine import AFFINE, AFFINE_BITS, GROUP_SIZES
from gatework.formats.packed.ggml import Q8_0
from gatework.formats.packed.protocol import Fields, PackedFormat
from gatework.formats.packing import in_runs, joined_runs
from gatework.formats.rounding import narrow
from gatework.formats.sizes import bytes_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A pytree that stands for a float array [..., in]. Indexing takes from the leading axes.

    The layout of `codes` is the kernels' and may change: use `to_mlx` and `to_q8_0` for the bits.

    Attributes:
        format: its name. Made with none, or given other bits or biases by `dataclasses.replace`,
            a weight takes the first format that has such bits and biases.
        outer: in a format with two levels, what the scales and then the biases are multiplied by.
    """

    codes: UInt[Array, "*batch words"]
    scales: Shaped[Array, "*batch groups"]
    biases: Shaped[Array, "*batch groups"] | None
    bits: int
    group_size: int
    format: str = dataclasses.field(default="", kw_only=True)
    outer: tuple[Float[Array, "*batch blocks"], ...] = dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        has_biases = self.biases is not None
        kind = self.bits, has_biases, bool(self.outer)
        names = [n for n, f in FORMATS.items() if (f.bits, f.has_biases, f.two_levels) == kind]
        if self.format and self.format not in FORMATS:
            raise ValueError(f"Quantized: format={self.format!r} must be in {', '.join(FORMATS)}.")
        if not names:
            raise ValueError(
                f"Quantized: no format has bits={self.bits!r} and {'' if has_biases else 'no '}"
                f"biases. The formats are {', '.join(FORMATS)}."
            )
        if self.format not in names:
            object.__setattr__(self, "format", names[0])

    @property
    def packed_format(self) -> PackedFormat:
        return FORMATS[self.format]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-1], self.scales.shape[-1] * self.group_size

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def block(self) -> int:
        """The fewest columns that share no word and no factor with the others."""
        factors = (self.scales, *self.outer)[-1].shape[-1]
        return max(self.shape[-1] // max(factors, 1), self.group_size, packing.RUN)

    @property
    def nbytes(self) -> int:
        return bytes_of(self)

    def __repr__(self) -> str:
        shape = self.shape if hasattr(self.scales, "shape") else self.scales
        return f"Quantized({self.format}, shape={shape}, group_size={self.group_size})"

    def __getitem__(self, index: Any) -> "Quantized":
        leading = index if isinstance(index, tuple) else (index,)
        if index is Ellipsis:
            return self
        if len(leading) >= self.ndim or any(entry is Ellipsis for entry in leading):
            raise IndexError("The last axis of a Quantized is packed; dequantize() to index it.")
        return jax.tree.map(lambda leaf: leaf[index], self)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "*batch in"]:
        """The values, computed in float32 and rounded once to `dtype`."""
        return _dequantize(self, np.dtype(dtype))

    def factors(self) -> tuple[Float[Array, "*batch groups"], Float[Array, "*batch groups"] | None]:
        """Each group's scale and bias, in float32."""
        return _fields(self).factors()

    def with_codes(self, codes: Int32[Array, "*batch in"]) -> "Quantized":
        """The same scales and biases, with other codes."""
        return dataclasses.replace(self, codes=packing.pack(codes, self.bits))

    @staticmethod
    def concatenate(parts: Sequence["Quantized"], axis: int = 0) -> "Quantized":
        """Joins weights of one format and group size along a leading axis."""
        kinds = {(part.format, part.group_size, part.scales.dtype.name) for part in parts}
        if len(kinds) != 1 or axis in (-1, parts[0].ndim - 1):
            raise ValueError(
                "Quantized.concatenate joins one format, group size and scale dtype along a "
                f"leading axis; parts has {sorted(kinds)}, and axis={axis}."
            )
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *parts)

    @staticmethod
    def from_mlx(
        weight: UInt32[ArrayLike, "*batch words"],
        scales: Float[ArrayLike, "*batch groups"],
        biases: Float[ArrayLike, "*batch groups"],
        *,
        bits: int,
        group_size: int,
    ) -> "Quantized":
        """From the three arrays that `mlx.core.quantize` gives."""
        if bits not in AFFINE_BITS or group_size not in GROUP_SIZES:
            raise ValueError(
                f"Quantized.from_mlx: bits={bits!r} must be one of {AFFINE_BITS}, and "
                f"group_size={group_size!r} one of {GROUP_SIZES}."
            )
        return from_file((weight, scales, biases), AFFINE[bits], int(group_size))

    def to_mlx(self) -> tuple[UInt32[Array, "*batch words"], Array, Array]:
        """Weight, scales and biases, as `from_mlx` takes them."""
        if self.packed_format not in AFFINE.values():
            cure = "to_q8_0()" if self.packed_format == Q8_0 else "dequantize()"
            raise ValueError(f"to_mlx: this weight is {self.format}, not affine; use {cure}.")
        return AFFINE[self.bits].to_file(_fields(self))

    @staticmethod
    def from_q8_0(blocks: UInt8[ArrayLike, "*batch bytes"]) -> "Quantized":
        """From GGUF's bytes: for each 32 columns, a float16 scale and then 32 int8."""
        return from_file((blocks,), Q8_0, Q8_0.default_group_size)

    def to_q8_0(self) -> UInt8[Array, "*batch bytes"]:
        if self.packed_format != Q8_0:
            cure = "to_mlx()" if self.packed_format in AFFINE.values() else "dequantize()"
            raise ValueError(f"to_q8_0: this weight is {self.format}; use {cure}.")
        return to_file(self)[0]


def from_file(arrays: Sequence[ArrayLike], format: PackedFormat, group_size: int) -> Quantized:
    """From the format's `file_arrays`."""
    # JAX would narrow a 64-bit NumPy dtype, and hide a wrong one from the format's checks.
    checked = [x if isinstance(x, jax.Array) else np.asarray(x) for x in arrays]
    return from_fields(format.from_file(checked, group_size), format, group_size)


def from_fields(fields: Fields, format: PackedFormat, group_size: int) -> Quantized:
    return Quantized(*fields[:3], format.bits, group_size, format=format.name, outer=fields.outer)


def to_file(weight: Quantized) -> tuple[Array, ...]:
    return weight.packed_format.to_file(_fields(weight))


def _fields(weight: Quantized) -> Fields:
    return Fields(weight.codes, weight.scales, weight.biases, weight.outer)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(weight: Quantized, dtype: np.dtype) -> Array:
    codes = in_runs(packing.unpack(weight.codes, weight.bits), weight.group_size)
    values = weight.packed_format.values(_fields(weight)._replace(codes=codes))
    return narrow(joined_runs(values), dtype)


type _Static = tuple[int, int, str]  # bits, group size and format


def _flatten(weight: Quantized) -> tuple[Fields, _Static]:
    return _fields(weight), (weight.bits, weight.group_size, weight.format)


def _flatten_with_keys(weight: Quantized) -> tuple[list[tuple[Any, Any]], _Static]:
    fields, static = _flatten(weight)
    return [*zip(map(jax.tree_util.GetAttrKey, Fields._fields), fields, strict=True)], static


def _unflatten(static: _Static, children: Any) -> Quantized:
    """Skips `__post_init__`: the format stays when a leaf becomes None, as in `vmap`'s axes."""
    weight = object.__new__(Quantized)
    names = *Fields._fields, "bits", "group_size", "format"
    vars(weight).update(zip(names, (*children, *static), strict=True))
    return weight


jax.tree_util.register_pytree_with_keys(Quantized, _flatten_with_keys, _unflatten, _flatten)
