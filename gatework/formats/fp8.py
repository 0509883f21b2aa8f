"""The formats of a product's input that the fp8 tensor cores take."""

import jax.numpy as jnp

from gatework.formats.elements import Floats, element_of
from gatework.formats.floats import float_format
from gatework.formats.scaled import ScaledBlocks
from gatework.formats.vocabulary import FormatLike, number_format

GROUP = 128  # columns, after each of which the sums are scaled and added in float32

_E4M3 = Floats(float_format(jnp.float8_e4m3fn))


def is_fp8(format: FormatLike | None) -> bool:
    """Whether it is e4m3 with no scale, a fixed one, or one for each row or `GROUP` of a row."""
    target = None if format is None else number_format(format)
    if not isinstance(target, ScaledBlocks):
        return target == _E4M3
    suits = not target.spans_rows and target.group in (None, GROUP)
    suits = suits and target.format.scale == "float32"
    return suits and element_of(target.format.element) == _E4M3


def scaling(format: FormatLike, width: int) -> tuple[int, float | None]:
    """For a format that `is_fp8`: the columns that share a scale, and their peak if it is fixed."""
    if not isinstance(target := number_format(format), ScaledBlocks):
        return width, _E4M3.largest
    bounds = target.format.bounds
    return target.group or width, bounds and max(-bounds[0], bounds[1])
