"""Changes how a model computes, and keeps its weights."""

import fnmatch

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import DTypeLike

from gatework.formats import Precision
from gatework.layers.decoder import Decoder
from gatework.layers.weights import named_weights, stays_float32
from gatework.ops import checks
from gatework.ops.backends import BACKENDS, Backend


def replace(
    model: Decoder,
    *,
    dtype: DTypeLike | None = None,
    precision: Precision | None = None,
    backend: Backend | None = None,
) -> Decoder:
    """A new model with these settings. It shares every weight whose dtype stays the same."""
    model = jax.tree.map(lambda weight: weight, model)
    configure(model, precision, backend)
    if dtype is not None:
        dtype = model_dtype(dtype)
        for _, weight in named_weights(model):
            if not stays_float32(weight) and jnp.issubdtype(weight.dtype, jnp.floating):
                weight.set_value(weight.get_value().astype(dtype))
    return model


def configure(model: Decoder, precision: Precision | None, backend: Backend | None) -> None:
    if backend is not None:
        checks.one_of("model", "backend", backend, BACKENDS)
        if backend == "tpu":
            raise NotImplementedError("There are no TPU kernels; use backend='auto' or 'xla'.")
        model.backend = backend
    if precision is None:
        return
    if not isinstance(precision, Precision):
        raise TypeError(f"precision={precision!r} must be a gatework.Precision.")
    for glob in precision.sites:
        if not fnmatch.filter(_sites(model), glob):
            raise ValueError(
                f"precision.sites: {glob!r} matches no site of this model. Sites are embed, "
                "layers.N.mixer, layers.N.routing, layers.N.ffn, layers.N.residual and logits."
            )
    model.precision = precision


def _sites(model: Decoder) -> list[str]:
    sites = ["embed", "logits"]
    for index, layer in enumerate(model.layers):
        kinds = ["mixer", "ffn", "residual", *["routing"] * hasattr(layer.ffn, "experts")]
        sites += [f"layers.{index}.{kind}" for kind in kinds]
    return sites


def model_dtype(dtype: DTypeLike) -> np.dtype:
    for allowed in map(np.dtype, checks.FLOATS):
        if dtype == allowed.name if isinstance(dtype, str) else allowed == dtype:
            return allowed
    raise ValueError(f"dtype={dtype!r} must be 'float32', 'bfloat16' or 'float16'.")
