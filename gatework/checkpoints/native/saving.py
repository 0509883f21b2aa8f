"""Writes a model in our own format."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from gatework.checkpoints.checkpoint import Packed, Part
from gatework.checkpoints.native import arrays, manifest, structure
from gatework.checkpoints.native.folder import replacing
from gatework.checkpoints.native.reading import faults_of
from gatework.checkpoints.sources import Location
from gatework.formats import Quantized
from gatework.layers import Decoder
from gatework.layers.weights import bytes_of, named_weights, parts_of
from gatework.models.config import Config
from gatework.ops import checks

# Weights go to the host and to Orbax in batches of about this size, and come back so.
_BATCH_BYTES = 2**28


def save(path: Location, model: Decoder, tokenizer: Any = None) -> None:
    """Writes a folder that `load` reads back bit for bit.

    `path` is a new or empty folder, or an earlier checkpoint, which stays whole until the new one
    is. If the model is spread over several processes, all must call this, and the first writes.
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"save: model is a {type(model).__name__}; call save(path, model).")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"save: tokenizer is a {type(tokenizer).__name__}, not a transformers one.")
    if path == "" or "://" in str(path):
        raise ValueError(f"save: path={path!r} must be a folder on disk.")
    if checks.is_traced(model):
        raise TypeError("save: the model is traced; call save outside jit and grad.")
    stand_ins, blank = structure.describe(model)
    weights = {name: structure.at(model, name).get_value() for name, _ in named_weights(blank)}
    if faults := faults_of(blank, {name: parts_of(value) for name, value in weights.items()}):
        raise ValueError(f"save: the weights do not fit model.config: {'; '.join(faults[:5])}.")
    description = {
        "config": dict(Config(model.config)),
        "generation_config": dict(Config(model.generation_config)),
        "precision": manifest.precision_entries(model.precision),
        "stand_ins": stand_ins,
    }
    folder, batches = Path(path).expanduser().absolute(), _batches(weights)
    if not any(map(_is_spread, jax.tree.leaves(weights))):
        _write(folder, description, batches, tokenizer)
        return
    written = False
    try:
        if jax.process_index() == 0:
            _write(folder, description, batches, tokenizer)
            written = True
    finally:
        # Each batch is gathered by all processes together, even after the first has failed.
        collections.deque(batches, maxlen=0)
        written = bool(multihost_utils.broadcast_one_to_all(np.int32(written)))
    if not written:
        raise OSError(f"save: process 0 could not write {folder}; its error says why.")


def _write(
    folder: Path, description: dict[str, Any], batches: Iterable[arrays.Weights], tokenizer: Any
) -> None:
    with replacing(folder) as data:
        try:
            if tokenizer is not None:
                tokenizer.save_pretrained(data / "tokenizer")
            formats = []
            for index, batch in enumerate(batches):
                named, kinds = arrays.flattened(batch)
                with arrays.checkpointer() as checkpointer:
                    checkpointer.save(data / "weights" / str(index), named)
                formats.append(kinds)
            files = [file for file in sorted(data.rglob("*")) if file.is_file()]
            sizes = {file.relative_to(data).as_posix(): file.stat().st_size for file in files}
            entries = manifest.Manifest(**description, data=data.name, files=sizes, weights=formats)
            entries.write(data / manifest.NAME)
        except Exception as error:  # a full disk is a ValueError in Orbax, and bare in tokenizers
            reason = str(error).partition(" [")[0]
            raise OSError(
                f"save: could not write {folder} ({reason}). Any earlier checkpoint there is "
                "whole. Check that the disk has room for both."
            ) from error


def _batches(weights: Mapping[str, Any]) -> Iterator[arrays.Weights]:
    batch: arrays.Weights = {}
    for path, weight in weights.items():
        batch[path] = tuple(map(_on_host, parts_of(weight)))
        if bytes_of(batch) >= _BATCH_BYTES:
            yield batch
            batch = {}
    if batch:
        yield batch


def _on_host(part: Any) -> Part:
    # Whole, since a shard of the packed layout need not be a shard of the stored one.
    whole = jax.tree.map(_whole, part)
    return jax.tree.map(np.asarray, Packed.of(whole)) if isinstance(part, Quantized) else whole


def _whole(array: Any) -> np.ndarray:
    if _is_spread(array):
        return multihost_utils.process_allgather(array, tiled=True)
    # An array keeps its host copy for as long as it lives, so read through a passing one.
    return np.asarray(array.copy())


def _is_spread(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable
