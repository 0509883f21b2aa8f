"""Reads a folder of `config.json` and safetensors, from transformers or from MLX."""

import jax
import numpy as np

from gatework.checkpoints import joining, tokenizer
from gatework.checkpoints.checkpoint import Check, Checkpoint
from gatework.checkpoints.files import naming, read_json
from gatework.checkpoints.matching import FLOATS, Tensor, match
from gatework.checkpoints.safetensors import mlx, settings, shards
from gatework.checkpoints.sources import Source
from gatework.models.config import Config
from gatework.models.registry import resolve

_CONFIG = "config.json"
_EMBED, _HEAD = "embed_tokens.weight", "lm_head.weight"


def read(source: Source, check: Check) -> Checkpoint:
    if _CONFIG not in source.files:
        raise FileNotFoundError(
            f"{source.name} is not a checkpoint: it has no config.json, gatework.json or GGUF file."
        )
    path = source.file(_CONFIG)
    entries = read_json(path)
    with naming(path):
        family, config = resolve(mlx.plain_config(entries))
        trial = family.build(config)
    check(trial, not mlx.is_quantized(entries))

    small = [name for name in source.files if name == settings.NAME or tokenizer.needs(name)]
    folder = source.fetch(small)
    tensors = mlx.with_packed(shards.list_tensors(source))
    config = _settle_head(config, tensors)
    model = family.build(config)
    model.generation_config = Config(settings.generation_config(source, entries))
    matches = match(model, family.tensors, tensors, family.unused(config), source.name)
    summed_norms = family.summed_norms({name: tensor.shape for name, tensor in tensors.items()})
    weights = joining.Weights(model, matches, summed_norms)
    joining.warn_dequantized(source.name, weights.dequantized)
    dtype = np.dtype(FLOATS[tensors[_EMBED].dtype])
    return Checkpoint(
        model, tokenizer.read(folder, small), dtype, weights.read, weights.packed_bytes()
    )


def _settle_head(config: Config, tensors: dict[str, Tensor]) -> Config:
    """A tied head may be stored under either name or both. If the two differ, it is not tied."""
    if not config.flag("tie_word_embeddings") or _HEAD not in tensors:
        return config
    if _EMBED in tensors and not _equal(tensors[_EMBED], tensors[_HEAD]):
        return config.updated({"tie_word_embeddings": False})
    tensors.setdefault(_EMBED, tensors.pop(_HEAD))
    return config


def _equal(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.scheme) != (b.shape, b.scheme) or not {a.dtype, b.dtype} <= FLOATS.keys():
        return False
    return jax.tree.all(jax.tree.map(np.array_equal, a.read(), b.read()))
