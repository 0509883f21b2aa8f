"""Models with random weights."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, DTypeLike

from gatework.formats import Precision
from gatework.layers import Decoder
from gatework.layers.weights import named_weights, stays_float32
from gatework.models import room
from gatework.models.registry import PRESETS, resolve
from gatework.ops import checks
from gatework.ops.backends import Backend
from gatework.transforms.filling import Filling
from gatework.transforms.replace import configure, model_dtype
from gatework.transforms.schemes import Formats


def from_config(
    config: str | Mapping[str, Any],
    *,
    seed: int = 0,
    dtype: DTypeLike = "bfloat16",
    quantize: Formats | None = None,
    precision: Precision | None = None,
    backend: Backend = "auto",
    mesh: Mesh | None = None,
) -> Decoder:
    """A model with random weights, from a dict in `config.json` form or the name of a preset."""
    name = config if isinstance(config, str) else "this config"
    if not isinstance(config, Mapping):
        if not isinstance(config, str) or config not in PRESETS:
            raise ValueError(f"config={config!r} is not a dict or a preset: {', '.join(PRESETS)}.")
        config = PRESETS[config]
    family, resolved = resolve(config)
    model, dtype, key = family.build(resolved), model_dtype(dtype), jax.random.key(seed)
    configure(model, precision, backend)
    filling = Filling(model, dtype, quantize, mesh)
    if not checks.is_traced(key):  # under `eval_shape`, nothing is allocated
        room.check(name, filling, {})
    for path, weight in list(named_weights(model)):
        blank, stored = weight.get_value(), np.dtype("float32") if stays_float32(weight) else dtype
        if blank.std:
            stream = np.uint32(zlib.crc32(path.encode()))
            filling.put(path, _normal(key, stream, blank.mean, blank.std, blank.shape, stored))
        else:
            filling.put(path, np.full(blank.shape, blank.mean, stored))
    return model


@functools.partial(jax.jit, static_argnums=(4, 5))
def _normal(
    key: Array, stream: Array, mean: float, std: float, shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    draws = jax.random.normal(jax.random.fold_in(key, stream), shape, jnp.float32)
    return (mean + std * draws).astype(dtype)
