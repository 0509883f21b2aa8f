"""What a binary floating-point format can hold."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxtyping import DTypeLike

type FloatLike = DTypeLike | tuple[int, int]


@dataclasses.dataclass(frozen=True)
class FloatFormat:
    mantissa_bits: int
    min_exponent: int  # of the smallest normal number
    largest: float
    has_infinity: bool = True
    has_nan: bool = True
    has_negative_zero: bool = True

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1


def float_format(format: FloatLike) -> FloatFormat:
    """Resolves a dtype, a dtype's name, or an (exponent bits, mantissa bits) pair."""
    if isinstance(format, tuple | list):
        return _ieee_style(format)
    try:
        dtype = np.dtype(format)
        info = ml_dtypes.finfo(dtype)
    except (TypeError, ValueError):
        dtype = None
    if (
        format is None
        or dtype is None
        or not jnp.issubdtype(dtype, jnp.floating)
        or float(info.min) > 0
    ):
        raise ValueError(
            f"format={format!r} is not a signed float format. Use a name such as 'bfloat16', "
            "'float16', 'float8_e4m3fn', 'float6_e2m3fn' or 'float4_e2m1fn', a pair "
            "(exponent bits, mantissa bits), a block format such as 'mxfp4' or 'nvfp4', a packed "
            "one such as 'q8_0' or 'affine4', a gw.formats.Scaled, a table or a function."
        )
    with np.errstate(invalid="ignore"):
        infinity, nan, zero = np.array([np.inf, np.nan, -0.0]).astype(dtype).astype(np.float64)
    return FloatFormat(
        int(info.nmant),
        int(info.minexp),
        float(info.max),
        has_infinity=math.isinf(infinity),
        has_nan=math.isnan(nan),
        has_negative_zero=bool(np.signbit(zero)),
    )


def wide(dtype: DTypeLike) -> np.dtype:
    """What values of `dtype` are computed in: float32, or float64 in a reference model."""
    return np.dtype(np.float64 if dtype == np.dtype(np.float64) else np.float32)


def plain(value: Any) -> Any:
    """As text, numbers and tuples, which can be hashed and saved. A dtype becomes its name."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return np.dtype(value).name if isinstance(value, type | np.dtype) else value


def _ieee_style(pair: tuple[int, int]) -> FloatFormat:
    whole = len(pair) == 2 and all(isinstance(bits, int | np.integer) for bits in pair)
    if not (whole and 2 <= pair[0] <= 11 and 0 <= pair[1] <= 52):
        raise ValueError(
            f"format={pair!r} must be (exponent bits from 2 to 11, mantissa bits from 0 to 52)."
        )
    bias, mantissa_bits = 2 ** (int(pair[0]) - 1) - 1, int(pair[1])
    return FloatFormat(mantissa_bits, 1 - bias, (2 - 2.0**-mantissa_bits) * 2.0**bias)
