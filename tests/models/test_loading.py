"""The forms in which published checkpoints come, and the faults that they can have."""

import json
import re
import shutil
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

import gatework as gw
from tests.checkpoints import (
    FIXTURES,
    assert_logits,
    config_of,
    expected,
    model_of,
    tensors_of,
    write,
)

EMBED = "model.embed_tokens.weight"


def assert_same_model(folder, name):
    """Equal weights, and equal settings in every layer."""
    loaded, reference = gw.load(folder)[0], model_of(name)
    assert jax.tree.structure(loaded.layers) == jax.tree.structure(reference.layers)
    for pair in zip(jax.tree.leaves(loaded), jax.tree.leaves(reference), strict=True):
        np.testing.assert_array_equal(*pair)


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


def fused(tensors, gate, up, down):
    """Per-expert tensors as one tensor for all experts."""
    result = {k: v for k, v in tensors.items() if not re.search(r"experts\.\d", k)}
    for first in (k for k in tensors if k.endswith(f"experts.0.{gate}.weight")):
        prefix = first.split(".0." + gate)[0]
        parts = [
            np.stack([tensors[f"{prefix}.{e}.{p}.weight"] for e in range(6)])
            for p in (gate, up, down)
        ]
        result[f"{prefix}.gate_up_proj"] = np.concatenate(parts[:2], axis=1)
        result[f"{prefix}.down_proj"] = parts[2]
    assert len(result) < len(tensors)
    return result


@pytest.mark.parametrize(
    ("name", "parts"),
    [("qwen3_5_moe", ("gate_proj", "up_proj", "down_proj")), ("lfm2_moe", ("w1", "w3", "w2"))],
)
def test_fused_experts(tmp_path, name, parts):
    assert_same_model(write(tmp_path, config_of(name), fused(tensors_of(name), *parts)), name)


def test_gemma_with_a_tensor_for_each_expert(tmp_path):
    tensors = tensors_of("gemma4_moe")
    for key in [key for key in tensors if ".experts." in key]:
        prefix, kind = key.rsplit(".", 1)
        names = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, weight in enumerate(tensors.pop(key)):
            for part, values in zip(names, np.split(weight, len(names)), strict=True):
                tensors[f"{prefix}.{expert}.{part}.weight"] = values
    assert_same_model(write(tmp_path, config_of("gemma4_moe"), tensors), "gemma4_moe")


def test_granite_under_its_newer_names(tmp_path):
    names = {
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer": "router",
    }
    tensors = {
        re.sub("|".join(names), lambda m: names[m[0]], k): v
        for k, v in tensors_of("granitemoe").items()
    }
    assert tensors.keys() != tensors_of("granitemoe").keys()
    assert_same_model(write(tmp_path, config_of("granitemoe"), tensors), "granitemoe")


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
        (
            "qwen3_5",
            [
                "mtp.fc.weight",
                "mtp.layers.0.input_layernorm.weight",
                "model.visual.pos_embed.weight",
            ],
        ),
        (
            "gemma4_e_multimodal",
            [
                "model.language_model.layers.3.self_attn.k_proj.weight",
                "model.language_model.layers.4.self_attn.k_norm.weight",
                "model.audio_tower.output_proj.weight",
                "model.embed_audio.embedding_projection.weight",
            ],
        ),
    ],
)
def test_tensors_present_but_unused(tmp_path, name, unused):
    tensors = tensors_of(name) | dict.fromkeys(unused, np.ones(3, np.float32))
    assert_same_model(write(tmp_path, config_of(name), tensors), name)


def older_llama(config):
    rope = config.pop("rope_parameters")
    scaling = without(rope, "rope_theta", "rope_type") | {"type": rope["rope_type"]}
    return without(config, "head_dim") | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def older_lfm2(config):
    older = {"full_attn_idxs": [1], "block_ff_dim": 40, "tie_embedding": True, "rope_theta": 1e6}
    newer = "layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters"
    return without(config, *newer) | older


