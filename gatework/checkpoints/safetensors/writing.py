"""Writes a folder of `config.json` and safetensors, for transformers or for mlx-lm."""

import json
import re
from collections.abc import Iterator
from typing import Any

import jax

from gatework.atomic import Location
from gatework.checkpoints import folders, portable, splitting, tokenizer
from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.safetensors import compressed, configs, container, packings, settings
from gatework.checkpoints.safetensors.shards import INDEX, SINGLE
from gatework.checkpoints.splitting import Output
from gatework.formats.sizes import bytes_of
from gatework.layers import Decoder
from gatework.models.gguf import Entries
from gatework.models.registry import resolve

_SHARD_BYTES = 5 * 10**9
_CONFIG, _WEIGHTS = "config.json", re.compile(r"model(.*-\d{5}-of-\d{5})?\.safetensors")
FOLDER = folders.Kind(
    "a safetensors checkpoint",
    _CONFIG,
    lambda name: (
        bool(name in (INDEX, settings.NAME) or _WEIGHTS.fullmatch(name)) or tokenizer.needs(name)
    ),
)


def for_transformers(model: Decoder, tokenizer: Any, dequantize: bool) -> portable.Write:
    blank = portable.blank_of(model, "safetensors")
    entries = configs.for_transformers(blank, model.dtype)
    table = resolve(blank.config)[0].tensors
    # Packed weights need another package there, so whoever accepts dense ones gets no others.
    pack = (lambda *_: None) if dequantize else compressed.packer(blank, model.dtype)
    if not dequantize and compressed.has_packed(model):
        table = compressed.with_stacked_experts(table)
    holds = "fp8, q8_0 or q4_0, leaving out its embeddings, routers and experts"
    target = splitting.Target("safetensors", table, "layers", pack, holds)
    outputs = _named(splitting.outputs(model, blank, target, dequantize), "")
    entries |= compressed.entries(outputs)
    return lambda path: _write(path, entries, outputs, "pt", model, tokenizer)


def for_mlx(model: Decoder, tokenizer: Any, dequantize: bool) -> portable.Write:
    blank = portable.blank_of(model, "mlx")
    family, config = resolve(blank.config)
    if family.mlx is None:
        raise portable.unsupported("mlx", "mlx-lm", f"it has no {config['model_type']}")
    entries = configs.for_mlx(blank, model.dtype, family.mlx)
    target = splitting.Target(
        "mlx", family.tensors, "layers", packings.for_mlx(model.dtype), "affine4 or affine8"
    )
    outputs = _named(splitting.outputs(model, blank, target, dequantize), family.mlx.prefix)
    entries |= packings.mlx_entries(outputs)
    return lambda path: _write(path, entries, outputs, "mlx", model, tokenizer)


def _named(outputs: list[Output], prefix: str) -> list[Output]:
    """All but the head is inside a module named `model`."""
    return [
        each._replace(name=prefix + ("" if each.path == "head.weight" else "model.") + each.name)
        for each in outputs
    ]


def _write(
    path: Location, entries: Entries, outputs: list[Output], writer: str, model: Decoder, words: Any
) -> None:
    shards = list(_shards(outputs))
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    names = names if len(shards) > 1 else [SINGLE]
    files = tokenizer.files_of(words) | {
        _CONFIG: _json(entries),
        settings.NAME: _json(settings.to_write(model)),
    }
    if len(shards) > 1:
        places = {key: name for name, s in zip(names, shards, strict=True) for key in _shapes(s)}
        size = bytes_of([output.like for output in outputs])
        files[INDEX] = _json({"metadata": {"total_size": size}, "weight_map": places})
    with folders.replacing(path, FOLDER) as draft:
        for name, contents in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(contents)
        for name, shard in zip(names, shards, strict=True):
            arrays = (
                array
                for output in splitting.with_progress(shard)
                for array in _arrays(output.name, output.read()).values()
            )
            container.write(draft / name, _shapes(shard), arrays, {"format": writer})


def _shards(outputs: list[Output]) -> Iterator[list[Output]]:
    shard: list[Output] = []
    size = 0
    for output in outputs:
        size += bytes_of(output.like)
        if shard and size > _SHARD_BYTES:
            yield shard
            shard, size = [], bytes_of(output.like)
        shard.append(output)
    yield shard


def _shapes(shard: list[Output]) -> dict[str, jax.ShapeDtypeStruct]:
    return {k: v for output in shard for k, v in _arrays(output.name, output.like).items()}


def _arrays(name: str, stored: Any) -> dict[str, Any]:
    """Those that hold a tensor, by name."""
    if isinstance(stored, compressed.Compressed):
        return {name + ending: stored.arrays[ending] for ending in sorted(stored.arrays)}
    if not isinstance(stored, Packed):
        return {name: stored}
    module = name.removesuffix(".weight")
    return dict(zip((name, f"{module}.scales", f"{module}.biases"), stored.arrays, strict=False))


def _json(entries: Entries) -> bytes:
    return f"{json.dumps(entries, indent=2, sort_keys=True)}\n".encode()
