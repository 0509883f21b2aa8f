"""The tensors in a folder of safetensors files."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from gatework.checkpoints.folders import read_json

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}

_WRAPPERS = re.compile(r"^(model\.|language_model\.)+")


class Tensor(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def list_tensors(folder: Path) -> dict[str, Tensor]:
    """Reads only headers. The keys are names without the prefixes of wrapper models."""
    tensors: dict[str, Tensor] = {}
    for file in _files(folder):
        with _open(file) as shard:
            for name in shard.keys():  # noqa: SIM118 - a shard is not a dict
                header, key = shard.get_slice(name), _WRAPPERS.sub("", name)
                if key in tensors:
                    raise ValueError(f"{name} in {file} repeats a tensor of {tensors[key].file}.")
                tensors[key] = Tensor(file, name, tuple(header.get_shape()), header.get_dtype())
    return tensors


def read(tensors: Iterable[Tensor]) -> Iterator[np.ndarray]:
    # A file is mapped only while it is read, so its pages do not pile up beside the weights.
    for file, group in itertools.groupby(tensors, lambda tensor: tensor.file):
        with _open(file) as shard:
            yield from (shard.get_tensor(tensor.name) for tensor in group)


def _files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise FileNotFoundError(
            f"{folder} holds neither {single.name} nor {index.name}. gatework reads safetensors "
            "only; save the model again with transformers' save_pretrained."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{index} has no weight_map.")
    names = sorted(set(map(str, shards.values())))
    for name in names:
        if Path(name).name != name:
            raise ValueError(f"{index} names the shard {name}, which is outside its folder.")
    return [folder / name for name in names]


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="numpy")
    except SafetensorError as error:
        raise ValueError(
            f"{file} is not a whole safetensors file ({error}). It may be cut short, or be a Git "
            "LFS pointer: download it again, or run `git lfs pull`."
        ) from None
