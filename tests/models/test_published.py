"""Folders that AutoGPTQ, AutoAWQ, llm-compressor, transformers and mlx-lm quantized."""

import json
import warnings
import zlib

import numpy as np
import pytest

import gatework as gw
from gatework.checkpoints import sources
from gatework.checkpoints.joining import dequantized
from gatework.checkpoints.safetensors import quantized, shards
from gatework.checkpoints.safetensors.grids import Gathered
from tests.checkpoints import (
    FIXTURES,
    assert_logits,
    assert_same_bits,
    config_of,
    formats_of,
    quick_for,
    write,
)

PUBLISHED = FIXTURES / "published"
KEPT_AS = {
    "gptq4_experts": "affine4",
    "gptq3": "affine3",
    "gptq8_rows": "affine8",
    "gptq4_desc_act": "float32",
    "awq": "affine4",
    "fp8_experts": "fp8",
    "compressed4": "affine4",
    "compressed8": "affine8",
    "compressed_w8a8": "affine8",
    "compressed_fp8_tiles": "fp8",
    "compressed_fp8_tensor": "fp8",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}
DOWN = "model.layers.0.mlp.down_proj."


def listed(folder):
    return shards.list_tensors(sources.locate(folder, None))


def edited(folder, name, settings=(), **changes):
    """A copy with other settings. A change maps a tensor of `DOWN` to another, or is None."""
    config = config_of(PUBLISHED / name)
    config["quantization_config"].update(settings)
    tensors = {tensor.name: tensor.read() for tensor in listed(PUBLISHED / name).values()}
    for leaf, change in changes.items():
        old = tensors.pop(DOWN + leaf, None)
        tensors |= {DOWN + leaf: change(old)} if change else {}
    return write(folder, config, tensors)


def checksums(folder):
    found = Gathered(listed(folder))
    quantized.split_config(config_of(folder))[1](found)
    values = {name: np.float32(dequantized(x).read()) + 0 for name, x in found.tensors.items()}
    return {name: zlib.crc32(x.tobytes()) for name, x in values.items()}


def made(name):
    return np.load(PUBLISHED / name / "made.npz")


@pytest.mark.parametrize("name", quick_for(KEPT_AS, "awq", "gptq4_desc_act", "compressed4"))
def test_values_are_the_makers(name):
    sums = json.loads(made(name)["sums"].item())
    theirs = {matrix.removeprefix("model."): sums[matrix] for matrix in sums}
    assert len(theirs) >= 7 and theirs.items() <= checksums(PUBLISHED / name).items()


@pytest.mark.parametrize("name", quick_for(KEPT_AS, "fp8_experts"))
def test_weights_stay_packed_and_give_the_logits_of_transformers(name, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, _ = gw.load(PUBLISHED / name, dtype="float32")
    said = " ".join(str(warning.message) for warning in caught)
    assert ("also rounds each product's input" in said) == ("fp8" in name or "a8" in name)
    assert ("down_proj.weight" in said) == ("desc_act" in name)
    assert formats_of(model)["layers.0.mixer.qkv.weight"] == [KEPT_AS[name]]
    assert_logits(model(made(name)["tokens"]), made(name)["logits"])
    gw.save(tmp_path / "again", model)
    assert_same_bits(gw.load(tmp_path / "again")[0], model)


@pytest.mark.exhaustive
def test_a_model_computes_in_the_dtype_of_its_dense_weights():
    assert gw.load(PUBLISHED / "mxfp4")[0].dtype == "bfloat16"
    assert gw.load(PUBLISHED / "awq")[0].dtype == "float16"


def test_the_two_versions_of_gptq_differ_by_one_in_each_word_of_zeros(tmp_path):
    """As GPTQModel converts them. A zero of 0 borrows from its neighbour in version 1."""
    config, stored = config_of(PUBLISHED / "gptq8_rows"), listed(PUBLISHED / "gptq8_rows")
    tensors = {tensor.name: tensor.read() for tensor in stored.values()}
    tensors[f"{DOWN}scales"][:] = 1
    tensors[f"{DOWN}qweight"][:] = 0
    for version, word in ("gptq_v2", 0x03000500), ("gptq", 0x03000500 - 0x01010101):
        config["quantization_config"]["checkpoint_format"] = version
        tensors[f"{DOWN}qzeros"][:] = word
        down = gw.load(write(tmp_path, config, tensors))[0].layers[0].ffn.down.weight.get_value()
        np.testing.assert_array_equal(np.asarray(down.biases)[:4, 0], [0, -5, 0, -3])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes' is not supported"),
        ("awq", {"version": "gemv"}, "version='gemv' is not supported"),
        ("gptq3", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin' is not supported"),
        ("gptq3", {"meta": {"quantizer": ["gptqmodel:4.2.5"]}}, "GPTQModel pack in two ways"),
        ("gptq3", {"bits": 4}, "qzeros has shape"),
        ("gptq3", {"group_size": 16}, "scales has shape .* does not tell the tiles"),
        ("fp8_experts", {"weight_block_size": [32]}, "weight_block_size must be two sizes"),
        ("fp8_experts", {"weight_block_size": [16, 16]}, "weight_scale_inv has shape"),
        ("compressed4", {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized' is not"),
        ("compressed4", {"transform_config": {"config_groups": {}}}, "transform_config="),
        (
            "compressed4",
            {"sparsity_config": {"format": "sparse-bitmask"}},
            "sparsity_config.format",
        ),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, name, settings, message):
    with pytest.raises(ValueError, match=message):
        gw.load(edited(tmp_path, name, settings))


@pytest.mark.parametrize(
    ("name", "leaf", "change", "message"),
    [
        ("gptq3", "qzeros", None, "qzeros is missing"),
        ("gptq3", "qweight", lambda x: x[:-3], "g_idx has shape"),
        ("gptq3", "g_idx", lambda x: x + 1, "g_idx names a group that is not among the 2"),
        ("gptq3", "bias", lambda x: x + 1, "bias is unexpected"),
        ("gptq4_desc_act", "g_idx", None, "g_idx is missing"),
        ("awq", "scales", lambda x: x[:, :8], "scales has shape"),
        ("awq", "qweight", np.float32, "qweight has dtype F32"),
        ("awq", "weight", lambda _: np.zeros((64, 96), "f2"), "both dense and quantized"),
        ("compressed4", "weight_zero_point", None, "weight_zero_point is missing"),
        ("compressed4", "weight_shape", lambda x: x * 2**20, "weight_packed has shape"),
        ("compressed_fp8_tiles", "weight_scale", None, "weight_scale is missing"),
        ("nvfp4", "scales", lambda x: x[:, 1:], "weight has dtype U32"),
    ],
)
def test_tensors_that_do_not_fit_each_other_are_refused(tmp_path, name, leaf, change, message):
    with pytest.raises(ValueError, match=message):
        gw.load(edited(tmp_path, name, **{leaf: change}))


@pytest.mark.parametrize("name", ["awq", "fp8_experts"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    file = edited(tmp_path, name) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is not a whole safetensors file"):
        gw.load(tmp_path)
