"""Cuts a model's weights into the tensors of another tool's files: the inverse of `joining.py`."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from gatework.checkpoints import slabs
from gatework.checkpoints.checkpoint import Shape
from gatework.checkpoints.matching import Piece, written_pieces
from gatework.formats import Quantized
from gatework.layers import Decoder
from gatework.layers.weights import named_weights, owner_of, parts_of
from gatework.models.family import Tensors

_SHOWN = 3


class Target(NamedTuple):
    """
    Attributes:
        format: as `save` names it.
        tensors, layers: as `matching.match` takes them.
        pack: given a weight's path, and a tensor's name and part of it: a pytree of arrays that the
            files can hold and that has exactly its values, or None.
        holds: for an error, what `quantize` makes and these files hold.
    """

    format: str
    tensors: Tensors
    layers: str
    pack: Callable[[str, str, Quantized], Any]
    holds: str


class Output(NamedTuple):
    """`read` gives an array, or what `pack` does. `like` is that, with shapes for arrays."""

    path: str
    name: str
    shape: Shape
    like: Any
    read: Callable[[], Any]


def outputs(model: Decoder, blank: Decoder, target: Target, dequantize: bool) -> list[Output]:
    """Tries every packed weight, so that a refusal comes before anything is written."""
    host, result, unheld = _Host(model), [], {}
    for path, _ in named_weights(blank):
        parts = parts_of(getattr(*owner_of(model, path)).get_value())
        for piece in written_pieces(blank, path, target.tensors, target.format, target.layers):
            sources = [parts[index] for index, _ in _places(parts, piece)]
            cut = functools.partial(host.cut, path, piece)
            packed = next((part for part in sources if isinstance(part, Quantized)), None)
            read = functools.partial(_packed, target, path, piece.name, cut)
            like = packed and jax.tree.map(_shape_of, read())
            if like is None:
                if packed:
                    unheld[path] = packed.format
                dtype = model.dtype if packed else np.result_type(*(x.dtype for x in sources))
                like = jax.ShapeDtypeStruct(piece.shape, dtype)
                read = functools.partial(_dense, cut, like)
            result.append(Output(path, piece.name, piece.shape, like, read))
    if unheld and not dequantize:
        raise _refusal(target, unheld, model.dtype)
    return result


def with_progress(outputs: Iterable[Output]) -> Iterator[Output]:
    sizes = [(output, math.prod(output.shape)) for output in outputs]
    total = sum(size for _, size in sizes)
    with tqdm(total=total, desc="Saving", unit=" weights", unit_scale=True, leave=False) as bar:
        for output, size in sizes:
            yield output
            bar.update(size)


class _Host:
    """Keeps the latest weight, since it may be cut into a tensor for each expert."""

    def __init__(self, model: Decoder) -> None:
        self.model, self.held = model, dict[str, tuple[Any, ...]]()

    def cut(self, path: str, piece: Piece) -> list[Any]:
        if path not in self.held:
            self.held.clear()
            # An array keeps its host copy for as long as it lives, so read through a passing one.
            parts = parts_of(getattr(*owner_of(self.model, path)).get_value())
            self.held[path] = jax.tree.map(lambda array: np.asarray(array.copy()), parts)
        parts = self.held[path]
        return [parts[index][place] for index, place in _places(parts, piece)]


def _places(parts: tuple[Any, ...], piece: Piece) -> Iterator[tuple[int, Any]]:
    """Each part of a fused weight that a piece has rows of, and their index in it."""
    if len(parts) == 1:
        yield 0, piece.place or ...
        return
    *experts, rows = piece.place or (..., slice(0, piece.shape[-2]))
    start = 0
    for index, part in enumerate(parts):
        first, last = max(rows.start - start, 0), min(rows.stop - start, part.shape[-2])
        if first < last:
            leading = experts if piece.place else [slice(None)] * (part.ndim - 2)
            yield index, (*leading, slice(first, last))
        start += part.shape[-2]


def _packed(target: Target, path: str, name: str, cut: Callable[[], list[Any]]) -> Any:
    weight, *others = cut()
    return None if others else target.pack(path, name, weight)


def _dense(cut: Callable[[], list[Any]], like: jax.ShapeDtypeStruct) -> np.ndarray:
    def values(part: Any) -> np.ndarray:
        if not isinstance(part, Quantized):
            return part.astype(like.dtype, copy=False)
        return slabs.Slabs(part.shape, part.__getitem__).joined(lambda x: x.dequantize(like.dtype))

    parts = list(map(values, cut()))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-2)


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _refusal(target: Target, unheld: dict[str, str], dtype: np.dtype) -> ValueError:
    named = [f"{path} ({format})" for path, format in unheld.items()]
    more = f" and {len(named) - _SHOWN} more" if len(named) > _SHOWN else ""
    return ValueError(
        f"save: format={target.format!r} has no packed form with exactly the values of "
        f"{', '.join(named[:_SHOWN])}{more}. Pass dequantize=True (--dequantize) to write them in "
        f"{dtype}, which is larger, or quantize the original model to {target.holds}."
    )
