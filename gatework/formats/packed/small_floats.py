"""Formats whose codes are the bits of small floats. Their values are those of `round_to`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from gatework.formats import packing
from gatework.formats.bitwise import bits_of, from_bits, round_bits
from gatework.formats.blocks import BLOCK_FORMATS
from gatework.formats.division import divide
from gatework.formats.floats import float_format
from gatework.formats.packed.protocol import (
    Codes,
    Fields,
    FileArrays,
    Groups,
    PackedFormat,
    Values,
)

_UNIT_COLUMNS = 256  # NVFP4's one unit is repeated this often, so that a mesh can split the columns


class _SmallFloats(PackedFormat):
    dtype: Any  # of an element
    has_biases = integers = False

    def element(self, codes: Codes) -> Values:
        return from_bits(codes, self.dtype)

    def code(self, elements: Values, key: Array | None) -> Codes:
        return bits_of(round_bits(elements, key, float_format(self.dtype)), self.dtype)

    def _with(self, groups: Groups, scales: Array) -> Fields:
        return Fields(self.nearest(groups, scales[..., None], None), scales)

    def _check(self, arrays: FileArrays, dtypes: tuple[str, ...], group_size: int) -> None:
        codes, scales, *units = arrays
        *leading, groups = scales.shape
        words = groups * group_size * self.bits // (8 * codes.dtype.itemsize)
        shapes = [(*leading, words), scales.shape, *[(*leading, 1)] * len(units)]
        found = [(array.dtype.name, array.shape) for array in arrays]
        if found != list(zip(dtypes, shapes, strict=True)) or groups * group_size % self.block:
            raise ValueError(
                f"{self.name} needs {', '.join(self.file_arrays)} of dtypes {', '.join(dtypes)}, "
                f"with a scale for each {group_size} columns; these are {found}."
            )


class _Fp8(_SmallFloats):
    """Each group holds its row's scale, or its tile's if a file gave one."""

    name, bits, dtype = "fp8", 8, jnp.float8_e4m3fn
    group_sizes, default_group_size = (32, 64, 128), 128
    file_arrays = "codes", "scales"

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        return np.dtype("float32")

    def encode(self, groups: Groups) -> Fields:
        peaks = jnp.abs(groups).max(axis=(-2, -1))[..., None]
        scales = divide(peaks, float_format(self.dtype).largest)
        return self._with(groups, jnp.broadcast_to(scales, groups.shape[:-1]))

    def to_file(self, fields: Fields) -> tuple[Array, ...]:
        return _to_float8(fields.codes), fields.scales

    def from_file(self, arrays: FileArrays, group_size: int) -> Fields:
        self._check(arrays, ("float8_e4m3fn", "float32"), group_size)
        return Fields(_from_float8(arrays[0]), jnp.array(arrays[1]))


@jax.jit
def _to_float8(words: Array) -> Array:
    return lax.bitcast_convert_type(packing.unpack(words, 8).astype(jnp.uint8), jnp.float8_e4m3fn)


@jax.jit
def _from_float8(codes: Array) -> Array:
    return packing.pack(lax.bitcast_convert_type(codes, jnp.uint8), 8)


class _Fp4(_SmallFloats):
    """Files hold a stream of codes and the scales' bytes, as MLX does."""

    bits, dtype = 4, jnp.float4_e2m1fn

    def to_file(self, fields: Fields) -> tuple[Array, ...]:
        scales = lax.bitcast_convert_type(fields.scales, jnp.uint8)
        return packing.as_stream(fields.codes, 4), scales, *(x[..., :1] for x in fields.outer)

    def from_file(self, arrays: FileArrays, group_size: int) -> Fields:
        self._check(arrays, ("uint32", "uint8", "float32")[: len(self.file_arrays)], group_size)
        words, scales, *units = arrays
        outer = tuple(_repeated(unit, scales.shape, group_size) for unit in units)
        scales = lax.bitcast_convert_type(scales, self.scale_dtype(np.dtype("float32")))
        return Fields(packing.pack_stream(words, 4), scales, None, outer)


def _repeated(unit: Any, groups: tuple[int, ...], group_size: int) -> Array:
    width = groups[-1] * group_size
    return jnp.broadcast_to(unit, (*groups[:-1], width // math.gcd(width, _UNIT_COLUMNS)))


class _Mxfp4(_Fp4):
    name, file_arrays = "mxfp4", ("codes", "scales")
    group_sizes, default_group_size = (32,), 32

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        return np.dtype(jnp.float8_e8m0fnu)

    def encode(self, groups: Groups) -> Fields:
        powers = BLOCK_FORMATS[self.name].powers(jnp.abs(groups).max(axis=-1))
        # The least scale, 2**-127, is subnormal in float32, and devices would flush it.
        return self._with(groups, from_bits(jnp.maximum(powers + 127, 1), jnp.float8_e8m0fnu))


class _Nvfp4(_Fp4):
    name, file_arrays = "nvfp4", ("codes", "scales", "units")
    group_sizes, default_group_size = (16,), 16
    two_levels = spans_rows = True

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        return np.dtype(jnp.float8_e4m3fn)

    def encode(self, groups: Groups) -> Fields:
        scales, unit = BLOCK_FORMATS[self.name].scales(jnp.abs(groups).max(axis=-1))
        codes = self._with(groups, scales * unit).codes
        return Fields(codes, scales, None, (_repeated(unit, scales.shape, groups.shape[-1]),))


SMALL_FLOATS = [_Fp8(), _Mxfp4(), _Nvfp4()]