def older_gemma(config):
    assert config["per_layer_config"]
    return without(config, "per_layer_config") | {
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
    }


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("llama", older_llama),
        ("lfm2", older_lfm2),
        ("gemma4_moe", older_gemma),
        ("qwen3", lambda config: without(config, "layer_types")),
        ("qwen3_5", lambda config: without(config, "layer_types") | {"full_attention_interval": 2}),
        ("qwen3_5", lambda config: {"model_type": "qwen3_5", "text_config": config}),
        ("qwen3_5_moe_multimodal", lambda config: without(config, "tie_word_embeddings")),
        (
            "qwen3_5_moe_multimodal",
            lambda c: c | {"text_config": without(c["text_config"], "tie_word_embeddings")},
        ),
    ],
)
def test_config_spellings(tmp_path, name, respell):
    assert_same_model(write(tmp_path, respell(config_of(name)), tensors_of(name)), name)


@pytest.mark.parametrize("prefix", ["", "language_model.model.", "model.language_model."])
def test_name_prefixes_and_a_config_saved_on_windows(tmp_path, prefix):
    tensors = {key.replace("model.", prefix): value for key, value in tensors_of("llama").items()}
    config = write(tmp_path, {}, tensors) / "config.json"
    config.write_text(json.dumps(config_of("llama"), indent=2), "utf-8-sig", newline="\r\n")
    assert_same_model(tmp_path, "llama")


def test_a_tied_head_is_stored_once_unless_it_differs(tmp_path):
    config, tensors = config_of("llama"), tensors_of("llama")
    for kept in tensors, without(tensors, EMBED):
        assert_same_model(
            write(tmp_path, config, kept | {"lm_head.weight": tensors[EMBED]}), "llama"
        )
    model, _ = gw.load(write(tmp_path, config, tensors | {"lm_head.weight": -tensors[EMBED]}))
    tokens, logits = expected("llama")
    assert_logits(model(tokens), -logits)


def test_dtype_follows_the_checkpoint_unless_given(tmp_path):
    wide = tensors_of("lfm2_moe")
    tensors = {
        k: v if "expert_bias" in k else v.astype(ml_dtypes.bfloat16) for k, v in wide.items()
    }
    model, tokenizer = gw.load(write(tmp_path, config_of("lfm2_moe"), tensors))
    assert (model.dtype, tokenizer) == ("bfloat16", None)
    bias = wide["model.layers.1.feed_forward.expert_bias"]
    np.testing.assert_array_equal(model.layers[1].ffn.selection_bias[...], bias)
    assert gw.load(tmp_path, dtype="float32")[0].embed.weight.dtype == "float32"


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: without(t, UP), r"layers\.1\.mlp\.up_proj\.weight is missing"),
        (lambda t: without(t, EMBED), r"embed_tokens\.weight is missing"),
        (lambda t: t | {UP: t[UP].T}, r"up_proj\.weight has shape \(32, 40\), where \(40, 32\)"),
        (lambda t: t | {UP: t[UP].astype(np.int8)}, r"up_proj\.weight has dtype I8"),
        (lambda t: t | {"model.layers.2.extra": t[UP]}, r"model\.layers\.2\.extra is unexpected"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, damage, message):
    with pytest.raises(ValueError, match=message):
        gw.load(write(tmp_path, config_of("llama"), damage(tensors_of("llama"))))


def test_damaged_files(tmp_path):
    folder = shutil.copytree(FIXTURES / "qwen3_5_moe_multimodal", tmp_path / "model")
    shard, index = min(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    for damage, message in [
        (lambda: shard.write_bytes(shard.read_bytes()[:-9]), f"{shard.name} is not a whole"),
        (shard.unlink, shard.name),
        (lambda: index.write_text('{"weight_map": {"a": "../b"}}'), "outside its folder"),
        (index.unlink, "holds neither"),
        (lambda: (folder / "config.json").write_text("{"), r"config\.json is not valid JSON"),
        (lambda: shutil.rmtree(folder), "There is no folder"),
    ]:
        damage()
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            gw.load(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_host_memory_stays_near_one_copy(tmp_path):
    sizes = {"num_hidden_layers": 8, "intermediate_size": 100_000}
    tensors = {
        re.sub(r"layers\.\d", f"layers.{layer}", key): np.ones(
            [100_000 if size == 40 else size for size in value.shape], np.float32
        )
        for key, value in tensors_of("llama").items()
        for layer in range(8)
    }
    write(tmp_path, config_of("llama") | sizes, tensors)
    script = f"""
import gatework as gw
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
gw.load({str(FIXTURES / "llama")!r})
before = peak()
gw.load({str(tmp_path)!r})
print(peak() - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", script]))
    assert growth < 1.25 * sum(tensor.nbytes for tensor in tensors.values())
