"""Packs an array, or a model's matrices, into fewer bits."""

from typing import Any, overload

from jaxtyping import ArrayLike

from gatework.formats import Quantized
from gatework.formats.schemes import quantize_array, scheme
from gatework.layers.decoder import Decoder, require_model
from gatework.transforms.filling import Filling
from gatework.transforms.replace import replace
from gatework.transforms.schemes import Formats


@overload
def quantize(
    array_or_model: Decoder, format: Formats, *, group_size: int | None = None
) -> Decoder: ...
@overload
def quantize(
    array_or_model: ArrayLike, format: str, *, group_size: int | None = None
) -> Quantized: ...
def quantize(array_or_model: Any, format: Any, *, group_size: int | None = None) -> Any:
    """An array gives a `Quantized`. A model gives a new model, which shares its other weights.

    Args:
        format: "q8_0", or "affine" and 2, 3, 4, 5, 6 or 8. Every matrix of a model takes it, and
            routers keep 8 bits. Or a mapping from globs over a model's weight paths to a format,
            a (format, group size) pair, or None. The glob that matches the fewest weights wins.
            A weight that gets None, or that no glob matches, stays as it is.
        group_size: 32, 64 (the default) or 128 columns share an affine scale.
    """
    if isinstance(array_or_model, Quantized):
        raise TypeError("quantize: the array is quantized already; pass its dequantize().")
    if isinstance(array_or_model, tuple | str):
        require_model("quantize", array_or_model, "array_or_model")
    if not isinstance(array_or_model, Decoder):
        return quantize_array(array_or_model, scheme(format, group_size))
    if format is None:
        scheme(format)
    model = replace(array_or_model)
    filling = Filling(model, None, format, group_size=group_size)
    for path in filling.schemes:
        filling.put(path, filling.weights[path].get_value())
    return model
