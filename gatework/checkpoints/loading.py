"""Loads a Hugging Face checkpoint."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import DTypeLike
from tqdm.auto import tqdm

from gatework.checkpoints import folders, shards
from gatework.checkpoints.matching import match
from gatework.formats import Precision
from gatework.layers import Decoder
from gatework.layers.settings import configure, model_dtype
from gatework.layers.weights import stays_float32
from gatework.models.config import Config
from gatework.models.registry import resolve
from gatework.ops.backends import Backend

_EMBED, _HEAD = "embed_tokens.weight", "lm_head.weight"
# XLA on a CPU adopts a host buffer with this alignment, where it would copy any other.
_ALIGNMENT = 64


def load(
    source: folders.Source,
    *,
    dtype: DTypeLike | None = None,
    precision: Precision | None = None,
    backend: Backend = "auto",
    revision: str | None = None,
) -> tuple[Decoder, Any]:
    """Gives the model and its tokenizer, which is None if the checkpoint holds none.

    Args:
        source: a Hugging Face Hub id, or a folder with `config.json` and safetensors files.
        dtype: None keeps the checkpoint's.
    """
    dtype = None if dtype is None else model_dtype(dtype)
    folder = folders.locate(source, revision, folders.CONFIG_FILES)
    family, config = resolve(folders.read_json(folder / "config.json"))
    configure(family.build(config), precision, backend)  # refuse now, not after a long download

    folder = folders.locate(source, revision, folders.CONFIG_FILES + folders.MODEL_FILES)
    tensors = shards.list_tensors(folder)
    config = _settle_head(config, tensors)
    model = family.build(config)
    configure(model, precision, backend)
    if (generation := folder / "generation_config.json").exists():
        model.generation_config = Config(folders.read_json(generation))
    matches = match(model, family.tensors, tensors, family.unused(config), source)
    tokenizer = _tokenizer(folder)

    dtype = dtype or np.dtype(shards.DTYPES[tensors[_EMBED].dtype])
    total = sum(math.prod(weight.get_value().shape) for weight, _ in matches)
    with tqdm(total=total, desc="Loading", unit=" weights", unit_scale=True, leave=False) as bar:
        for weight, parts in matches:
            stored = np.dtype("float32") if stays_float32(weight) else dtype
            array = _joined(parts, stored).reshape(weight.get_value().shape)
            weight.set_value(jax.device_put(array, may_alias=True).block_until_ready())
            bar.update(array.size)
    return model, tokenizer


def _settle_head(config: Config, tensors: dict[str, shards.Tensor]) -> Config:
    """A tied head may be stored under either name or both. If the two differ, it is not tied."""
    if not config.flag("tie_word_embeddings") or _HEAD not in tensors:
        return config
    if _EMBED in tensors:
        embed, head = shards.read([tensors[_EMBED], tensors[_HEAD]])
        if not np.array_equal(embed, head):
            return config.updated({"tie_word_embeddings": False})
    tensors.setdefault(_EMBED, tensors.pop(_HEAD))
    return config


def _joined(parts: list[shards.Tensor], dtype: np.dtype) -> np.ndarray:
    size = sum(math.prod(part.shape) for part in parts) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    joined = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype)
    filled = 0
    for values in shards.read(parts):
        joined[filled : filled + values.size] = values.ravel()
        filled += values.size
    return joined


def _tokenizer(folder: Path) -> Any:
    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        return None
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
