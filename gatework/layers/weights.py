"""Layers are built with blank weights, which a checkpoint or a random draw then fills."""

import dataclasses
from collections.abc import Iterator

from flax import nnx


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


def named_weights(module: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable):
            yield ".".join(map(str, path)), node
