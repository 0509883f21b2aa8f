"""The forms in which published checkpoints come, and the faults that they can have."""

import json
import re
import shutil
import sys
import traceback
import warnings
import zipfile

import jax
import ml_dtypes
import numpy as np
import pytest

import gatework as gw
from gatework.checkpoints import slabs
from gatework.models.registry import resolve
from tests.checkpoints import (
    APPLE_DOUBLE,
    FIXTURES,
    assert_logits,
    assert_same_bits,
    config_of,
    expected,
    model_of,
    peak_growth,
    tensors_of,
    write,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EMBED = "model.embed_tokens.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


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


def test_gemma_4_unified_has_the_logits_of_transformers():
    tokens, logits = expected("wrappers/gemma4_unified")
    assert_logits(model_of("wrappers/gemma4_unified")(tokens), logits)


def test_gemma_4_unified_in_its_other_forms_and_with_its_defaults(tmp_path):
    from transformers import Gemma4UnifiedTextConfig

    name = "wrappers/gemma4_unified"
    assert any("vision_embedder" in key for key in tensors_of(name))
    text = {key: value for key, value in tensors_of(name).items() if "language_model" in key}
    assert_same_model(write(tmp_path, config_of(name)["text_config"], text), name)
    as_mlx = {re.sub(r"model\.(language_model)", r"\1.model", k): v for k, v in text.items()}
    assert_same_model(write(tmp_path, config_of(name), as_mlx), name)

    theirs, (_, ours) = (
        Gemma4UnifiedTextConfig().to_dict(),
        resolve({"model_type": "gemma4_unified"}),
    )
    shared = theirs.keys() & ours.keys() - {"model_type"}
    assert {"sliding_window", "max_position_embeddings"} <= shared
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}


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
        (index.unlink, r"holds neither.*index\.json, which lists model-00002-of"),
        (lambda: (folder / "config.json").write_text("{"), r"config\.json is not valid JSON"),
        (lambda: shutil.rmtree(folder), "There is no folder"),
    ]:
        damage()
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            gw.load(folder)


def copy_of(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / "model")


def test_what_is_not_a_checkpoint_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:  # as torch.save writes
        archive.writestr("archive/data.pkl", b"\x80\x02}.")
    (tmp_path / "older.pt").write_bytes(b"\x80\x02}.")
    (tmp_path / "notes.txt").write_text("hello")
    pointers = [tmp_path / f"pointer.{suffix}" for suffix in ("safetensors", "bin", "gguf")]
    for pointer in pointers:
        pointer.write_text(POINTER)
    for path, message in [
        (tmp_path / "pytorch_model.bin", "is a PyTorch pickle.*save_pretrained"),
        (tmp_path / "older.pt", "is a PyTorch pickle"),
        (FIXTURES / "exported_swiglu.bin", r"is an export.*gw\.graphs\.load"),
        (FIXTURES / "llama" / "model.safetensors", "is one file of a checkpoint"),
        (tmp_path / "notes.txt", "is not a GGUF file"),
        *((pointer, "is a Git LFS pointer") for pointer in pointers),
    ]:
        with pytest.raises(ValueError, match=f"{path.name} {message}"):
            gw.load(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", r"but pytorch_model\.bin\. gatework reads no pickles"),
        ("model-00001-of-00002.safetensors", "download the index too"),
        ("consolidated.safetensors", r"consolidated\.safetensors .* rename it"),
        ("README.md", "download the weights too"),
        ("model.safetensors", "Git LFS pointer"),
    ],
)
def test_a_folder_without_its_weights_says_what_it_has(tmp_path, name, message):
    shutil.copy(FIXTURES / "llama" / "config.json", tmp_path)
    (tmp_path / name).write_text(POINTER)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        gw.load(tmp_path)


def test_the_files_that_macos_adds_are_passed_over(tmp_path):
    folder = copy_of("qwen3_5_moe_multimodal", tmp_path)
    for name in [*(path.name for path in folder.iterdir()), "m.gguf"]:
        (folder / f"._{name}").write_bytes(APPLE_DOUBLE)
    assert_same_model(folder, "qwen3_5_moe_multimodal")
    for shard in folder.glob("model*"):
        shard.unlink()
    with pytest.raises(FileNotFoundError, match="download the weights too"):
        gw.load(folder)


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapters.safetensors"])
def test_an_adapter_is_named(tmp_path, weights):
    folder = copy_of("llama", tmp_path)
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    (folder / weights).touch()
    with pytest.warns(UserWarning, match=f"{weights}.*not applied") as caught:
        assert_same_model(folder, "llama")
    assert [warning.filename for warning in caught] == [__file__]
    for name in "model.safetensors", "config.json":
        (folder / name).unlink()
        with pytest.raises(FileNotFoundError, match=r"only an adapter .* for owner/base"):
            gw.load(folder)


