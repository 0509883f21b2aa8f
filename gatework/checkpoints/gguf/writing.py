"""Writes a model as one GGUF file."""

import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from gatework import atomic
from gatework.checkpoints import portable, repacking, splitting
from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.files import warn
from gatework.checkpoints.gguf import configs, encoding, settings, vocabulary
from gatework.checkpoints.gguf.layouts import LAYERS
from gatework.checkpoints.matching import Tensor
from gatework.checkpoints.slabs import Slabs
from gatework.checkpoints.splitting import Output
from gatework.formats import Quantized, packing
from gatework.formats.packed.ggml import GGML, InBlocks
from gatework.formats.schemes import Scheme
from gatework.layers import Decoder
from gatework.layers.norm import RMSNorm
from gatework.layers.weights import named_modules
from gatework.models.gguf import Entries, Recoding
from gatework.transforms.schemes import matrices

type _Change = Callable[[np.ndarray], np.ndarray]

_SMALLEST_FIRST = sorted(GGML, key=lambda format: format.block_bytes)


def for_llama_cpp(model: Decoder, tokenizer: Any, dequantize: bool) -> portable.Write:
    blank = portable.blank_of(model, "gguf")
    architecture, form = configs.written_as(blank)
    metadata, divisors = configs.metadata_of(blank, architecture, form)
    edits = _Edits()
    for index, layer in enumerate(blank.layers):
        form.restore(blank.config, layer, dataclasses.replace(edits, prefix=f"{LAYERS}.{index}."))
    target = splitting.Target("gguf", form.tensors, LAYERS, edits.pack, "q8_0, q4_0 or q4_1")
    outputs = splitting.outputs(model, blank, target, dequantize)
    outputs = [edits.undone(output) for output in _as_llama_cpp_computes(blank, outputs)]
    if divisors is not None:
        shape, name = divisors.shape, configs.ROPE_DIVISORS
        outputs.append(Output("", name, shape, divisors, lambda: divisors))
    tensors = {x.name: Tensor(x.name, x.shape, "F32", x.read) for x in outputs}
    portable.check_same(blank, configs.config_entries(metadata, tensors)[1], "gguf", "llama.cpp")
    if lacking := form.lacks(blank.config):
        options = ", ".join(f"{name}={blank.config[name]}" for name in lacking)
        warn(f"save: llama.cpp has no {architecture} with {options}, so it will not open this.")
    metadata |= vocabulary.metadata_of(tokenizer, model, architecture)
    metadata |= settings.metadata_of(model.generation_config)
    return lambda path: _write(path, metadata, outputs)


def _write(path: atomic.Location, metadata: Entries, outputs: list[Output]) -> None:
    atomic.expanded(path).resolve().parent.mkdir(parents=True, exist_ok=True)
    with atomic.writing(path) as file:
        encoding.write(file, metadata, outputs)


def check_replaceable(path: Path) -> None:
    if re.search(r"-\d{5}-of-\d{5}\.gguf$", path.name):
        raise ValueError(f"save: {path} would be read as a part of a split model. Rename it.")
    if path.is_dir():
        raise FileExistsError(f"save: {path} is a folder; name a file, as {path / 'model.gguf'}.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) not in (b"GGUF", b""):
                raise FileExistsError(
                    f"save: {path} is not a GGUF file, so it is left as it is. Name a new file."
                )


def _as_llama_cpp_computes(blank: Decoder, outputs: list[Output]) -> list[Output]:
    """It has only float32 for vectors, convolutions and dense routers, and norms add no offset."""
    modules = dict(named_modules(blank))
    narrow = dict(matrices(blank))

    def converted(output: Output) -> Output:
        module = modules.get(output.path.removesuffix(".weight"))
        whole = getattr(module, "split_by", True) is None  # as only routers are
        if isinstance(output.like, Packed) or (output.path in narrow and not whole):
            return output
        offset = module.offset if isinstance(module, RMSNorm) else 0
        shape = output.shape if output.path in narrow else _squeezed(output.shape)

        def read() -> np.ndarray:
            values = output.read().astype(np.float32).reshape(shape)
            return values + np.float32(offset) if offset else values

        like = jax.ShapeDtypeStruct(shape, np.float32)
        return output._replace(shape=shape, like=like, read=read)

    return list(map(converted, outputs))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A convolution has no axis for its one input channel."""
    return (shape[0], shape[2]) if len(shape) == 3 and shape[1] == 1 else shape


@dataclasses.dataclass(frozen=True)
class _Edits:
    """Notes what a reader would do to each tensor: see `models.gguf.Edits`."""

    noted: dict[str, list[tuple[_Change, int]]] = dataclasses.field(default_factory=dict)
    prefix: str = ""

    def change(self, name: str, change: _Change, run: int = 0) -> None:
        self.noted.setdefault(self.prefix + name, []).append((change, run))

    def split(self, name: str, first: str, second: str, rows: int) -> None:
        pass

    def pack(self, path: str, name: str, weight: Quantized) -> Packed | None:
        """Columns that are reordered must be so in whole blocks."""
        runs = math.gcd(*(run for _, run in self.noted.get(name, [])))
        own = weight.packed_format
        if isinstance(own, InBlocks) and runs % own.block == 0:
            return repacking.packed(weight)
        if own.name == "mxfp4" and runs % own.block == 0:
            blocks = Slabs(weight.shape, weight.__getitem__).joined(_mxfp4_blocks)
            return Packed((blocks,), Scheme(own.name, own.block))
        schemes = [Scheme(f.name, f.block) for f in _SMALLEST_FIRST if runs % f.block == 0]
        return repacking.repacked(weight, [(each, np.dtype("float16")) for each in schemes])

    def undone(self, output: Output) -> Output:
        def read() -> Any:
            stored = output.read()
            for change, run in reversed(self.noted.get(output.name, [])):
                stored = jax.tree.map(_inverse(change, run, output.shape), stored)
            return stored

        return output._replace(read=read)


@jax.jit
def _mxfp4_blocks(weight: Quantized) -> UInt8[Array, "*batch bytes"]:
    """The scale's byte, and then the codes as Q4_0 has them."""
    codes = packing.in_runs(packing.unpack(weight.codes, 4), weight.group_size)
    parts = weight.scales.view(np.uint8)[..., None], packing.to_planes(codes, 4, 16, np.uint8)
    return packing.joined_runs(jnp.concatenate(parts, axis=-1))


def _inverse(change: _Change, run: int, shape: tuple[int, ...]) -> _Change:
    """A reordering is learnt from what it does to the indices."""
    if isinstance(change, Recoding):
        return change.write
    indices = np.arange(shape[-1] // run)[None] if run else np.arange(shape[0])[:, None]
    order = change(indices).ravel()
    if not np.array_equal(np.sort(order), indices.ravel()):
        raise TypeError(f"Gguf: restore's change {change} neither reorders nor is a Recoding.")
    back = np.argsort(order)
    if run:
        return lambda x: x.reshape(len(x), len(back), -1).take(back, axis=1).reshape(x.shape)
    return lambda x: x[back]
