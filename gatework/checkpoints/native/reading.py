"""Reads our own format."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from gatework.checkpoints import tokenizer
from gatework.checkpoints.checkpoint import Check, Checkpoint, Stored
from gatework.checkpoints.files import blaming
from gatework.checkpoints.matching import refuse
from gatework.checkpoints.native import arrays, structure, version1, version2
from gatework.checkpoints.native.manifest import NAME, Manifest, precision_from
from gatework.checkpoints.sources import Source
from gatework.formats.sizes import bytes_of
from gatework.layers import Decoder
from gatework.layers.weights import named_weights
from gatework.models.config import Config
from gatework.transforms.replace import configure


class Reader(Protocol):
    """The arrays in a data folder of one format version."""

    shapes: arrays.Shapes

    def __init__(self, data: Path, manifest: Manifest) -> None: ...

    def read(self, names: list[str]) -> Iterator[np.ndarray]: ...


class Replaced(OSError):
    """A save removed the data that a load still needed."""


_READERS: dict[int, type[Reader]] = {1: version1.Reader, 2: version2.Reader}


def read(source: Source, check: Check) -> Checkpoint:
    path = source.file(NAME)
    if source.on_hub:
        manifest = Manifest.read(path)
        check(_blank(manifest, path), False)
        source.fetch(f"{manifest.data}/{name}" for name in manifest.files)
    while True:
        with contextlib.suppress(Replaced):
            return read_at(path, path.parent)


def read_at(path: Path, folder: Path) -> Checkpoint:
    """`path` is a manifest, and `folder` holds the data folder that it names."""
    manifest = Manifest.read(path)
    data = folder.absolute() / manifest.data
    with _unless_replaced(path, manifest):  # first of all, to leave a save the least time
        reader = _READERS[manifest.version](data, manifest)
        room = sum((data / name).stat().st_size for name in manifest.files)
        files = [name.removeprefix("tokenizer/") for name in manifest.files]
        stored_tokenizer = tokenizer.read(data / "tokenizer", files)
    model = _blank(manifest, path)
    with blaming(path):
        formats = {name: parts for batch in manifest.weights for name, parts in batch.items()}
        names = arrays.names_of(formats)
        declared = dict(arrays.gathered((reader.shapes[name] for name in names), formats))
    stored_bytes = {name: bytes_of(parts) for name, parts in declared.items()}
    if sum(stored_bytes.values()) > room:  # nothing is compressed
        raise ValueError(f"{data} is damaged: it declares more weights than its files can hold.")
    refuse(faults_of(model, declared), str(folder))
    norm: Any = declared["norm.weight"][0]
    model.norm.weight.set_value(norm)  # which gives the model its dtype

    def weights(dtype: np.dtype | None) -> Iterator[tuple[str, Stored]]:
        with _unless_replaced(path, manifest):
            yield from arrays.gathered(reader.read(names), formats)

    return Checkpoint(model, stored_tokenizer, None, weights, stored_bytes)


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


def _blank(manifest: Manifest, path: Path) -> Decoder:
    with blaming(path):
        model = structure.build(manifest.config, manifest.stand_ins, manifest.adapters)
        configure(model, precision_from(manifest.precision), None)
    model.generation_config = Config(manifest.generation_config)
    return model


@contextlib.contextmanager
def _unless_replaced(path: Path, manifest: Manifest) -> Iterator[None]:
    """A failure is no damage if the manifest now names other data."""
    try:
        yield
    except (OSError, ValueError) as error:
        if Manifest.read(path).data == manifest.data:
            raise
        raise Replaced(f"A save replaced {path.parent} while it loaded. Load it again.") from error
