"""Packs an array, or a model's matrices, into fewer bits."""

from typing import Any, Literal, overload

import jax
from jaxtyping import ArrayLike

from gatework.formats import Quantized
from gatework.formats.schemes import quantize_array, scheme
from gatework.layers.decoder import Decoder, require_model
from gatework.ops import checks
from gatework.quantizing.calibrate import calibrate, round_the_rest, to_change
from gatework.quantizing.distill import check_enough, check_trainable, distill
from gatework.quantizing.hessians import Hessians
from gatework.quantizing.rows import Calibration, rows_of
from gatework.transforms.filling import Filling
from gatework.transforms.replace import replace
from gatework.transforms.schemes import Formats
from gatework.transforms.walk import require_local_model

type Method = Literal["nearest", "gptq", "distill"]

METHODS = "nearest", "gptq", "distill"


@overload
def quantize(
    array_or_model: Decoder,
    format: Formats,
    *,
    group_size: int | None = None,
    calibration: Calibration | None = None,
    method: Method | None = None,
    calibration_tokens: int | None = None,
    epochs: int = 1,
    seed: int = 0,
) -> Decoder: ...
@overload
def quantize(
    array_or_model: ArrayLike, format: str, *, group_size: int | None = None
) -> Quantized: ...
def quantize(
    array_or_model: Any,
    format: Any,
    *,
    group_size: int | None = None,
    calibration: Calibration | None = None,
    method: Method | None = None,
    calibration_tokens: int | None = None,
    epochs: int = 1,
    seed: int = 0,
) -> Any:
    """An array gives a `Quantized`. A model gives a new model, which shares its other weights.

    Args:
        format: MLX's "affine" and 2, 3, 4, 5, 6 or 8; GGUF's "q8_0", "q4_0", "q4_1", "q5_0",
            "q5_1", "q4_k", "q5_k" or "q6_k"; or "fp8", "mxfp4" or "nvfp4". Every matrix of a model
            takes it, and routers keep 8 bits. Or a mapping from globs over a model's weight paths
            to a format, a (format, group size) pair, or None. The glob that matches the fewest
            weights wins. A weight that gets None, or that no glob matches, stays as it is.
        group_size: 32, 64 (the default) or 128 columns share an affine scale.
        calibration: rows of token ids, of any lengths, or "self" for text that the model samples.
        method: "nearest", the default without calibration; "gptq", the default with it; or
            "distill", which then trains scales and biases toward the original's logits.
        calibration_tokens: how many tokens "self" samples; by default 16,384.
        epochs: the passes of "distill" over the calibration.
        seed: for that sampling, and for the order of rows in "distill".
    """
    if isinstance(array_or_model, Quantized):
        raise TypeError("quantize: the array is quantized already; pass its dequantize().")
    method = _method(method, calibration, calibration_tokens)
    if checks.count("quantize", "epochs", epochs, minimum=1) > 1 and method != "distill":
        raise ValueError(f"quantize: epochs is for method='distill', not {method!r}.")
    if isinstance(array_or_model, tuple | str) or method != "nearest":
        require_model("quantize", array_or_model, "array_or_model")
    if not isinstance(array_or_model, Decoder):
        return quantize_array(array_or_model, scheme(format, group_size))
    if format is None:
        scheme(format)
    original = array_or_model
    filling = Filling(replace(original), None, format, group_size=group_size)
    if calibration is not None:
        require_local_model("quantize", "the model", original)
        if checks.is_traced((original, calibration)):
            raise TypeError("quantize: calibration needs concrete values; call it outside jit.")
        schemes = to_change(filling)
        if method == "distill":
            check_trainable(schemes)
        with jax.set_mesh(None):
            rows = rows_of("quantize", original, calibration, calibration_tokens, seed)
            if method == "distill":
                check_enough(rows)
            hessians = Hessians("quantize", original, rows, schemes)
            calibrate(hessians, filling)
            if method == "distill" and schemes:
                distill(filling, schemes, original, rows, hessians.final_stream(), epochs, seed)
    round_the_rest(filling)
    return filling.model


def _method(method: Method | None, calibration: object, calibration_tokens: int | None) -> Method:
    if method is None:
        method = "nearest" if calibration is None else "gptq"
    checks.one_of("quantize", "method", method, METHODS)
    if method == "nearest" and calibration is not None:
        raise ValueError("quantize: method='nearest' uses no calibration; leave one of them out.")
    if calibration is None and (method != "nearest" or calibration_tokens is not None):
        given = "calibration_tokens" if method == "nearest" else f"method={method!r}"
        raise ValueError(f"quantize: {given} needs calibration: 'self', or rows of token ids.")
    return method
