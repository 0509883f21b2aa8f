"""SmolLM2 as llama.cpp and mlx-lm convert it. Checksums show that these are their tensors."""

import json
import zlib
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import gatework as gw
from tests.checkpoints import FIXTURES, write, write_gguf

pytestmark = pytest.mark.trained

RECORDED = dict(np.load(FIXTURES / "smollm2.npz"))


def published(file):
    return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file))


def checksums(arrays):
    return sorted(zlib.crc32(array.tobytes()) for array in arrays)


def gguf_tensors():
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
    for name, weight in load_file(published("model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:
            weight = weight.reshape(-1, 2, 32, 576).swapaxes(1, 2).reshape(weight.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        yield names.get_name(name, [".weight"]), (gguf.quantize(weight.astype("f"), kind), kind)


def gguf_vocabulary():
    entries = json.loads(published("tokenizer.json").read_bytes())
    ids, added = entries["model"]["vocab"], {token["id"] for token in entries["added_tokens"]}
    kinds = [gguf.TokenType["CONTROL" if n in added else "NORMAL"] for n in range(len(ids))]
    return {
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": entries["model"]["merges"],
    }


def test_tokens_and_perplexity_are_those_of_llama_cpp(tmp_path):
    metadata, tensors = json.loads(RECORDED["gguf_metadata"].item()), dict(gguf_tensors())
    assert checksums(data for data, _ in tensors.values()) == RECORDED["gguf_checksums"].tolist()
    file = write_gguf(tmp_path / "model.gguf", metadata | gguf_vocabulary(), tensors)
    model, tokenizer = gw.load(file)
    tokens = tokenizer.encode(RECORDED["text"].tobytes().decode())
    assert tokens == RECORDED["tokens"].tolist()
    scores = gw.log_probs(model, [tokens[:512]])[:, 256:]  # llama.cpp scores the second half
    assert np.exp(-np.mean(scores)) == pytest.approx(RECORDED["perplexity"], rel=0.01)


def test_logits_are_those_of_mlx_lm(tmp_path):
    tensors = load_file(published("model.safetensors"))
    for module in [name.removesuffix("weight") for name in tensors if tensors[name].ndim == 2]:
        packed = map(np.asarray, gw.quantize(tensors[module + "weight"], "affine4").to_mlx())
        tensors.update(
            zip((module + n for n in ("weight", "scales", "biases")), packed, strict=True)
        )
    assert checksums(tensors.values()) == RECORDED["mlx_checksums"].tolist()
    folder = write(tmp_path, json.loads(RECORDED["mlx_config"].item()), tensors)
    logits = gw.load(folder, dtype="float32")[0](RECORDED["tokens"][None, :64])
    np.testing.assert_allclose(logits[..., ::128], RECORDED["logits"], atol=1e-3, rtol=0)
