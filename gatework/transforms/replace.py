"""A new model from an old one, with other settings, another dtype or on a mesh."""

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import DTypeLike

from gatework.formats import Precision
from gatework.layers import sites
from gatework.layers.decoder import Decoder, require_model
from gatework.layers.state import flat
from gatework.ops import checks
from gatework.ops.backends import BACKENDS, Backend
from gatework.transforms.filling import Filling
from gatework.transforms.schemes import check_weight_policy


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
    model = jax.tree.map(lambda weight: weight, flat(model)).module()
    configure(model, precision, backend)
    if remat is not None:
        checks.one_of("replace", "remat", remat, (False, True))
        model.remat = bool(remat)
    if dtype is not None or mesh is not None:
        filling = Filling(model, None if dtype is None else model_dtype(dtype), mesh=mesh)
        for path, weight in list(filling.weights.items()):
            filling.put(path, weight.get_value())
    return model


def configure(model: Decoder, precision: Precision | None, backend: Backend | None) -> None:
    if backend is not None:
        checks.one_of("model", "backend", backend, BACKENDS)
        model.backend = backend
    if precision is None:
        return
    if not isinstance(precision, Precision):
        raise TypeError(f"precision={precision!r} must be a gatework.Precision.")
    for glob in precision.sites:
        sites.matching("precision.sites", model, glob)
    if precision.weights:
        check_weight_policy(model, precision)
    model.precision = precision


def model_dtype(dtype: DTypeLike) -> np.dtype:
    for allowed in map(np.dtype, checks.FLOATS):
        if dtype == allowed.name if isinstance(dtype, str) else allowed == dtype:
            if jax.dtypes.canonicalize_dtype(allowed) != allowed:
                raise ValueError(
                    f"dtype={dtype!r} needs JAX's 64-bit mode. Make and run the model inside "
                    "`with jax.enable_x64(True):`."
                )
            return allowed
    raise ValueError(f"dtype={dtype!r} must be 'float32', 'bfloat16', 'float16' or 'float64'.")
