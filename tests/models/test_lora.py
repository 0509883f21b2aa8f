"""Adapters: adding and merging them, and the files of PEFT and mlx-lm."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import gatework as gw
from gatework.layers.weights import dense, named_weights
from gatework.transforms.lora import settings_of, slots
from tests.checkpoints import (
    FIXTURES,
    assert_logits,
    assert_same_bits,
    formats_of,
    model_of,
    quick_for,
)
from tests.models.conftest import drawn, tiny
from tests.models.test_sharding import mesh_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ADAPTERS, TOKENS = FIXTURES / "adapters", np.arange(12).reshape(2, 6)
BASES = {
    "patterns": "llama_biased",
    "experts": "qwen3_5_moe_multimodal",
    "mlx": "converted/qwen3_moe/mlx",
}
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


def trained(model):
    """The model, after its adapters have moved off zero."""
    draws = np.random.default_rng(0)
    for _, weight in named_weights(model):
        if isinstance(weight, nnx.LoRAParam):
            values = draws.normal(0, 0.1, weight.shape).astype("f")
            weight.set_value(jax.device_put(values, weight[...].sharding))
    return model


def adapted(name, folder=None):
    return gw.load(FIXTURES / BASES[name], adapter=folder or ADAPTERS / name)[0]


def changes(model):
    """What each adapter adds to its weight, in float64."""
    return {
        name: np.float64(own.b[...]) @ np.float64(own.a[...]) * own.alpha / own.rank
        for name, slot in slots(model).items()
        if (own := slot.adapter)
    }


def assert_same_changes(model, reference):
    ours, theirs = changes(model), changes(reference)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-7, err_msg=name)


def edited(folder, entries=None, tensors=None):
    """A copy of PEFT's adapter. None removes a tensor."""
    shutil.copytree(ADAPTERS / "patterns", folder, dirs_exist_ok=True)
    config = json.loads((folder / CONFIG).read_text()) | (entries or {})
    (folder / CONFIG).write_text(json.dumps(config))
    stored = load_file(folder / WEIGHTS) | (tensors or {})
    save_file({name: x for name, x in stored.items() if x is not None}, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize("name", quick_for(BASES, "patterns"))
def test_logits_are_those_of_the_adapters_maker(name):
    with np.load(ADAPTERS / name / "logits.npz") as saved:
        tokens, logits = saved["tokens"], saved["logits"]
    assert_logits(adapted(name)(tokens)[..., : logits.shape[-1]], logits)


@pytest.mark.parametrize("name", ["patterns", "experts"])
def test_what_peft_wrote_is_written_again(tmp_path, name):
    model = adapted(name)
    gw.save(tmp_path, model, format="peft")
    ours, theirs = (load_file(folder / WEIGHTS) for folder in (tmp_path, ADAPTERS / name))
    assert ours.keys() == {key for key in theirs if ".lora_" in key and ".visual." not in key}
    for key, values in ours.items():
        np.testing.assert_array_equal(values, theirs[key])
    assert settings_of(adapted(name, tmp_path)) == settings_of(model)


def test_experts_with_an_adapter_each_as_under_transformers_4(tmp_path):
    stored, tensors = load_file(ADAPTERS / "mlx" / "adapters.safetensors"), {}
    for key, values in stored.items():
        key = f"base_model.model.{key[:-1]}{key[-1].upper()}.weight"
        if values.ndim == 2:
            tensors[key] = values.T.copy()
        else:
            tensors |= {key.replace("switch_mlp", f"experts.{e}"): x for e, x in enumerate(values)}
    (tmp_path / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 3}))
    save_file(tensors, tmp_path / WEIGHTS)
    assert_same_changes(adapted("mlx", tmp_path), adapted("mlx"))
    save_file({k: x for k, x in tensors.items() if "experts.1.up" not in k}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=r"experts\.N\.up_proj\.weight needs adapters alike"):
        adapted("mlx", tmp_path)


def test_the_first_pattern_of_the_file_counts(tmp_path):
    model = adapted("patterns", edited(tmp_path, {"alpha_pattern": {"q_proj": 5, ".*": 1}}))
    assert settings_of(model)["layers.0.mixer.qkv.0"].alpha == pytest.approx(5 * 2**0.5)


def test_a_stored_head_takes_the_place_of_the_models(tmp_path):
    head = {"base_model.model.lm_head.base_layer.weight": np.ones((67, 32), "f")}
    assert (adapted("patterns", edited(tmp_path, None, head)).head.weight[...] == 1).all()


