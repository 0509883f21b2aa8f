"""The families that arrange the others' layers anew, and those that users register."""

import dataclasses

import jax
import pytest

import gatework as gw
from gatework.models.registry import resolve
from tests.checkpoints import (
    assert_logits,
    config_of,
    expected,
    model_of,
    quick_for,
    tensors_of,
    write,
)
from tests.models.conftest import tiny
from tests.test_docs import ROOT, examples, registry_restored

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VARIANTS = "qwen2", "mistral", "qwen3_moe", "gemma3", "gemma3_multimodal"


def built(entries):
    family, config = resolve(entries)
    return family.build(config)


def windows(entries):
    return [layer.mixer.window for layer in built(entries).layers]


@pytest.fixture
def registry():
    with registry_restored():
        yield


@pytest.mark.parametrize("name", quick_for(VARIANTS, "gemma3"))
def test_float32_logits_match_transformers(name):
    tokens, logits = expected(f"variants/{name}")
    assert_logits(model_of(f"variants/{name}")(tokens), logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", VARIANTS[:-1])
def test_pieces_that_wrap_the_window_equal_one_pass(name):
    model, (tokens, logits) = model_of(f"variants/{name}"), expected(f"variants/{name}")
    cache = model.init_cache(2, 72)
    for start in range(0, 72, 9):
        piece, cache = model.extend(tokens[:, start : start + 9], cache)
        assert_logits(piece, logits[:, start : start + 9])


def test_gemma3_in_the_spelling_of_its_published_configs(tmp_path):
    name = "variants/gemma3_multimodal"
    config = config_of(name)
    for entry in "layer_types", "rope_parameters", "tie_word_embeddings", "hidden_activation":
        del config["text_config"][entry]
    config["text_config"] |= {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 100.0,
        "rope_theta": 2000.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    loaded = gw.load(write(tmp_path, config, tensors_of(name)))[0]
    assert jax.tree.structure(loaded.layers) == jax.tree.structure(model_of(name).layers)
    assert loaded.head is None


def test_which_layers_have_a_window():
    later = {"sliding_window": 9, "max_window_layers": 1}
    assert windows(tiny("qwen2", **later)) == [None, None]  # as Qwen2.5's configs have it
    assert windows(tiny("qwen2", **later, use_sliding_window=True)) == [None, 9]
    assert windows(tiny("qwen3-moe", **later)) == [None, None]
    assert windows(tiny("qwen3-moe", **later, use_sliding_window=True)) == [9, 9]
    assert windows(tiny("mistral", sliding_window=None)) == [None, None]
    kinds = ["sliding_attention", "full_attention"]
    assert windows(tiny("mistral", sliding_window=9, layer_types=kinds)) == [9, None]
    assert windows({"model_type": "gemma3_text"})[:7] == [*[4096] * 5, None, 4096]


@pytest.mark.parametrize(
    ("family", "entries"),
    [
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"rope_parameters": {"rope_theta": 1e4}}),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}),
        ("qwen3-moe", {"decoder_sparse_step": 0}),
        ("qwen3-moe", {"mlp_only_layers": "all"}),
        ("mistral", {"sliding_window": 0}),
    ],
)
def test_what_cannot_be_run_is_named(family, entries):
    with pytest.raises(ValueError, match=f"config: {next(iter(entries))}"):
        built(tiny(family, **entries))


@pytest.mark.exhaustive
def test_the_family_that_the_docs_add_matches_transformers(registry, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"'granite' is not supported.*gw.models.register"):
        model_of("variants/granite")
    monkeypatch.chdir(tmp_path)
    exec(examples(ROOT / "docs" / "adding-a-family.md")[0], {})
    tokens, logits = expected("variants/granite")
    assert_logits(model_of("variants/granite")(tokens), logits)


def test_a_clash_is_refused_unless_it_is_meant(registry):
    llama = resolve(tiny("llama"))[0]
    own = gw.models.Family({"own": llama.defaults["llama"]}, llama.build, llama.tensors)
    clashes = {
        "model_type 'llama'": {"defaults": llama.defaults},
        "preset 'tiny-llama'": {"presets": {"tiny-llama": {"model_type": "own"}}},
        "GGUF architecture 'llama'": {"gguf": gw.models.Gguf({"llama": "own"})},
    }
    for name, fields in clashes.items():
        with pytest.raises(ValueError, match=f"{name} is registered already.*replace=True"):
            gw.models.register(dataclasses.replace(own, **fields))
    with pytest.raises(ValueError, match="'own' is not supported"):
        resolve({"model_type": "own"})
    gw.models.register(own)
    gw.models.register(newer := dataclasses.replace(own), replace=True)
    assert resolve({"model_type": "own_text"})[0] is newer
    with pytest.raises(TypeError, match="family is a dict"):
        gw.models.register({})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"defaults": {"hidden_size": 8}}, "defaults must map each model_type"),
        ({"defaults": {"own_text": {}}}, "leave '_text' out"),
        ({"build": None}, "build must be a function"),
        ({"unused": "vision.*"}, "unused must be a function"),
        ({"tensors": {"ffn.gate_up": ["gate", "up"]}}, "tensors must map"),
        ({"presets": {"tiny-own": {"hidden_size": 8}}}, "model_type='None'"),
        ({"gguf": gw.models.Gguf({"own": "other"})}, "model_type='other'"),
    ],
)
def test_a_malformed_family_names_its_field(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gw.models.Family(**{"defaults": {"own": {}}, "build": print, "tensors": {}} | fields)
