"""Reads the tensors of each weight, and joins them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from gatework.checkpoints import slabs
from gatework.checkpoints.checkpoint import Packed, Part, Stored
from gatework.checkpoints.files import warn
from gatework.checkpoints.matching import Match, Tensor
from gatework.layers.norm import RMSNorm
from gatework.layers.weights import named_modules
from gatework.models.room import packed_bytes
from gatework.transforms.schemes import matrices


class Weights:
    """A model's weights, as a checkpoint's tensors give them.

    Args:
        summed_norms: the files hold 1 + w for a norm that scales by that, as MLX and GGUF do.

    Attributes:
        dequantized: the weights that are stored packed in a way that their layer cannot hold.
    """

    def __init__(self, model: nnx.Module, matches: Mapping[str, Match], summed_norms: bool) -> None:
        self.matches, self.dequantized = dict(matches), []
        allowed = dict(matrices(model))
        for path, match in matches.items():
            holds = path in allowed and not (len(match.shape) > 2 and _is_mixed(match))
            if not holds and any(tensor.scheme for tensor in match.tensors):
                self.matches[path] = match._replace(tensors=list(map(dequantized, match.tensors)))
                self.dequantized.append(path)
        self.offsets = {
            f"{path}.weight": norm.offset
            for path, norm in named_modules(model)
            if summed_norms and isinstance(norm, RMSNorm) and norm.offset
        }

    def read(self, dtype: np.dtype | None) -> Iterator[tuple[str, Stored]]:
        for path, match in self.matches.items():
            value: Any = _table(path, match) or _joined(match, dtype)
            yield path, value - self.offsets[path] if path in self.offsets else value

    def packed_bytes(self) -> dict[str, int]:
        return {
            path: sum(packed_bytes(math.prod(t.shape), t.scheme) for t in match.tensors if t.scheme)
            for path, match in self.matches.items()
            if any(tensor.scheme for tensor in match.tensors)
        }


def _table(path: str, match: Match) -> slabs.Slabs | None:
    """An embedding or a head may be half of a model, so it is never whole in any other form."""
    tensor = match.tensors[0]
    whole = len(match.shape) == 2 and tensor.shape == match.shape
    if path.startswith("layers.") or not (whole and tensor.read_rows):
        return None
    large = math.prod(match.shape) > slabs.SLAB_WEIGHTS
    return slabs.Slabs(match.shape, tensor.read_rows) if large else None


def _joined(match: Match, dtype: np.dtype | None) -> Stored:
    """Vectors come in float32, since some stay so and some have arithmetic still to come."""
    if len(match.shape) == 1 or dtype is None:
        dtype = np.dtype("float32")
    if _is_mixed(match):
        return tuple(tensor.read() for tensor in match.tensors)
    whole: list[np.ndarray] = []
    for piece, tensor in zip(match.pieces, match.tensors, strict=True):
        arrays, structure = jax.tree.flatten(tensor.read())
        if not whole and tensor.scheme:
            whole = [slabs.empty((*match.shape[:-1], x.shape[-1]), x.dtype) for x in arrays]
        elif not whole:
            whole = [slabs.empty(match.shape, dtype)]
        for target, values in zip(whole, arrays, strict=True):
            target[piece.place] = values.reshape(target[piece.place].shape)
    return jax.tree.unflatten(structure, whole)


def dequantized(tensor: Tensor) -> Tensor:
    return tensor._replace(read=lambda: _dense(tensor.read()), scheme=None, read_rows=None)


def warn_dequantized(source: str, what: Sequence[str]) -> None:
    if what:
        warn(
            f"{source}: gatework cannot keep these packed, so they are dequantized: "
            f"{', '.join(what)}. They take more memory, unless quantize= packs them again."
        )


def _dense(part: Part) -> np.ndarray:
    return np.asarray(part.quantized().dequantize()) if isinstance(part, Packed) else part


def _is_mixed(match: Match) -> bool:
    return len({tensor.scheme and (tensor.scheme, tensor.dtype) for tensor in match.tensors}) > 1
