"""Puts weights into a model, one at a time: cast, quantized, and placed on their devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import DTypeLike

from gatework.formats import Quantized
from gatework.formats.schemes import Scheme, quantize_array
from gatework.layers.decoder import Decoder
from gatework.layers.weights import (
    Blank,
    Buffer,
    named_weights,
    owner_of,
    parts_of,
    stays_float32,
)
from gatework.transforms.schemes import Formats, matrices, schemes_for
from gatework.transforms.shard import checked_mesh, placed, sharding_of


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
        mesh: Mesh | None = None,
        group_size: int | None = None,
    ) -> None:
        if mesh is not None:
            model.mesh = checked_mesh(mesh)
        self.model, self.dtype = model, dtype
        self.weights = dict(named_weights(model)) | dict(matrices(model))  # two may share one
        self.schemes = {} if quantize is None else schemes_for(model, quantize, group_size)

    def put(self, path: str, value: Any) -> None:
        """`value` is an array, a `Quantized`, or a tuple of those that join along the outputs."""
        variable = self.weights[path]
        dtype = np.dtype("float32") if stays_float32(variable) else self.dtype
        parts = [_cast(part, dtype) for part in parts_of(value)]
        if scheme := self.schemes.get(path):
            dtype = self.model.dtype if dtype is None else dtype
            parts = [_in_scheme(part, scheme, dtype, path) for part in parts]
        parts = [placed(part, sharding_of(self.model, path, part)) for part in _joined(parts)]
        weight = jax.block_until_ready(parts[0] if len(parts) == 1 else tuple(parts))
        if isinstance(weight, jax.Array) and not isinstance(
            variable.get_value(), Quantized | tuple
        ):
            variable.set_value(weight)
        else:
            self.weights[path] = (nnx.Param if isinstance(weight, jax.Array) else Buffer)(weight)
            setattr(*owner_of(self.model, path), self.weights[path])
        owner, name = owner_of(self.model, path)
        if name == "gate_up" and self.model.mesh is not None:
            # The groups of `gate_up` decide how both weights are split.
            down = owner.down.get_value()
            if not isinstance(down, Blank):
                sharding = owner.sharding_of("down", down, self.model.mesh)
                owner.down.set_value(placed(down, sharding))


def _cast(part: Any, dtype: DTypeLike | None) -> Any:
    if dtype is None or isinstance(part, Quantized) or part.dtype == dtype:
        return part
    return part.astype(dtype) if jnp.issubdtype(part.dtype, jnp.floating) else part


def _in_scheme(part: Any, scheme: Scheme, dtype: DTypeLike, path: str) -> Quantized:
    if not isinstance(part, Quantized):
        return quantize_array(part, scheme, path)
    if (part.format, part.group_size) == scheme:
        return part
    return quantize_array(part.dequantize(dtype), scheme, path)


def _joined(parts: list[Any]) -> list[Any]:
    """Neighbours of one format become one weight."""
    runs: list[list[Any]] = []
    for part in parts:
        if runs and _kind(runs[-1][0]) == _kind(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [
        run[0] if len(run) == 1 else jax.tree.map(lambda *x: jnp.concatenate(x, axis=-2), *run)
        for run in runs
    ]


def _kind(part: Any) -> tuple[Any, list[np.dtype]]:
    leaves, structure = jax.tree.flatten(part)
    return structure, [leaf.dtype for leaf in leaves]
