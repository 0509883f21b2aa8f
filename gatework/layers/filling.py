"""Puts weights into a model, one at a time: cast, quantized, and placed on their devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import DTypeLike

from gatework.formats import Quantized
from gatework.formats.schemes import Scheme, quantize_array
from gatework.layers.basic import Matrix
from gatework.layers.decoder import Decoder
from gatework.layers.feed_forward import Experts
from gatework.layers.quantizing import Formats, plan
from gatework.layers.sharding import Split, checked_mesh
from gatework.layers.weights import (
    Blank,
    Buffer,
    named_modules,
    named_weights,
    parts_of,
    stays_float32,
)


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
            mesh = checked_mesh(mesh)
            for _, module in named_modules(model):
                if isinstance(module, Decoder | Matrix | Experts):
                    module.mesh = mesh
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
        parts = [_placed(part, sharding_of(self.model, path, part)) for part in _joined(parts)]
        weight = jax.block_until_ready(parts[0] if len(parts) == 1 else tuple(parts))
        if isinstance(weight, jax.Array) and not isinstance(
            variable.get_value(), Quantized | tuple
        ):
            variable.set_value(weight)
        else:
            self.weights[path] = (nnx.Param if isinstance(weight, jax.Array) else Buffer)(weight)
            setattr(*_owner(self.model, path), self.weights[path])
        owner, name = _owner(self.model, path)
        if name == "gate_up" and self.model.mesh is not None:
            # The groups of `gate_up` decide how both weights are split.
            down = owner.down.get_value()
            if not isinstance(down, Blank):
                owner.down.set_value(_placed(down, owner.sharding_of("down", down)))


def sharding_of(model: Decoder, path: str, part: Any) -> NamedSharding | None:
    """Where a weight lies. Whatever is not a matrix is whole on every device."""
    owner, name = _owner(model, path)
    split = owner.sharding_of(name, part) if isinstance(owner, Matrix | Experts) else None
    return split or Split(model.mesh).sharding("")


def _owner(model: Decoder, path: str) -> tuple[Any, str]:
    def child(module: Any, name: str) -> Any:
        return module[int(name)] if name.isdigit() else getattr(module, name)

    *owners, name = path.split(".")
    return functools.reduce(child, owners, model), name


def _placed(part: Any, sharding: NamedSharding | None) -> Any:
    def place(leaf: Any) -> jax.Array:
        spread = isinstance(leaf, jax.core.Tracer) or not getattr(
            leaf, "is_fully_addressable", True
        )
        if sharding is None or sharding.is_fully_addressable or spread:
            return jax.device_put(leaf, sharding, may_alias=True)
        # Each process sends its own shards, where device_put would compare every host's copy.
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(place, part)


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
