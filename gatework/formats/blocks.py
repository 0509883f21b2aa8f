"""Formats in which a block of small floats shares a scale: MXFP4, MXFP8 and NVFP4."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from gatework.formats.bitwise import round_bits
from gatework.formats.floats import FloatFormat, FormatLike, float_format

_E8M0_REACH = 127


@dataclasses.dataclass(frozen=True)
class BlockFormat:
    element: FloatFormat
    size: int
    scale: FloatFormat | None = None  # None is a power of two


_E2M1, _E4M3 = float_format("float4_e2m1fn"), float_format("float8_e4m3fn")
_BLOCK_FORMATS = {
    "mxfp4": BlockFormat(_E2M1, 32),
    "mxfp8": BlockFormat(_E4M3, 32),
    "nvfp4": BlockFormat(_E2M1, 16, _E4M3),
}


def number_format(format: FormatLike) -> FloatFormat | BlockFormat:
    if isinstance(format, str) and format in _BLOCK_FORMATS:
        return _BLOCK_FORMATS[format]
    return float_format(format)


def round_blocks(
    x: Float[Array, "*shape"], key: Array | None, target: BlockFormat
) -> Float[Array, "*shape"]:
    """Blocks run along the last axis, and the last may be short. x is float32 or float64."""
    if x.size == 0:
        return x
    width = x.shape[-1] if x.ndim else 1
    rows = jnp.pad(x.reshape(-1, width), ((0, 0), (0, -width % target.size)))
    blocks = rows.reshape(-1, target.size)
    finite = jnp.isfinite(blocks).all(axis=-1, keepdims=True)
    peaks = jnp.where(finite, jnp.abs(blocks).max(axis=-1, keepdims=True), 0)
    if target.scale is None:
        # A block of zeros, or of subnormals, gets the least scale.
        exponents = jnp.frexp(jnp.maximum(peaks, jnp.finfo(x.dtype).tiny))[1] - 1
        power = jnp.clip(exponents - target.element.max_exponent, -_E8M0_REACH, _E8M0_REACH)
        blocks = round_bits(blocks, key, target.element, power=power)
    else:
        # One float32 scale for the whole array brings the largest block's scale to its limit.
        unit = peaks.max() / (target.element.largest * target.scale.largest)
        scales = round_bits(_ratio(peaks / target.element.largest, unit), None, target.scale)
        blocks = round_bits(_ratio(blocks, scales * unit), key, target.element) * scales * unit
    return jnp.where(finite, blocks, jnp.nan).reshape(rows.shape)[:, :width].reshape(x.shape)


def _ratio(x: Array, scale: Array) -> Array:
    return x / jnp.where(scale > 0, scale, jnp.inf)
