"""The tensors in a folder of safetensors files."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from gatework.checkpoints.files import check_inside, check_present, damaged, read_json
from gatework.checkpoints.matching import Tensor
from gatework.checkpoints.sources import Source

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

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
                read = functools.partial(_read, file, name)
                tensors[key] = Tensor(name, tuple(header.get_shape()), header.get_dtype(), read)
    return tensors


def _read(file: Path, name: str) -> np.ndarray:
    # A file is mapped only while it is read, so its pages do not pile up beside the weights.
    with _open(file) as shard:
        return shard.get_tensor(name)


def _shard_names(source: Source) -> list[str]:
    if SINGLE in source.files:
        return [SINGLE]
    if INDEX not in source.files:
        raise FileNotFoundError(
            f"{source.name} holds neither {SINGLE} nor {INDEX}. gatework reads no pickles; save "
            "the model again with transformers' save_pretrained."
        )
    index = source.file(INDEX)
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{index} has no weight_map.")
    names = sorted(set(map(str, shards.values())))
    for name in names:
        check_inside(name, index)
    return names


def _open(file: Path) -> Any:
    check_present(file)
    try:
        return safe_open(file, framework="numpy")
    except SafetensorError as error:
        raise damaged(file, f"is not a whole safetensors file ({error})") from None