@pytest.mark.parametrize(
    ("entries", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "adapter_config.json: use_dora=True is not supported"),
        ({"modules_to_save": ["norm"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"bias": "all"}, {}, "bias='all'"),
        ({"rank_pattern": {"(": 2}}, {}, "rank_pattern holds a faulty"),
        ({"r": 4}, {}, r"lm_head.lora_A.weight has shape \(2, 32\), where \(4, 32\)"),
        ({}, {f"{QUERIES}.lora_B.weight": None}, "q_proj.lora_B.weight is missing"),
        ({}, {f"{QUERIES}.lora_A.weight": None}, "q_proj.lora_B.weight has no place"),
        ({}, {f"{QUERIES}.lora_A.weight": np.ones((2, 32), "i")}, "has dtype I32"),
        ({}, {"model.embed_tokens.lora_embedding_A": np.ones(2, "f")}, "embedding_A has no place"),
    ],
)
def test_what_cannot_be_applied_exactly_is_refused_first(
    tmp_path, monkeypatch, entries, tensors, message
):
    monkeypatch.setattr("gatework.checkpoints.loading._fill", None)
    with pytest.raises(ValueError, match=message):
        adapted("patterns", edited(tmp_path, entries, tensors))


def test_a_damaged_or_foreign_adapter_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"has shape \(64, 2\), where \(32, 2\) is expected"):
        gw.load(FIXTURES / "llama", adapter=ADAPTERS / "patterns")
    with pytest.warns(UserWarning, match="ignores: use_novelty"):
        adapted("patterns", edited(tmp_path, {"use_novelty": True}))
    edited(tmp_path)
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{WEIGHTS} is not a whole safetensors file"):
        adapted("patterns", tmp_path)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ValueError, match="as a pickle"):
        adapted("patterns", tmp_path)
    with pytest.raises(FileNotFoundError, match=f"must hold {CONFIG}"):
        adapted("patterns", FIXTURES / "llama")


def test_an_adapter_beside_its_model_is_applied_without_a_warning(tmp_path):
    shutil.copytree(FIXTURES / "llama_biased", edited(tmp_path), dirs_exist_ok=True)
    assert_same_bits(gw.load(tmp_path, adapter=tmp_path)[0], adapted("patterns"))


def test_names_choose_the_places():
    model = model_of("qwen3_5_moe")

    def chosen(names=None):
        places = settings_of(gw.lora.add(model, rank=1, names=names))
        return {name.removeprefix("layers.1.") for name in places if "layers.0." not in name}

    shared = {f"ffn.shared{end}" for end in (".gate_up.0", ".gate_up.1", ".down", "_gate")}
    assert chosen() == {"mixer.qkv.0", "mixer.qkv.1", "mixer.qkv.2", "mixer.out", *shared}
    assert chosen("*.qkv.[02]") == {"mixer.qkv.0", "mixer.qkv.2"}
    assert chosen(["head", "*.experts.down"]) == {"head", "ffn.experts.down"}
    assert chosen("*.qkv") == chosen("*.qkv.weight") == chosen("*.qkv.*")
    assert not settings_of(model)


