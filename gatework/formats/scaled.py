"""Formats in which a block of numbers shares a scale that its own extremes set."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gatework.formats.bitwise import round_bits
from gatework.formats.division import divide
from gatework.formats.elements import Floats, Integers, element_of, to_whole
from gatework.formats.floats import FloatFormat, FloatLike, float_format, plain
from gatework.formats.protocol import Codes, Factors, Wide

_POWERS_OF_TWO = FloatFormat(0, -127, 2.0**127, has_infinity=False)
_WIDEST_ELEMENT = 2.0**64  # beyond this, the scale of ordinary values is too small for float32


@dataclasses.dataclass(frozen=True, repr=False)
class Scaled:
    """A format whose values are an element times the scale of their block.

    Attributes:
        element: "int2" to "int8", a float format, "nf4", or a tuple of values.
        block: what shares a scale: "tensor", "row" (the last axis), a group size along that axis,
            or a pair for tiles of the last two. The last group or tile may be short.
        symmetric: the scale is max|x| over the element's largest value. Otherwise the integers
            span the block's least and greatest values, with a whole zero point.
        scale: the float format that scales are rounded to, to nearest.
        bounds: for "tensor", the least and greatest value, in place of the array's own. What lies
            beyond them saturates. `precision.ranges` measures them.
    """

    element: FloatLike | tuple[float, ...]
    block: Literal["tensor", "row"] | int | tuple[int, int] = "row"
    _: dataclasses.KW_ONLY
    symmetric: bool = True
    scale: FloatLike = "float32"
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name in "element", "block", "scale", "bounds":
            object.__setattr__(self, name, plain(getattr(self, name)))
        element = _argument("element", element_of, self.element)
        _argument("scale", _scale_format, self.scale)
        if element.largest > _WIDEST_ELEMENT:
            raise ValueError(
                f"Scaled: element={self.element!r} has the range of float32, and no scale could "
                "bring values up to it. Use it as a format by itself."
            )
        sizes = self.block if isinstance(self.block, tuple) else (1, self.block)
        sized = len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)
        if not sized and self.block not in ("tensor", "row"):
            raise ValueError(
                f"Scaled: block={self.block!r} must be 'tensor', 'row', a group size such as 32, "
                "or a pair such as (128, 128)."
            )
        if not isinstance(self.symmetric, bool):
            raise TypeError(f"Scaled: symmetric={self.symmetric!r} must be True or False.")
        if not (self.symmetric or isinstance(element, Integers)):
            raise ValueError(
                f"Scaled: symmetric=False needs an integer element, not {self.element!r}."
            )
        if self.bounds is not None and not (self.block == "tensor" and _is_range(self.bounds)):
            raise ValueError(
                f"Scaled: bounds={self.bounds!r} must be (least, greatest), with block='tensor'."
            )

    def __repr__(self) -> str:
        keywords = (field for field in dataclasses.fields(self) if field.kw_only)
        given = {f.name: x for f in keywords if (x := getattr(self, f.name)) != f.default}
        extras = "".join(f", {name}={value!r}" for name, value in given.items())
        return f"Scaled({self.element!r}, {self.block!r}{extras})"


@dataclasses.dataclass(frozen=True)
class ScaledBlocks:
    """How a `Scaled` rounds."""

    format: Scaled

    @property
    def spans_rows(self) -> bool:
        if isinstance(block := self.format.block, tuple):
            return block[0] > 1
        return block == "tensor" and self.format.bounds is None

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        ratios, scales, codes, restore = self._fitted(x)
        return restore(_within(dtype, self._elements(ratios, codes, key, dtype) * scales))

    @property
    def bits(self) -> int | None:
        return None if self.spans_rows else element_of(self.format.element).bits

    @property
    def group(self) -> int | None:
        block = self.format.block
        return None if isinstance(block, str) else block[1] if isinstance(block, tuple) else block

    def encoded(self, x: Wide, key: Array | None, dtype: np.dtype) -> tuple[Codes, Factors]:
        ratios, scales, limits, restore = self._fitted(x)
        elements = self._elements(ratios, limits, key, dtype)
        finite = jnp.isfinite(elements).all(axis=-1, keepdims=True)

        def by_group(factor: Array) -> Array:
            return jnp.where(finite, factor, jnp.nan).reshape(*x.shape[:-1], -1)

        scale = Floats(_scale_format(self.format.scale))
        kept = by_group(scales).astype(scale.dtype if scale.bits == 16 else x.dtype)
        if limits is None:
            return restore(element_of(self.format.element).code(elements)), (kept,)
        return restore(elements - limits[0]).astype(jnp.int32), (kept, by_group(limits[0]))

    def decoded(self, codes: Codes, factors: tuple[Wide, ...], dtype: np.dtype) -> Wide:
        element = element_of(self.format.element)
        elements = element.value(codes) if self.format.symmetric else codes + factors[1]
        return _within(dtype, elements * factors[0])

    def _elements(
        self, ratios: Array, limits: tuple[Array, Array] | None, key: Array | None, dtype: np.dtype
    ) -> Array:
        if limits is None:
            return element_of(self.format.element).rounded(ratios, key, dtype)
        return jnp.clip(to_whole(ratios, key), *limits)

    def saturated(self, x: Wide) -> Array:
        ratios, _, codes, restore = self._fitted(x)
        if codes is None:
            return restore(element_of(self.format.element).saturated(ratios))
        return restore((ratios < codes[0] - 0.5) | (ratios > codes[1] + 0.5))

    def _fitted(self, x: Wide) -> tuple[Array, Array, tuple[Array, Array] | None, "Restore"]:
        """x over its scales; those; and with a zero point, the least and greatest multiple."""
        format, element = self.format, element_of(self.format.element)
        blocks, axes, restore = in_blocks(x, format.block)
        if format.bounds is None:
            low, high = blocks.min(axes, keepdims=True), blocks.max(axes, keepdims=True)
        else:
            low, high = jnp.asarray(format.bounds, x.dtype)
        steps = 2 * element.largest + 1
        if format.symmetric:
            scales = _over(jnp.maximum(-low, high), element.largest)
        else:
            # Halves, so that the span cannot overflow. A constant block is one step from zero.
            scales = jnp.where(low == high, jnp.abs(low), _over(high / 2 - low / 2, steps / 2))
        scales = round_bits(jnp.abs(scales), None, _scale_format(format.scale))
        scales = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), scales, jnp.nan)
        divisors = jnp.where(scales >= jnp.finfo(x.dtype).tiny, scales, 1)
        ratios = _over(blocks, divisors)
        if format.symmetric:
            return ratios, scales, None, restore
        least = to_whole(_over(low, divisors), None)
        return ratios, scales, (least, least + steps), restore


type Restore = Callable[[Array], Array]


def in_blocks(x: Array, block: Any) -> tuple[Array, tuple[int, ...], Restore]:
    """x, the axes that run within a block, and the way back to x's shape."""
    if isinstance(block, str):
        return x, tuple(range(x.ndim))[-1 if block == "row" else 0 :], lambda y: y
    sizes = block if isinstance(block, tuple) else (block,)
    shape = (1,) * (len(sizes) - x.ndim) + x.shape
    leading, cut = shape[: -len(sizes)], list(zip(shape[-len(sizes) :], sizes, strict=True))
    # A short block repeats its last value, which moves neither extreme.
    widths = [(0, 0)] * len(leading) + [(0, -length % size) for length, size in cut]
    padded = jnp.pad(x.reshape(shape), widths, mode="edge")
    blocks = padded.reshape(*leading, *(n for at, size in cut for n in (-(-at // size), size)))

    def restore(y: Array) -> Array:
        return y.reshape(padded.shape)[tuple(map(slice, shape))].reshape(x.shape)

    return blocks, (-3, -1)[-len(sizes) :], restore


def _within(dtype: np.dtype, x: Array) -> Array:
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -largest, largest)


def _over(a: Array, b: Array | float) -> Array:
    return a / b if a.dtype == jnp.float64 else divide(a, b)


def _scale_format(format: Any) -> FloatFormat:
    return _POWERS_OF_TWO if format == "float8_e8m0fnu" else float_format(format)


def _argument[T](name: str, resolve: Callable[[Any], T], value: Any) -> T:
    try:
        return resolve(value)
    except ValueError:
        others = ", 'int2' to 'int8', 'nf4', or a tuple of values" if name == "element" else ""
        raise ValueError(
            f"Scaled: {name}={value!r} must be a float format such as 'float8_e4m3fn'{others}."
        ) from None


def _is_range(bounds: Any) -> bool:
    pair = isinstance(bounds, tuple) and len(bounds) == 2
    finite = pair and all(isinstance(x, int | float) and math.isfinite(x) for x in bounds)
    return finite and bounds[0] <= bounds[1]
