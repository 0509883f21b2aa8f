"""Reads our own format."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gatework.checkpoints import tokenizer
from gatework.checkpoints.checkpoint import Check, Checkpoint, Stored
from gatework.checkpoints.files import blaming, check_present, damaged
from gatework.checkpoints.matching import refuse
from gatework.checkpoints.native import arrays, structure
from gatework.checkpoints.native.manifest import NAME, Manifest, precision_from
from gatework.checkpoints.sources import Source
from gatework.layers import Decoder
from gatework.layers.weights import bytes_of, named_weights
from gatework.models.config import Config
from gatework.transforms.replace import configure


def read(source: Source, check: Check) -> Checkpoint:
    path = source.file(NAME)
    manifest = Manifest.read(path)
    with blaming(path):
        model, trial = (structure.build(manifest.config, manifest.stand_ins) for _ in range(2))
        configure(model, precision_from(manifest.precision), None)
        sizes = {f"{manifest.data}/{name}": int(size) for name, size in manifest.files.items()}
    model.generation_config = Config(manifest.generation_config)
    check(trial, False)

    folder = source.fetch(sizes)
    room = sum(_checked_size(folder / name, size) for name, size in sizes.items())
    data = folder.absolute() / manifest.data
    batches = {data / "weights" / str(n): formats for n, formats in enumerate(manifest.weights)}
    declared: arrays.Weights = {}
    for batch, formats in batches.items():
        with blaming(batch), arrays.checkpointer() as checkpointer:
            stored = checkpointer.metadata(batch).item_metadata.tree
            shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in stored.items()}
            declared |= arrays.gathered(shapes, formats)
    stored_bytes = {name: bytes_of(parts) for name, parts in declared.items()}
    if sum(stored_bytes.values()) > room:  # nothing is compressed
        raise ValueError(f"{data} is damaged: it declares more weights than its files can hold.")
    refuse(faults_of(model, declared), source.name)
    norm: Any = declared["norm.weight"][0]
    model.norm.weight.set_value(norm)  # which gives the model its dtype

    def weights(dtype: np.dtype | None) -> Iterator[tuple[str, Stored]]:
        for batch, formats in batches.items():
            with blaming(batch), arrays.checkpointer() as checkpointer:
                restored = arrays.gathered(checkpointer.restore(batch), formats)
            while restored:
                yield restored.popitem()

    names = [name.removeprefix("tokenizer/") for name in manifest.files]
    return Checkpoint(model, tokenizer.read(data / "tokenizer", names), None, weights, stored_bytes)


def faults_of(blank: Decoder, weights: Mapping[str, tuple[Any, ...]]) -> list[str]:
    """How the parts of each weight differ from what a blank model needs."""
    needed = {path: weight.get_value().shape for path, weight in named_weights(blank)}
    faults = [f"{path} is missing" for path in needed if not weights.get(path)]
    for path, parts in weights.items():
        shapes = [tuple(part.shape) for part in parts]
        if len(shapes) > 1 and all(len(s) == 2 and s[1:] == shapes[0][1:] for s in shapes):
            shapes = [(sum(shape[0] for shape in shapes), shapes[0][1])]
        if path not in needed:
            faults.append(f"{path} is unexpected")
        elif shapes and shapes != [needed[path]]:
            faults.append(f"{path} has shape {shapes[0]}, where {needed[path]} is expected")
    return faults


def _checked_size(file: Path, written: int) -> int:
    """Larger is no fault: Git on Windows adds to the ends of lines."""
    check_present(file)
    if (size := file.stat().st_size) < written:
        raise damaged(file, f"has {size} of its {written} bytes")
    return size
