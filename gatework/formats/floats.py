"""What a binary floating-point format can hold."""

import dataclasses
import math

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxtyping import DTypeLike

type FormatLike = DTypeLike | tuple[int, int]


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


def float_format(format: FormatLike) -> FloatFormat:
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
            "(exponent bits, mantissa bits), or a block format: 'mxfp4', 'mxfp8' or 'nvfp4'."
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


def _ieee_style(pair: tuple[int, int]) -> FloatFormat:
    whole = len(pair) == 2 and all(isinstance(bits, int | np.integer) for bits in pair)
    if not (whole and 2 <= pair[0] <= 11 and 0 <= pair[1] <= 52):
        raise ValueError(
            f"format={pair!r} must be (exponent bits from 2 to 11, mantissa bits from 0 to 52)."
        )
    bias, mantissa_bits = 2 ** (int(pair[0]) - 1) - 1, int(pair[1])
    return FloatFormat(mantissa_bits, 1 - bias, (2 - 2.0**-mantissa_bits) * 2.0**bias)
