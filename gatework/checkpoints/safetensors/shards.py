"""The tensors in a folder of safetensors files."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from gatework.checkpoints.files import check_inside, check_present, damaged, read_json
from gatework.checkpoints.matching import Tensor
from gatework.checkpoints.sources import NO_PICKLES, PICKLES, Source

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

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
        with _open(file) as shard:
            for name in shard.keys():  # noqa: SIM118 - a shard is not a dict
                header, key = shard.get_slice(name), _unwrapped(name)
                if key in tensors:
                    raise ValueError(f"{name} in {file} repeats the tensor {tensors[key].name}.")
                read, rows = (functools.partial(f, file, name) for f in (_read, _read_rows))
                shape = tuple(header.get_shape())
                tensors[key] = Tensor(name, shape, header.get_dtype(), read, read_rows=rows)
    return tensors


def _read(file: Path, name: str) -> np.ndarray:
    # A file is mapped only while it is read, so its pages do not pile up beside the weights.
    with _open(file) as shard:
        return shard.get_tensor(name)


def _read_rows(file: Path, name: str, rows: slice) -> np.ndarray:
    with _open(file) as shard:
        return shard.get_slice(name)[rows]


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


def _open(file: Path) -> Any:
    check_present(file)
    try:
        return safe_open(file, framework="numpy")
    except SafetensorError as error:
        raise damaged(file, f"is not a whole safetensors file ({error})") from None
