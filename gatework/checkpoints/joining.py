"""Reads the tensors of one weight, and joins them."""

import math
import warnings
from collections.abc import Collection, Mapping

import jax
import numpy as np
from flax import nnx

from gatework.checkpoints.checkpoint import Packed, Part, Shape, Stored
from gatework.checkpoints.matching import Match, Tensor
from gatework.layers.basic import RMSNorm
from gatework.layers.quantizing import matrices
from gatework.layers.weights import named_modules

# XLA on a CPU adopts a host buffer with this alignment, where it would copy any other.
_ALIGNMENT = 64


def joined(match: Match, dtype: np.dtype | None) -> Stored:
    """Vectors come in float32, since some stay so and some have arithmetic still to come."""
    if len(match.shape) == 1 or dtype is None:
        dtype = np.dtype("float32")
    if _is_mixed(match):
        return tuple(tensor.read() for tensor in match.tensors)
    whole = None
    for piece, tensor in zip(match.pieces, match.tensors, strict=True):
        arrays, structure = jax.tree.flatten(tensor.read())
        if whole is None and tensor.scheme:
            whole = [_empty((*match.shape[:-1], x.shape[-1]), x.dtype) for x in arrays]
        elif whole is None:
            whole = [_empty(match.shape, dtype)]
        for target, values in zip(whole, arrays, strict=True):
            target[piece.place] = values.reshape(target[piece.place].shape)
    return jax.tree.unflatten(structure, whole)


def unpackable(model: nnx.Module, matches: Mapping[str, Match]) -> list[str]:
    """The weights that are stored quantized in a way that their layer cannot hold."""
    allowed = dict(matrices(model))
    return [
        path
        for path, match in matches.items()
        if any(tensor.scheme for tensor in match.tensors)
        and (path not in allowed or (len(match.shape) > 2 and _is_mixed(match)))
    ]


def dequantized(match: Match) -> Match:
    def dense(tensor: Tensor) -> Tensor:
        return tensor._replace(read=lambda: _dense(tensor.read()), scheme=None)

    return match._replace(tensors=list(map(dense, match.tensors)))


def warn_dequantized(source: str, what: Collection[str]) -> None:
    if what:
        warnings.warn(
            f"{source}: gatework cannot keep these packed, so they are dequantized and take more "
            f"memory: {', '.join(what)}. Pass quantize= to pack them again.",
            stacklevel=4,
        )


def norm_offsets(model: nnx.Module) -> dict[str, float]:
    """What a norm adds to its weight. MLX and GGUF files hold the sum."""
    norms = [(path, norm) for path, norm in named_modules(model) if isinstance(norm, RMSNorm)]
    return {f"{path}.weight": norm.offset for path, norm in norms if norm.offset}


def _dense(part: Part) -> np.ndarray:
    return np.asarray(part.quantized().dequantize()) if isinstance(part, Packed) else part


def _is_mixed(match: Match) -> bool:
    return len({tensor.scheme and (tensor.scheme, tensor.dtype) for tensor in match.tensors}) > 1


def _empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
