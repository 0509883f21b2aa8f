"""Formats of single numbers, with no scale: floats, integers, and tables of values."""

import dataclasses
import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from gatework.formats.bitwise import bits_of, from_bits, round_bits
from gatework.formats.floats import FloatFormat, float_format
from gatework.formats.protocol import Codes, Wide

# QLoRA's NormalFloat: quantiles of a normal distribution, with an exact zero.
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_DTYPES = {
    float_format(name): np.dtype(name)
    for name in (
        *("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"),
        *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
    )
}


@dataclasses.dataclass(frozen=True)
class Floats:
    format: FloatFormat
    spans_rows = False

    @property
    def largest(self) -> float:
        return self.format.largest

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        return round_bits(x, key, self.format)

    def saturated(self, x: Wide) -> Array:
        half_step = 2.0 ** (self.format.max_exponent - self.format.mantissa_bits - 1)
        return jnp.abs(x) > min(self.largest + half_step, float(jnp.finfo(x.dtype).max))

    @property
    def dtype(self) -> np.dtype | None:
        return _DTYPES.get(self.format)

    @property
    def bits(self) -> int | None:
        return None if self.dtype is None else jnp.finfo(self.dtype).bits

    def code(self, values: Wide) -> Codes:
        if self.bits not in (8, 16):
            return bits_of(values, _DTYPES[self.format])
        codes = lax.bitcast_convert_type(values.astype(self.dtype), f"uint{self.bits}")
        return codes.astype(jnp.int32)

    def value(self, codes: Codes) -> Wide:
        dtype = _DTYPES[self.format]
        if self.bits not in (8, 16):
            return from_bits(codes, dtype)
        return lax.bitcast_convert_type(codes.astype(f"uint{self.bits}"), dtype).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Integers:
    """From -largest to largest, so the most negative code is not used."""

    bits: int
    spans_rows = False

    @property
    def largest(self) -> float:
        return 2.0 ** (self.bits - 1) - 1

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        return jnp.clip(to_whole(x, key), -self.largest, self.largest)

    def saturated(self, x: Wide) -> Array:
        return jnp.abs(x) > self.largest + 0.5

    def code(self, values: Wide) -> Codes:
        return (values + self.largest).astype(jnp.int32)

    def value(self, codes: Codes) -> Wide:
        return codes.astype(jnp.float32) - self.largest


@dataclasses.dataclass(frozen=True)
class Values:
    """A table in rising order. A tie goes to the entry with the even index."""

    values: tuple[float, ...]
    spans_rows = False

    @property
    def largest(self) -> float:
        return max(-self.values[0], self.values[-1])

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        table = np.array(self.values, x.dtype)
        gap = jnp.searchsorted(table[1:-1], x, method="compare_all")
        low, high = jnp.asarray(table)[gap], jnp.asarray(table)[gap + 1]
        if key is None:
            up = jnp.where(x - low == high - x, gap % 2 == 1, x - low > high - x)
        else:
            up = jax.random.uniform(key, x.shape, x.dtype) * (high - low) < x - low
        return jnp.where(jnp.isnan(x), x, jnp.where(up | (x >= high), high, low))

    def saturated(self, x: Wide) -> Array:
        (first, second), (next_to_last, last) = self.values[:2], self.values[-2:]
        return (x < first - (second - first) / 2) | (x > last + (last - next_to_last) / 2)

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    def code(self, values: Wide) -> Codes:
        return jnp.searchsorted(np.array(self.values, values.dtype), values, method="compare_all")

    def value(self, codes: Codes) -> Wide:
        return jnp.asarray(self.values, jnp.float32).at[codes].get(mode="clip")


type Element = Floats | Integers | Values


def to_whole(x: Wide, key: Array | None) -> Wide:
    if key is None:
        return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    below = jnp.floor(x)
    return below + (jax.random.uniform(key, x.shape, x.dtype) < x - below)


def needs_scale(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"int[2-8]|nf4", name))


def element_of(element: Any) -> Element:
    if needs_scale(element):
        return (
            _table(np.array(_NF4, "f4").tolist()) if element == "nf4" else Integers(int(element[3]))
        )
    if isinstance(element, tuple) and not _is_pair_of_bits(element):
        return _table(element)
    return Floats(float_format(element))


def _is_pair_of_bits(entries: tuple[Any, ...]) -> bool:
    whole = all(isinstance(n, numbers.Real) and n % 1 == 0 for n in entries)
    return len(entries) == 2 and whole and entries[0] > 0 and entries[1] >= 0


def _table(values: Sequence[Any] | Any) -> Values:
    finite = all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values)
    if not finite or len(set(values)) < 2:
        raise ValueError(
            f"format={values!r} must be (exponent bits, mantissa bits), or a table of two or more "
            "finite values, such as (-1.0, 0.0, 1.0)."
        )
    return Values(tuple(sorted(set(map(float, values)))))
