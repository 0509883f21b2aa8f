"""The small checkpoints in `fixtures`, and edited copies of them."""

import functools
import json
import os
import re
import string
import subprocess
import sys
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gatework as gw
from gatework.layers.weights import named_weights, parts_of
from gatework.transforms.schemes import matrices

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.npz"))
CONVERTED = FIXTURES / "converted"
CONVERTED_NAMES = sorted(path.name for path in CONVERTED.iterdir())
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X"  # how a "._" file starts


@functools.cache
def model_of(name):
    return gw.load(FIXTURES / name)[0]


def expected(name):
    """Tokens, and the logits that transformers gave for them."""
    with np.load(FIXTURES / name / "expected.npz") as saved:
        return saved["tokens"], saved["logits"]


def assert_logits(actual, reference):
    np.testing.assert_allclose(actual, reference, atol=1e-4, rtol=0)


def config_of(name):
    return json.loads((FIXTURES / name / "config.json").read_text())


def tensors_of(name):
    shards = (load_file(path) for path in (FIXTURES / name).glob("*.safetensors"))
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {k: np.ascontiguousarray(v) for k, v in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def write_gguf(path, metadata, tensors):
    """A key whose value is None is left out. A tensor is a pair of data and type."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_same_bits(actual, reference):
    """The same modules, settings and formats, and the same bytes in every array."""
    assert jax.tree.structure(actual) == jax.tree.structure(reference)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(reference), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def peak_growth(path, **options):
    """The bytes by which a load raises the peak memory of a process that has loaded before."""
    script = f"""
import gatework as gw
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
gw.load({str(CONVERTED / "llama")!r}, **{options})
before = peak()
gw.load({str(path)!r}, **{options})
print(peak() - before)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    return int(subprocess.check_output([sys.executable, "-c", script], env=environment))


def quick_for(names, *quick):
    """Parameters, of which the quick suite runs only some."""
    return [pytest.param(n, marks=() if n in quick else pytest.mark.exhaustive) for n in names]


def converted_logits(name, tool):
    """Tokens, and the first logits that "transformers" or "mlx" gave for them."""
    with np.load(CONVERTED / name / "logits.npz") as saved:
        return saved["tokens"], saved[tool]


def formats_of(model):
    """For each weight, the format or dtype of each part."""
    return {
        path: [
            part.format if isinstance(part, gw.Quantized) else part.dtype.name
            for part in parts_of(weight.get_value())
        ]
        for path, weight in named_weights(model)
    }


def values_of(model):
    """Each weight, unpacked and in one piece."""
    values = {}
    for path, weight in named_weights(model):
        parts = parts_of(weight.get_value())
        parts = [x.dequantize() if isinstance(x, gw.Quantized) else x for x in parts]
        values[path] = np.concatenate(parts, axis=-2 if len(parts) > 1 else 0)
    return values


def projections(model):
    """The paths of the matrices that are no embeddings, routers or experts."""
    others = re.compile(r"embed|router|shared_gate|experts\.")
    return [path for path, _ in matrices(model) if not others.search(path)]


def small_tokenizer():
    """Bytes and a few merges, with a chat template."""
    from tokenizers import pre_tokenizers

    merges = [("h", "e"), ("l", "l"), ("he", "ll"), ("Ġ", "w")]
    return _byte_level(sorted(pre_tokenizers.ByteLevel.alphabet())[:-6], merges)


def letters_tokenizer(letters=string.ascii_letters + string.digits):
    """Letters, digits and white space: the 67 tokens that the smallest models have room for."""
    return _byte_level([*letters, "Ġ", "Ċ"], [("h", "e")])


def _byte_level(alphabet, merges):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = alphabet + ["".join(pair) for pair in merges]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}\n{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
