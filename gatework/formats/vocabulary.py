"""Every way to name a format."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from gatework.formats.blocks import BLOCK_FORMATS
from gatework.formats.elements import Floats, Values, element_of, needs_scale
from gatework.formats.floats import FloatLike, plain
from gatework.formats.functions import Function
from gatework.formats.packed import FORMATS
from gatework.formats.protocol import Format
from gatework.formats.scaled import Scaled, ScaledBlocks
from gatework.formats.unpacked import Unpacked

type FormatLike = FloatLike | Scaled | tuple[float, ...] | tuple[str, int] | Callable[..., Array]


def number_format(format: FormatLike) -> Format:
    if is_function(format):
        return Function.of(format)  # type: ignore[arg-type]
    if isinstance(format := plain(format), Scaled):
        return ScaledBlocks(format)
    if isinstance(format, str) and format in BLOCK_FORMATS:
        return BLOCK_FORMATS[format]
    if needs_scale(format):
        raise ValueError(f"format={format!r} needs a scale: use gw.formats.Scaled({format!r}).")
    return _packed(format) or element_of(format)


def is_function(format: object) -> bool:
    return callable(format) and not isinstance(format, type)  # a dtype's class is callable too


def frozen(format: FormatLike) -> FormatLike:
    """The same format, checked, in a form that cannot change and that jit can take as static."""
    target = number_format(format)
    return target if isinstance(target, Function) else plain(format)


def ignores_order(format: FormatLike) -> bool:
    """Whether a row's values round to nearest alike, in whatever order they lie."""
    if isinstance(format, Scaled):
        return format.block in ("row", "tensor")
    return isinstance(number_format(format), Floats | Values)


def name_of(format: object) -> str:
    return repr(Function.of(format)) if is_function(format) else str(plain(format))  # type: ignore[arg-type]


def _packed(format: Any) -> Unpacked | None:
    name, size = format if isinstance(format, tuple) and len(format) == 2 else (format, None)
    if not isinstance(name, str) or (packed := FORMATS.get(name.lower())) is None:
        return None
    if size is not None and size not in packed.group_sizes:
        raise ValueError(f"format={format!r} must have a group size in {packed.group_sizes}.")
    return Unpacked(packed, int(size or packed.default_group_size))
