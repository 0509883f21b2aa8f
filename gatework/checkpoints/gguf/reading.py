"""Reads a model from one GGUF file, or from the parts of a split one."""

import collections
import math

import numpy as np

from gatework.checkpoints import joining
from gatework.checkpoints.checkpoint import Checkpoint
from gatework.checkpoints.files import blaming, naming
from gatework.checkpoints.gguf import configs, container, layouts, settings, vocabulary
from gatework.checkpoints.gguf.choosing import chosen_files
from gatework.checkpoints.matching import FLOATS, match
from gatework.checkpoints.sources import Source
from gatework.models.config import Config
from gatework.models.registry import resolve


def read(source: Source) -> Checkpoint:
    names = chosen_files(source)
    paths = list(map(source.fetch(names).joinpath, names))
    metadata, stored, types = container.read(paths)
    if metadata.get("general.type") == "adapter":
        raise ValueError(
            f"{paths[0]} is an adapter, not a model. gatework does not apply adapters; merge it "
            "into the model first, with llama-export-lora."
        )
    with naming(paths[0]):
        form, entries = configs.config_entries(metadata, stored)
        family, config = resolve(entries)
        model = family.build(config)
    tensors = layouts.restored(form, model, stored)
    blocks = metadata[f"{metadata['general.architecture']}.block_count"]
    unused = layouts.unused(form, config, blocks)
    matches = match(model, form.tensors, tensors, unused, source.name, layouts.LAYERS)
    with blaming(paths[0]):
        tokenizer = vocabulary.tokenizer(metadata, source.name)
        stated = vocabulary.generation_config(metadata) | settings.sampling(metadata)
        model.generation_config = Config(stated)

    counts = collections.Counter[str]()
    for name, tensor in stored.items():
        counts[types[name]] += math.prod(tensor.shape)
    # A file does not say what its quantized weights came from. These families train in bfloat16.
    dtype = np.dtype(FLOATS.get(counts.most_common(1)[0][0], "bfloat16"))
    others = counts.keys() - FLOATS.keys() - container.SCHEMES.keys()
    expanded = [f"{kind} tensors" for kind in sorted(others)]
    expanded += [
        n for n, t in tensors.items() if types.get(n) in container.SCHEMES and not t.scheme
    ]
    weights = joining.Weights(model, matches, summed_norms=True)
    joining.warn_dequantized(source.name, expanded + weights.dequantized)
    return Checkpoint(model, tokenizer, dtype, weights.read, weights.packed_bytes())
