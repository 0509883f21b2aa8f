"""Loads a checkpoint of any format."""

import math
import warnings
from typing import Any

import jax
import numpy as np
from jaxtyping import DTypeLike
from tqdm.auto import tqdm

from gatework.checkpoints import adapters, files, sources
from gatework.checkpoints.checkpoint import Check, Checkpoint, Packed, Part, Stored
from gatework.checkpoints.gguf import reading as gguf
from gatework.checkpoints.native import manifest
from gatework.checkpoints.native import reading as native
from gatework.checkpoints.peft.matching import match
from gatework.checkpoints.safetensors import reading as safetensors
from gatework.checkpoints.safetensors import shards
from gatework.checkpoints.slabs import Slabs
from gatework.formats import Precision
from gatework.formats.schemes import quantize_array, scheme
from gatework.layers import Decoder
from gatework.layers.weights import parts_of
from gatework.models import room
from gatework.ops import checks
from gatework.ops.backends import BACKENDS, Backend
from gatework.transforms.filling import Filling
from gatework.transforms.replace import configure, model_dtype
from gatework.transforms.schemes import Formats


def load(
    source: sources.Location,
    *,
    dtype: DTypeLike | None = None,
    quantize: Formats | None = None,
    precision: Precision | None = None,
    backend: Backend = "auto",
    mesh: jax.sharding.Mesh | None = None,
    revision: str | None = None,
    adapter: sources.Location | None = None,
) -> tuple[Decoder, Any]:
    """Gives the model and its tokenizer, which is None if the checkpoint holds none.

    Args:
        source: a Hugging Face Hub id, a folder (Hugging Face, MLX or from `save`) or a GGUF
            file. "owner/name:Q4_K_M" or "owner/name/file.gguf" chooses among a repository's.
        dtype: None keeps the checkpoint's.
        quantize: a format as `quantize` takes it, given to each weight as it is read.
        precision: None keeps the policy that `save` stored, or the default.
        mesh: each weight goes to its devices as it is read.
        adapter: the folder or Hub id of a LoRA adapter from PEFT or mlx-lm. It stays apart from
            the weights, as those of `gw.lora.add` do, with its dropout off.
    """
    asked = None if dtype is None else model_dtype(dtype)
    # A GGUF file's config comes with its weights, so what needs no model is checked at once.
    checks.one_of("load", "backend", backend, BACKENDS)
    if isinstance(quantize, str):
        scheme(quantize)

    def prepare(model: Decoder, dtype: DTypeLike | None) -> Filling:
        configure(model, precision, backend)
        return Filling(model, dtype, quantize, mesh)

    def check(blank: Decoder, dense: bool) -> None:
        with warnings.catch_warnings(action="ignore"):  # they come again below
            trial = prepare(blank, asked)
        if dense and found.on_hub:
            room.check(found.name, trial, {})
        if stored and found.on_hub:
            match(stored, blank)

    with files.escaping():
        found = sources.locate(source, revision)
        stored = None if adapter is None else adapters.read(adapter)
        try:
            adapters.report(found, chosen=stored is not None)
            checkpoint = _read(found, check)
        except FileNotFoundError as error:
            if found.unreachable:  # the cache holds only a part of the repository
                raise found.unreachable from error
            raise
        matched = stored and match(stored, checkpoint.model)
        kept = checkpoint.dtype if asked is None else asked
        filling = prepare(checkpoint.model, kept)
        room.check(found.name, filling, checkpoint.stored_bytes)
        with room.exhaustion_explained(found.name):
            _fill(filling, checkpoint, kept)
            if matched:
                adapters.apply(matched, filling)
    return checkpoint.model, checkpoint.tokenizer


def _fill(filling: Filling, checkpoint: Checkpoint, dtype: np.dtype | None) -> None:
    sizes = {path: math.prod(weight.get_value().shape) for path, weight in filling.weights.items()}
    bar = tqdm(
        total=sum(sizes.values()), desc="Loading", unit=" weights", unit_scale=True, leave=False
    )
    with bar:
        for path, stored in checkpoint.weights(dtype):
            filling.put(path, _parts(filling, path, stored))
            bar.update(sizes[path])


def _parts(filling: Filling, path: str, stored: Stored) -> tuple[Any, ...]:
    if not isinstance(stored, Slabs):
        return tuple(p.quantized() if isinstance(p, Packed) else p for p in parts_of(stored))
    wanted, dtype = filling.schemes.get(path), np.dtype(filling.dtype)
    if wanted and wanted.packed_format.spans_rows:
        wanted = None  # `Filling` quantizes it whole

    def kept(slab: Part) -> Any:
        if isinstance(slab, Packed):
            if wanted in (None, slab.scheme):
                return slab.quantized()
            dense: Any = slab.quantized().dequantize(dtype)
        else:
            dense = slab.astype(dtype, copy=False)
        return quantize_array(dense, wanted, path) if wanted else dense

    return (stored.joined(kept),)


def _read(source: sources.Source, check: Check) -> Checkpoint:
    if manifest.NAME in source.files:
        return native.read(source, check)
    if manifest.LOCK in source.files:
        raise FileNotFoundError(
            f"{source.name} has no {manifest.NAME}: no save to it has finished. Save again."
        )
    has_gguf = any(name.endswith(".gguf") for name in source.files)
    if source.choice or (has_gguf and not {shards.SINGLE, shards.INDEX} & set(source.files)):
        return gguf.read(source)
    return safetensors.read(source, check)
