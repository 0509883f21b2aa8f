"""Layers are built with blank weights, which a checkpoint or a random draw then fills."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, DTypeLike

from gatework.formats import Quantized


@dataclasses.dataclass(frozen=True)
class Blank:
    """A weight's shape, and the normal distribution that a random model draws it from."""

    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0
    parts: tuple[int, ...] = ()  # for a fused projection, the outputs of each part


class Buffer(nnx.Variable):
    """A weight that training leaves alone."""


def matrix(*shape: int, parts: tuple[int, ...] = ()) -> nnx.Param:
    return nnx.Param(Blank(shape, std=shape[-1] ** -0.5, parts=parts))


def stays_float32(weight: nnx.Variable) -> bool:
    return weight.get_metadata().get("float32", False)


def parts_of(weight: Any) -> tuple[Any, ...]:
    """A weight is an array or a `Quantized`; or a tuple, if its fused parts differ in format."""
    return weight if isinstance(weight, tuple) else (weight,)


def dense(weight: Any, dtype: DTypeLike) -> Array:
    """As one array. Its packed parts are unpacked to `dtype`."""
    parts = [x.dequantize(dtype) if isinstance(x, Quantized) else x for x in parts_of(weight)]
    return jnp.concatenate(parts, axis=-2)


def shape_of(weight: Any) -> tuple[int, ...]:
    if not isinstance(weight, tuple):
        return weight.shape
    *leading, _, inputs = weight[0].shape
    return *leading, sum(part.shape[-2] for part in weight), inputs


def owner_of(module: nnx.Module, path: str) -> tuple[Any, str]:
    """The module that holds what is at `path`, and its name there."""

    def child(module: Any, name: str) -> Any:
        return module[int(name)] if name.isdigit() else getattr(module, name)

    *owners, name = path.split(".")
    return functools.reduce(child, owners, module), name


def named_weights(module: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    return _named(module, nnx.Variable)


def named_modules(module: nnx.Module) -> Iterator[tuple[str, nnx.Module]]:
    return _named(module, nnx.Module)


def _named(module: nnx.Module, kind: type) -> Iterator[tuple[str, Any]]:
    for path, node in nnx.iter_graph(module):
        if isinstance(node, kind):
            yield ".".join(map(str, path)), node