@pytest.mark.parametrize("wrapped", [False, True])
def test_generation_settings_in_an_older_config(tmp_path, wrapped):
    from transformers import GenerationConfig

    unset = GenerationConfig._get_default_generation_params()
    chosen = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "bad_words_ids": [[3]]}

    def settings_of(entries):
        config = config_of("llama") | entries
        config = {"model_type": "llama", "text_config": config} if wrapped else config
        return gw.load(write(tmp_path, config, tensors_of("llama")))[0].generation_config

    assert settings_of(unset) == {}
    assert settings_of(unset | chosen) == chosen | {"top_k": 50}
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5, "novelty": 1}')
    assert settings_of(unset | {"top_p": 0.9}) == {"top_p": 0.5, "novelty": 1}
    with pytest.warns(UserWarning, match="sets bad_words_ids, do_sample, repetition_penalty, and"):
        assert settings_of(chosen) == {"top_p": 0.5, "novelty": 1}


@pytest.mark.parametrize(
    ("added", "message", "theta"),
    [
        (
            {"rope_scaling": {"rope_type": "linear", "factor": 1.0}},
            "rope_scaling overrides .'rope_theta': 500.0. from rope_parameters.*rope_theta=10000.0",
            1e4,
        ),
        ({"rope_theta": 2e6}, "rope_parameters overrides .*2000000.0. from the top", 500),
    ],
)
def test_rope_settings_that_contradict_each_other(tmp_path, added, message, theta):
    config, tensors = config_of("llama"), tensors_of("llama")
    config["rope_parameters"] = {"rope_theta": 500.0}
    with pytest.warns(UserWarning, match=message) as caught:
        model, _ = gw.load(write(tmp_path, config | added, tensors))
    assert [warning.filename for warning in caught] == [__file__]
    frequencies = model.layers[0].mixer.rotary.frequencies
    np.testing.assert_allclose(frequencies, theta ** -(np.arange(4) / 4), rtol=1e-6)
    agreeing = {"rope_theta": 500.0, "rope_scaling": {"type": "default"}}
    gw.load(write(tmp_path, config | agreeing, tensors))


@pytest.mark.parametrize(
    "entries",
    [
        {"rope_scaling": "yarn"},
        {"rope_parameters": [1]},
        {"text_config": "llama"},
        {"eos_token_id": "</s>"},
        {"hidden_size": "32"},
        {"per_layer_config": [1]},
        {"model_type": "lfm2", "full_attn_idxs": "1"},
        {"model_type": "gemma4", "rope_parameters": {"sliding_attention": "default"}},
        {"rope_scaling": {"type": "yarn", "factor": 2, "truncate": "false"}},
        {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": "1", "mscale_all_dim": 1}},
    ],
)
def test_an_entry_of_the_wrong_type_is_named_with_its_file(tmp_path, entries):
    config = without(config_of("llama"), "rope_parameters") | entries
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=rf"^{re.escape(str(tmp_path))}.config\.json: \w+=[\['\"]"):
        gw.load(tmp_path)


def test_control_characters_from_a_file_are_escaped(tmp_path):
    hostile, shown = "a\x1b[2J\x9b\r\u202eb", r"a\x1b[2J\x9b\r\u202eb"

    def assert_escaped():
        with pytest.raises((ValueError, FileNotFoundError), match=re.escape(shown)) as caught:
            gw.load(tmp_path)
        assert "".join(traceback.format_exception(caught.value)).replace("\n", "").isprintable()

    write(tmp_path, config_of("llama"), tensors_of("llama") | {hostile: np.ones(1)})
    assert_escaped()
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {1: hostile}}))
    assert_escaped()
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": hostile}))
    assert_escaped()


@pytest.mark.parametrize("quantize", [None, "affine4"])
@pytest.mark.parametrize("name", ["converted/llama/mlx", "llama_biased"])
def test_a_table_read_in_slabs_has_the_same_bits(monkeypatch, name, quantize):
    def loaded():
        with warnings.catch_warnings(action="ignore"):  # of widths that no group fits
            formats = quantize and {"embed": (quantize, 32)}
            return gw.load(FIXTURES / name, dtype="bfloat16", quantize=formats)[0]

    whole = loaded()
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 1920)
    assert_same_bits(loaded(), whole)


@pytest.mark.exhaustive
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
    assert peak_growth(tmp_path) < 1.25 * sum(tensor.nbytes for tensor in tensors.values())
