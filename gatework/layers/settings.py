"""New models from old: other settings, another dtype, or quantized weights."""

import fnmatch
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, DTypeLike

from gatework.formats import Precision, Quantized
from gatework.formats.schemes import quantize_array, scheme
from gatework.layers.basic import Matrix
from gatework.layers.decoder import Decoder, require_model
from gatework.layers.filling import Filling
from gatework.layers.quantizing import Formats
from gatework.layers.run import site_names
from gatework.layers.weights import named_modules
from gatework.ops import checks
from gatework.ops.backends import BACKENDS, Backend


def replace(
    model: Decoder,
    *,
    dtype: DTypeLike | None = None,
    precision: Precision | None = None,
    backend: Backend | None = None,
    remat: bool | None = None,
    mesh: Mesh | None = None,
) -> Decoder:
    """A new model with these settings. It shares every weight that keeps its dtype and place.

    Args:
        remat: a gradient keeps only each layer's input, and computes the layer again.
    """
    require_model("replace", model)
    model = jax.tree.map(lambda weight: weight, model)
    configure(model, precision, backend)
    if remat is not None:
        checks.one_of("replace", "remat", remat, (False, True))
        model.remat = bool(remat)
    if dtype is not None or mesh is not None:
        filling = Filling(model, None if dtype is None else model_dtype(dtype), mesh=mesh)
        for path, weight in list(filling.weights.items()):
            filling.put(path, weight.get_value())
    return model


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


def configure(model: Decoder, precision: Precision | None, backend: Backend | None) -> None:
    if backend is not None:
        checks.one_of("model", "backend", backend, BACKENDS)
        for _, module in named_modules(model):
            if isinstance(module, Decoder | Matrix):
                module.backend = backend
    if precision is None:
        return
    if not isinstance(precision, Precision):
        raise TypeError(f"precision={precision!r} must be a gatework.Precision.")
    for glob in precision.sites:
        if not fnmatch.filter(site_names(model), glob):
            raise ValueError(
                f"precision.sites: {glob!r} matches no site of this model. Sites are embed, "
                "layers.N.mixer, layers.N.routing, layers.N.ffn, layers.N.residual and logits."
            )
    model.precision = precision


def model_dtype(dtype: DTypeLike) -> np.dtype:
    for allowed in map(np.dtype, checks.FLOATS):
        if dtype == allowed.name if isinstance(dtype, str) else allowed == dtype:
            return allowed
    raise ValueError(f"dtype={dtype!r} must be 'float32', 'bfloat16' or 'float16'.")
