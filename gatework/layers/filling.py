"""Puts weights into a model, one at a time: cast, quantized, and placed on their devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import DTypeLike

from gatework.formats import Quantized
from gatework.formats.schemes import Scheme, quantize_array
from gatework.layers.decoder import Decoder
from gatework.layers.quantizing import Formats, plan
from gatework.layers.weights import Buffer, Weight, named_weights, parts_of, stays_float32


class Filling:
    """Checks `quantize` and `mesh` at once, before any weight is read.

    Args:
        dtype: for dense weights. None keeps the dtype that each comes in.
    """

    def __init__(
        self,
        model: Decoder,
        dtype: DTypeLike | None,
        quantize: Formats | None = None,
        mesh: Any = None,
        group_size: int | None = None,
    ) -> None:
        if mesh is not None:
            raise NotImplementedError("mesh")
        self.model, self.dtype = model, dtype
        self.weights = dict(named_weights(model))
        self.schemes = {} if quantize is None else plan(model, quantize, group_size)

    def put(self, path: str, value: Any) -> None:
        """`value` is an array, a `Quantized`, or a tuple of those that join along the outputs."""
        variable = self.weights[path]
        dtype = np.dtype("float32") if stays_float32(variable) else self.dtype
        parts = [_cast(part, dtype) for part in parts_of(value)]
        if scheme := self.schemes.get(path):
            dtype = self.model.dtype if dtype is None else dtype
            parts = [_in_scheme(part, scheme, dtype, path) for part in parts]
        weight = jax.block_until_ready(jax.device_put(_joined(parts), may_alias=True))
        if isinstance(weight, jax.Array) and not isinstance(
            variable.get_value(), Quantized | tuple
        ):
            variable.set_value(weight)
            return
        *owners, name = path.split(".")
        owner = functools.reduce(_child, owners, self.model)
        self.weights[path] = (nnx.Param if isinstance(weight, jax.Array) else Buffer)(weight)
        setattr(owner, name, self.weights[path])


def _child(module: Any, name: str) -> Any:
    return module[int(name)] if name.isdigit() else getattr(module, name)


def _cast(part: Any, dtype: DTypeLike | None) -> Any:
    unchanged = dtype is None or isinstance(part, Quantized) or part.dtype == dtype
    return part if unchanged else part.astype(dtype)


def _in_scheme(part: Any, scheme: Scheme, dtype: DTypeLike, path: str) -> Quantized:
    if not isinstance(part, Quantized):
        return quantize_array(part, scheme, path)
    if (part.format, part.group_size) == scheme:
        return part
    return quantize_array(part.dequantize(dtype), scheme, path)


def _joined(parts: list[Any]) -> Weight:
    """Neighbours of one format become one weight."""
    runs: list[list[Any]] = []
    for part in parts:
        if runs and _kind(runs[-1][0]) == _kind(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    merged = [
        run[0] if len(run) == 1 else jax.tree.map(lambda *x: jnp.concatenate(x, axis=-2), *run)
        for run in runs
    ]
    return merged[0] if len(merged) == 1 else tuple(merged)


def _kind(part: Any) -> tuple[Any, list[np.dtype]]:
    leaves, structure = jax.tree.flatten(part)
    return structure, [leaf.dtype for leaf in leaves]
