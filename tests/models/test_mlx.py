"""Folders that `mlx_lm.convert` wrote, with every width and group size mixed in each."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import gatework as gw
from gatework.layers.weights import named_weights, parts_of
from tests.checkpoints import (
    CONVERTED,
    CONVERTED_NAMES,
    assert_logits,
    assert_same_bits,
    config_of,
    converted_logits,
    expected,
    formats_of,
    model_of,
    quick_for,
    tensors_of,
    write,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*ssm_out")

LLAMA, QWEN = "converted/llama/mlx", "converted/qwen3_5_moe/mlx"
DOWN = "model.layers.0.mlp.down_proj"


def values_and_steps(weight):
    """A weight's values, and how far rounding may have moved each."""
    values, steps = [], []
    for part in parts_of(weight.get_value()):
        packed = isinstance(part, gw.Quantized)
        values.append(np.asarray(part.dequantize() if packed else part))
        step = np.abs(part.scales).repeat(part.group_size, -1) if packed else 0
        steps.append(np.zeros(part.shape) + step)
    return np.concatenate(values), np.concatenate(steps)


@pytest.mark.parametrize("name", quick_for(CONVERTED_NAMES, "llama", "lfm2_moe"))
def test_logits_are_those_of_mlx_lm(name):
    model, (tokens, logits) = model_of(f"converted/{name}/mlx"), converted_logits(name, "mlx")
    assert_logits(model(tokens)[..., :32], logits)
    assert len({each for parts in formats_of(model).values() for each in parts}) > 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CONVERTED_NAMES)
def test_weights_are_within_a_step_of_the_hugging_face_ones(name):
    """The GGUF file holds those exactly."""
    original = dict(named_weights(gw.load(CONVERTED / name, dtype="float32")[0]))
    for path, weight in named_weights(model_of(f"converted/{name}/mlx")):
        values, steps = values_and_steps(weight)
        assert (np.abs(values - values_and_steps(original.pop(path))[0]) <= steps + 1e-6).all(), (
            path
        )
    assert not original


def test_the_bits_are_kept():
    weight, stored = model_of(LLAMA).layers[0].ffn.down.weight.get_value(), tensors_of(LLAMA)
    for ours, leaf in zip(weight.to_mlx(), ("weight", "scales", "biases"), strict=True):
        np.testing.assert_array_equal(ours, stored[f"{DOWN}.{leaf}"])


@pytest.mark.parametrize("check", quick_for(["weights", "logits"], "weights"))
@pytest.mark.parametrize("extra", [[], ["language_model.mtp.norm.weight", "vision_tower.a.weight"]])
def test_the_norm_offset_is_added_once(tmp_path, extra, check):
    extra = dict.fromkeys(extra, np.ones(3, np.float32))
    assert_same_bits(
        gw.load(write(tmp_path, config_of(QWEN), tensors_of(QWEN) | extra))[0].layers,
        model_of(QWEN).layers,
    )

    def as_mlx(name, value):
        summed = name.endswith("norm.weight") and "linear_attn" not in name
        return value.swapaxes(1, 2) if "conv1d" in name else value + summed

    dense = {f"language_model.{k}": as_mlx(k, v) for k, v in tensors_of("qwen3_5").items()}
    model, _ = gw.load(write(tmp_path, config_of("qwen3_5"), dense | extra))
    if check == "logits":
        tokens, logits = expected("qwen3_5")
        assert_logits(model(tokens), logits)
    for pair in zip(jax.tree.leaves(model), jax.tree.leaves(model_of("qwen3_5")), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6, rtol=0)


def test_a_config_that_leaves_out_the_overrides(tmp_path):
    config = config_of(LLAMA) | {"quantization": {"bits": 4, "group_size": 128}}
    assert_same_bits(
        gw.load(write(tmp_path, config, tensors_of(LLAMA)))[0].layers, model_of(LLAMA).layers
    )


def test_an_index_that_names_other_shards_than_the_complete_set(tmp_path):
    tensors = tensors_of(LLAMA)
    (tmp_path / "config.json").write_text(json.dumps(config_of(LLAMA)))
    stale = {name: f"model-{n % 3 + 1:05}-of-00003.safetensors" for n, name in enumerate(tensors)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": stale}))
    shards = [tmp_path / f"model-{n:05}-of-00002.safetensors" for n in (1, 2)]
    for start, shard in enumerate(shards):
        save_file(dict(list(tensors.items())[start::2]), shard)
    assert_same_bits(gw.load(tmp_path)[0].layers, model_of(LLAMA).layers)

    # An unfinished download of the index's own shards must not give the older weights.
    arrived = tmp_path / "model-00001-of-00003.safetensors"
    save_file({}, arrived)
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003\.safetensors is missing"):
        gw.load(tmp_path)
    arrived.unlink()
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match="is missing"):
        gw.load(tmp_path)


def test_the_dtype_is_that_of_the_scales(tmp_path):
    half = {k: v.astype("float16") if v.dtype == "f" else v for k, v in tensors_of(LLAMA).items()}
    model, _ = gw.load(write(tmp_path, config_of(LLAMA), half))
    assert {x.dtype.name for x in jax.tree.leaves(model) if x.dtype.kind == "f"} == {"float16"}


def test_experts_whose_gate_and_up_differ_in_format_are_dequantized(tmp_path):
    name, tensors = "language_model.model.layers.0.mlp.switch_mlp.up_proj", tensors_of(QWEN)
    whole = model_of(QWEN).layers[0].ffn.experts.gate_up.get_value().dequantize()
    del tensors[f"{name}.scales"], tensors[f"{name}.biases"]
    tensors[f"{name}.weight"] = np.asarray(whole)[:, 32:]
    with pytest.warns(UserWarning, match=r"dequantized: layers\.0\.ffn\.experts\.gate_up\."):
        model, _ = gw.load(write(tmp_path, config_of(QWEN), tensors))
    np.testing.assert_array_equal(model.layers[0].ffn.experts.gate_up[...], whole)


@pytest.mark.parametrize(
    ("entries", "damage", "message"),
    [
        ({"quantization": {"mode": "mxfp8"}}, None, r"quantization\.mode='mxfp8'"),
        ({"quantization": {DOWN: {"bits": 1}}}, None, r"quantization\..*\.bits=1"),
        ({"model_file": "model.py"}, None, "model_file"),
        ({"quantization": None}, None, "quant_method=None is not supported"),
        ({}, lambda t: t.pop(f"{DOWN}.biases"), r"down_proj\.weight has dtype U32"),
        ({"intermediate_size": 256}, None, r"down_proj\.weight has shape"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, entries, damage, message):
    tensors = tensors_of(LLAMA)
    if damage:
        damage(tensors)
    with pytest.raises(ValueError, match=message):
        gw.load(write(tmp_path, config_of(LLAMA) | entries, tensors))
