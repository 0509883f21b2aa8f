"""Undoes what llama.cpp's converter does to a family's tensors, as each is read."""

import dataclasses
import functools
import operator
import typing
from collections.abc import Callable

import jax
import numpy as np

from gatework.checkpoints.checkpoint import Packed, Part
from gatework.checkpoints.gguf.configs import ROPE_DIVISORS
from gatework.checkpoints.joining import dequantized
from gatework.checkpoints.matching import Tensor
from gatework.formats.packed.affine import GROUP_SIZES
from gatework.formats.packing import as_stream
from gatework.formats.schemes import Scheme
from gatework.layers import Decoder
from gatework.models.config import Config
from gatework.models.gguf import Gguf

LAYERS = "blk"


def unused(form: Gguf, config: Config, blocks: int) -> str:
    """Any blocks after the model's own layers are for drafting tokens."""
    layers = config["num_hidden_layers"]
    drafts = "|".join(map(str, range(layers, min(blocks, 2 * layers))))
    return rf"{ROPE_DIVISORS}|{LAYERS}\.({drafts})\..*|{form.unused(config)}"


def restored(form: Gguf, model: Decoder, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors that read as Hugging Face's do. Their shapes are checked before any is read."""
    result = dict(tensors)
    for index, layer in enumerate(model.layers):
        form.restore(model.config, layer, _Edits(result, f"{LAYERS}.{index}."))
    return result


@dataclasses.dataclass(frozen=True)
class _Edits:
    """See `models.gguf.Edits`."""

    tensors: dict[str, Tensor]
    prefix: str

    def change(self, name: str, change: Callable[[np.ndarray], np.ndarray], run: int = 0) -> None:
        if tensor := self.tensors.get(self.prefix + name):
            if tensor.scheme and run % tensor.scheme.packed_format.block:
                tensor = _without_blocks(tensor, tensor.scheme, run)
            read = functools.partial(_changed, tensor, change)
            self.tensors[self.prefix + name] = tensor._replace(read=read, read_rows=None)

    def split(self, name: str, first: str, second: str, rows: int) -> None:
        if whole := self.tensors.pop(self.prefix + name, None):
            for part, place in (first, slice(rows)), (second, slice(rows, None)):
                count = len(range(whole.shape[0])[place])
                self.tensors[self.prefix + part] = whole._replace(shape=(count, *whole.shape[1:]))
                self.change(part, operator.itemgetter(place))


def _without_blocks(tensor: Tensor, scheme: Scheme, run: int) -> Tensor:
    """The same values, in a form whose columns can move in such runs."""
    if run % scheme.group_size or scheme.group_size not in GROUP_SIZES:
        return dequantized(tensor)
    affine = scheme._replace(format=f"affine{scheme.packed_format.bits}")

    def read() -> Packed:
        weight = typing.cast(Packed, tensor.read()).quantized()
        arrays = as_stream(weight.codes, weight.bits), *weight.factors()
        return Packed(tuple(map(np.asarray, arrays)), affine)

    return tensor._replace(read=read, scheme=affine)


def _changed(tensor: Tensor, change: Callable[[np.ndarray], np.ndarray]) -> Part:
    return jax.tree.map(change, tensor.read())