def test_the_start_changes_nothing_and_follows_the_seed():
    first, same, other = (gw.lora.add(model_of("llama"), rank=2, seed=s) for s in (0, 0, 1))
    assert_same_bits(first, same)
    assert not any(change.any() for change in changes(first).values())
    models = (first, 0), (first, 1), (other, 0)
    starts = [model.layers[0].mixer.qkv.adapters[part].a[...] for model, part in models]
    assert len({np.asarray(a).tobytes() for a in starts}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank=0"),
        ({"rank": 2.0}, "rank=2.0"),
        ({"alpha": 0}, "alpha=0"),
        ({"dropout": 1}, "dropout=1"),
        ({"names": "q_proj"}, r"'q_proj' matches no .* layers\.0\.mixer\.qkv\.0"),
        ({"names": []}, r"names=\[\] matches no"),
        ({"names": ["*.out", "embed"]}, "'embed' matches no"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gw.lora.add(model_of("llama"), **{"rank": 2} | options)


def test_steps_in_the_wrong_order_are_refused(tmp_path):
    plain, model = model_of("llama_biased"), adapted("patterns")
    with pytest.raises(ValueError, match="has no adapters"):
        gw.lora.merge(plain)
    with pytest.raises(ValueError, match="the model has none"):
        gw.save(tmp_path, plain, format="peft")
    with pytest.raises(ValueError, match="has an adapter already"):
        gw.lora.add(model, rank=2)
    gw.save(tmp_path, model)
    with pytest.raises(ValueError, match="needs a base model"):
        gw.load(tmp_path, adapter=ADAPTERS / "patterns")


def test_our_own_format_keeps_adapters(tmp_path):
    model = trained(gw.lora.add(model_of("granitemoe"), rank=2, alpha=3, names="*", dropout=0.1))
    gw.save(tmp_path, model)
    model.eval()
    assert_same_bits(gw.load(tmp_path)[0], model)
    narrow = nnx.state(gw.load(tmp_path, dtype="bfloat16")[0], nnx.LoRAParam)
    assert_same_bits(narrow, nnx.state(model, nnx.LoRAParam))


@pytest.mark.exhaustive
def test_merging_unpacks_only_what_it_changes():
    base = gw.quantize(drawn(tiny("llama", num_hidden_layers=1)), "affine4")
    model = trained(gw.lora.add(base, rank=2, alpha=5, names="*.qkv.1"))
    merged, path = gw.lora.merge(model), "layers.0.mixer.qkv"
    assert formats_of(merged) == formats_of(base) | {f"{path}.weight": ["float32"]}
    exact = np.float64(dense(base.layers[0].mixer.qkv.weight.get_value(), "float32"))
    exact[64:96] += changes(model)[f"{path}.1"]
    np.testing.assert_allclose(merged.layers[0].mixer.qkv.weight[...], exact, atol=1e-6)
    assert_logits(model(TOKENS), merged(TOKENS))


@pytest.mark.exhaustive
def test_on_a_mesh_adapters_equal_their_merge():
    """Gemma's router is a fused graph, unless it has an adapter."""
    base = drawn(tiny("gemma4", num_hidden_layers=1, layer_types=["full_attention"]))
    mesh = mesh_of(data=2, model=2, expert=2)
    model = trained(gw.lora.add(gw.replace(base, mesh=mesh), rank=2, names="*"))
    merged = gw.lora.merge(trained(gw.lora.add(base, rank=2, names="*")))
    assert_logits(model(TOKENS), merged(TOKENS))
    weights = (each.layers[0].mixer.out.weight[...] for each in (model, gw.lora.merge(model)))
    assert len({weight.sharding for weight in weights}) == 1


@pytest.mark.exhaustive
def test_a_policy_rounds_the_weight_and_not_its_adapter():
    base = drawn(tiny("llama", num_hidden_layers=1))
    policy = gw.Precision(weights={"*.qkv": "float8_e4m3fn"})
    model = trained(gw.lora.add(gw.replace(base, precision=policy), rank=2))
    rounded = gw.precision.round_weights(base, "float8_e4m3fn", "*.qkv")
    logits, sites = gw.capture(model, TOKENS, "*.qkv.input")
    assert list(sites) == ["layers.0.mixer.qkv.input"]
    assert_logits(logits, trained(gw.lora.add(rounded, rank=2))(TOKENS))


def test_dropout_keeps_the_mean_and_draws_anew_until_eval():
    model = trained(gw.lora.add(model_of("llama"), rank=2, names="*.out", dropout=0.25))
    adapter, x = model.layers[0].mixer.out.adapters[0], np.ones((4000, 32), "f")
    call = nnx.jit(lambda adapter: adapter(x))
    first, second = np.asarray(call(adapter)), np.asarray(call(adapter))
    exact = changes(model)["layers.0.mixer.out"]
    assert (first != second).any()
    np.testing.assert_allclose(first.mean(0), exact.sum(1), atol=2e-3)
    np.testing.assert_allclose(first.var(0), (exact**2).sum(1) / 3, rtol=0.1)
    model.eval()
    np.testing.assert_allclose(call(adapter)[0], exact.sum(1), atol=1e-6)


@pytest.mark.exhaustive
def test_generation_drops_nothing():
    model = trained(gw.lora.add(drawn(tiny("llama", num_hidden_layers=1)), rank=4, dropout=0.5))
    (tokens,) = gw.generate_tokens(model, [[1, 2, 3]], max_new_tokens=8, temperature=0, eos=())
    logits = gw.lora.merge(model)([[1, 2, 3, *tokens]])
    assert np.argmax(logits[0, 2:-1], axis=-1).tolist() == tokens


@pytest.mark.exhaustive
def test_an_adapted_model_lowers_for_a_tpu():
    base = gw.replace(drawn(tiny("granitemoe", num_hidden_layers=1), "bfloat16"), backend="tpu")
    traced = jax.jit(lambda model: model(TOKENS)).trace(gw.lora.add(base, rank=2, names="*"))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
