"""Writes a model in our own format."""

import collections
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from gatework.atomic import Location, expanded
from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.native import arrays, checksums, manifest, structure, version2
from gatework.checkpoints.native.folder import replacing
from gatework.checkpoints.native.reading import faults_of, read_at
from gatework.checkpoints.safetensors.container import DTYPE_CODES
from gatework.formats import Quantized
from gatework.formats.sizes import bytes_of
from gatework.layers import Decoder
from gatework.layers.weights import named_weights, parts_of
from gatework.models.config import Config

# A file holds a batch of weights up to this size. A load keeps every file open, so they are few.
_BATCH_BYTES = 4 * 10**9


def write(path: Location, model: Decoder, tokenizer: Any) -> None:
    """An earlier checkpoint stays whole until the new one has been read back."""
    modules, blank = structure.describe(model)
    weights = {
        name: parts_of(structure.at(model, name).get_value()) for name, _ in named_weights(blank)
    }
    if faults := faults_of(blank, weights):
        raise ValueError(f"save: the weights do not fit model.config: {'; '.join(faults[:5])}.")
    batches = _batches(weights)
    description = {
        "config": dict(Config(model.config)),
        "generation_config": dict(Config(model.generation_config)),
        "precision": manifest.precision_entries(model.precision),
        **modules,
    }
    folder, values = expanded(path).absolute(), _on_host(weights)
    if not is_spread(weights):
        _replace(folder, description, batches, values, tokenizer)
        return
    written = False
    try:
        if jax.process_index() == 0:
            _replace(folder, description, batches, values, tokenizer)
            written = True
    finally:
        # Each weight is gathered by all processes together, even after the first has failed.
        collections.deque(values, maxlen=0)
        written = bool(multihost_utils.broadcast_one_to_all(np.int32(written)))
    if not written:
        raise OSError(f"save: process 0 could not write {folder}; its error says why.")


def _replace(
    folder: Path,
    description: dict[str, Any],
    batches: list[arrays.Weights],
    values: Iterator[np.ndarray],
    tokenizer: Any,
) -> None:
    with replacing(folder) as data:
        try:
            sums = _write_tokenizer(data, tokenizer) | _write_weights(data, batches, values)
            manifest.Manifest(
                version=manifest.VERSION,
                data=data.name,
                files={name: (data / name).stat().st_size for name in sums},
                weights=list(map(arrays.formats_of, batches)),
                checksums=sums,
                **description,
            ).write(data / manifest.NAME)
        except Exception as error:  # a full disk is a bare one in tokenizers
            raise OSError(
                f"save: could not write {folder} ({error}). Any earlier checkpoint there is "
                "whole. Check that the disk has room for both."
            ) from error
        try:
            collections.deque(read_at(data / manifest.NAME, folder).weights(None), maxlen=0)
        except (OSError, ValueError) as error:
            raise OSError(
                f"save: what was written to {folder} does not load, and was removed. Any earlier "
                f"checkpoint there is whole. Reading it back gave: {error}"
            ) from error


def _write_tokenizer(data: Path, tokenizer: Any) -> dict[str, list[int]]:
    if tokenizer is None:
        return {}
    with tempfile.TemporaryDirectory() as plain:  # tokenizers cannot write to every path
        tokenizer.save_pretrained(plain)
        names = [file.relative_to(plain) for file in Path(plain).rglob("*") if file.is_file()]
        for name in names:
            (data / "tokenizer" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(plain / name, data / "tokenizer" / name)
        return {f"tokenizer/{n.as_posix()}": [checksums.of_file(plain / n)] for n in sorted(names)}


def _write_weights(
    data: Path, batches: list[arrays.Weights], values: Iterator[np.ndarray]
) -> dict[str, list[int]]:
    (data / "weights").mkdir()
    sums = {}
    for index, batch in enumerate(batches):
        names, file = arrays.names_of(arrays.formats_of(batch)), version2.weights_file(index)
        shapes = dict(zip(names, jax.tree.leaves(list(batch.values())), strict=True))
        sums[file] = version2.write(data / file, shapes, itertools.islice(values, len(names)))
    return sums


def _batches(weights: Mapping[str, tuple[Any, ...]]) -> list[arrays.Weights]:
    """What each file will hold, with shapes in the place of arrays."""
    batches: list[arrays.Weights] = []
    room = 0
    for path, parts in weights.items():
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), parts)
        stored = tuple(
            jax.eval_shape(Packed.of, part) if isinstance(part, Quantized) else part
            for part in shapes
        )
        if odd := [x.dtype for x in jax.tree.leaves(stored) if x.dtype not in DTYPE_CODES]:
            raise TypeError(f"save: {path} has dtype {odd[0]}; cast it to a wider one.")
        if bytes_of(stored) > room:
            batches.append({})
            room = _BATCH_BYTES
        batches[-1][path] = stored
        room -= bytes_of(stored)
    return batches


def _on_host(weights: Mapping[str, tuple[Any, ...]]) -> Iterator[np.ndarray]:
    """Each array to store, fetched only when it is needed."""
    for part in itertools.chain.from_iterable(weights.values()):
        # Whole, since a shard of the packed layout need not be a shard of the stored one.
        whole = jax.tree.map(_whole, part)
        stored = Packed.of(whole) if isinstance(part, Quantized) else whole
        yield from map(np.asarray, jax.tree.leaves(stored))


def _whole(array: Any) -> np.ndarray:
    if is_spread(array):
        return multihost_utils.process_allgather(array, tiled=True)
    # An array keeps its host copy for as long as it lives, so read through a passing one.
    return np.asarray(array.copy())


def is_spread(tree: Any) -> bool:
    """Whether any of its arrays lies partly in another process."""
    leaves = jax.tree.leaves(tree)
    return any(isinstance(x, jax.Array) and not x.is_fully_addressable for x in leaves)
