"""Formats in which a block of small floats shares a scale: the MX formats and NVFP4."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gatework.formats.bitwise import round_bits
from gatework.formats.elements import Floats
from gatework.formats.floats import FloatFormat, float_format
from gatework.formats.protocol import Codes, Factors, Wide

_E8M0_REACH = 127


@dataclasses.dataclass(frozen=True)
class BlockFormat:
    """Blocks run along the last axis, and the last may be short."""

    element: FloatFormat
    size: int
    scale: FloatFormat | None = None  # None is a power of two

    @property
    def spans_rows(self) -> bool:
        return self.scale is not None

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        blocks, finite, peaks = self._blocks(x)
        if self.scale is None:
            blocks = round_bits(blocks, key, self.element, power=self.powers(peaks))
        else:
            scales, unit = self.scales(peaks)
            blocks = round_bits(_ratio(blocks, scales * unit), key, self.element) * scales * unit
        return self._like(x, jnp.where(finite, blocks, jnp.nan))

    @property
    def bits(self) -> int | None:
        return Floats(self.element).bits

    @property
    def group(self) -> int:
        return self.size

    def encoded(self, x: Wide, key: Array | None, dtype: np.dtype) -> tuple[Codes, Factors]:
        blocks, finite, peaks = self._blocks(x)
        units: Factors = ()
        if self.scale is None:
            powers = self.powers(peaks)
            elements = jnp.ldexp(round_bits(blocks, key, self.element, power=powers), -powers)
            scales = jnp.ldexp(jnp.ones_like(peaks), powers)
        else:
            scales, unit = self.scales(peaks)
            elements = round_bits(_ratio(blocks, scales * unit), key, self.element)
            units = (jnp.full((*x.shape[:-1], 1), unit),)
        # bfloat16 holds either kind of scale, and XLA moves it without converting it.
        scales = jnp.where(finite, scales, jnp.nan).reshape(*x.shape[:-1], -1).astype(jnp.bfloat16)
        return self._like(x, Floats(self.element).code(elements)), (scales, *units)

    def decoded(self, codes: Codes, factors: tuple[Wide, ...], dtype: np.dtype) -> Wide:
        return functools.reduce(jnp.multiply, factors, Floats(self.element).value(codes))

    def saturated(self, x: Wide) -> Array:
        blocks, _, peaks = self._blocks(x)
        if self.scale is None:
            ratios = jnp.ldexp(blocks, -self.powers(peaks))
        else:
            ratios = _ratio(blocks, jnp.multiply(*self.scales(peaks)))
        return self._like(x, Floats(self.element).saturated(ratios))

    def _blocks(self, x: Wide) -> tuple[Array, Array, Array]:
        """The blocks, whether each is finite, and its largest magnitude."""
        width = x.shape[-1] if x.ndim else 1
        rows = jnp.pad(x.reshape(-1, width), ((0, 0), (0, -width % self.size)))
        blocks = rows.reshape(-1, self.size)
        finite = jnp.isfinite(blocks).all(axis=-1, keepdims=True)
        return blocks, finite, jnp.where(finite, jnp.abs(blocks).max(axis=-1, keepdims=True), 0)

    def _like(self, x: Wide, blocks: Array) -> Array:
        width = x.shape[-1] if x.ndim else 1
        return blocks.reshape(-1, width + -width % self.size)[:, :width].reshape(x.shape)

    def powers(self, peaks: Array) -> Array:
        """A block of zeros, or of subnormals, gets the least scale."""
        exponents = jnp.frexp(jnp.maximum(peaks, jnp.finfo(peaks.dtype).tiny))[1] - 1
        return jnp.clip(exponents - self.element.max_exponent, -_E8M0_REACH, _E8M0_REACH)

    def scales(self, peaks: Array) -> tuple[Array, Array]:
        """One float32 unit for the whole array brings the largest block's scale to its limit."""
        assert self.scale is not None
        unit = peaks.max() / (self.element.largest * self.scale.largest)
        return round_bits(_ratio(peaks / self.element.largest, unit), None, self.scale), unit


_E2M1, _E4M3 = float_format("float4_e2m1fn"), float_format("float8_e4m3fn")
BLOCK_FORMATS = {
    "mxfp4": BlockFormat(_E2M1, 32),
    "mxfp6": BlockFormat(float_format("float6_e2m3fn"), 32),
    "mxfp6_e3m2": BlockFormat(float_format("float6_e3m2fn"), 32),
    "mxfp8": BlockFormat(_E4M3, 32),
    "nvfp4": BlockFormat(_E2M1, 16, _E4M3),
}


def _ratio(x: Array, scale: Array) -> Array:
    return x / jnp.where(scale > 0, scale, jnp.inf)
