"""The tensors in a folder of safetensors files."""

import functools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from gatework.checkpoints import slabs
from gatework.checkpoints.files import check_inside, check_present, damaged, read_json
from gatework.checkpoints.matching import Tensor
from gatework.checkpoints.safetensors.container import DTYPE_CODES, LENGTH_BYTES, data_of
from gatework.checkpoints.sources import NO_PICKLES, PICKLES, Source

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()} | {
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu)
}
_SHARD = re.compile(r"model(\.safetensors)?-(?P<number>\d{5})-of-(?P<count>\d{5})\.safetensors")
_WRAPPERS = re.compile(r"^(model\.|language_model\.)+")


def _unwrapped(name: str) -> str:
    """The name without the prefixes of wrapper models."""
    return _WRAPPERS.sub("", name)


def list_tensors(source: Source) -> dict[str, Tensor]:
    """Reads only headers. The keys are unwrapped names."""
    tensors: dict[str, Tensor] = {}
    names = _shard_names(source)
    for file in map(source.fetch(names).joinpath, names):
        for name, entry in _entries(file).items():
            if (key := _unwrapped(name)) in tensors:
                raise ValueError(f"{name} in {file} repeats the tensor {tensors[key].name}.")
            read = functools.partial(_read, file, entry)
            tensors[key] = Tensor(name, entry.shape, entry.dtype, read, read_rows=read)
    return tensors


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int


def _entries(file: Path) -> dict[str, _Entry]:
    """The library checks the header against the file. It cannot read 8-bit floats, so we do."""
    check_present(file)
    try:
        with safe_open(file, framework="numpy") as shard:
            names = shard.keys()
    except SafetensorError as error:
        raise damaged(file, f"is not a whole safetensors file ({error})") from None
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(LENGTH_BYTES), "little")))
        data = stream.tell()
    entries = {name: header[name] for name in names}
    return {
        name: _Entry(entry["dtype"], tuple(entry["shape"]), data + entry["data_offsets"][0])
        for name, entry in entries.items()
    }


def _read(file: Path, entry: _Entry, rows: slice = slice(None)) -> np.ndarray:
    dtype, (count, *rest) = _DTYPES[entry.dtype], entry.shape or (1,)
    wanted = range(count)[rows]
    values = slabs.empty((len(wanted), *rest), dtype)
    with file.open("rb") as stream:
        stream.seek(entry.start + wanted.start * math.prod(rest) * dtype.itemsize)
        if stream.readinto(data_of(values)) != values.nbytes:
            raise damaged(file, "became shorter while it was read")
    return values if entry.shape else values.reshape(())


def _shard_names(source: Source) -> list[str]:
    if SINGLE in source.files:
        return [SINGLE]
    if INDEX not in source.files:
        raise FileNotFoundError(f"{source.name} holds neither {SINGLE} nor {INDEX}{_why(source)}")
    index = source.file(INDEX)
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{index} has no weight_map.")
    names = sorted(set(map(str, shards.values())))
    for name in names:
        check_inside(name, index)
    # Some MLX converters copy the original model's index over their own, and mlx-lm ignores it.
    present = set(names) & set(source.files)
    complete = [each for each in _complete_sets(source.files) if present <= set(each)]
    return complete[0] if len(complete) == 1 else names


def _complete_sets(files: list[str]) -> Iterator[list[str]]:
    """Each set of numbered shards of which none is missing."""
    shards = [found for found in map(_SHARD.fullmatch, files) if found]
    for count in {int(shard["count"]) for shard in shards}:
        held = [shard for shard in shards if int(shard["count"]) == count]
        if [int(shard["number"]) for shard in held] == list(range(1, count + 1)):
            yield [shard.string for shard in held]


def _why(source: Source) -> str:
    """The end of the message for a folder with no weights under either name."""
    for name in source.files:
        if _SHARD.fullmatch(name):
            return f", which lists {name} and the other shards. Copy or download the index too."
    for name in source.files:
        if name.endswith(".safetensors"):
            return f". If {name} is the whole model under transformers' names, rename it {SINGLE}."
    for name in source.files:
        if name.endswith(PICKLES):
            return f", but {name}. {NO_PICKLES}"
    return ". Copy or download the weights too."
