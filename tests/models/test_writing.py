"""Files for other tools. `tests/real_tools.py` has those tools open them."""

import json
import re

import gguf
import numpy as np
import pytest
from flax import nnx
from safetensors import deserialize
from safetensors.numpy import load_file

import gatework as gw
from gatework.checkpoints import splitting
from gatework.checkpoints.safetensors import writing
from tests.checkpoints import (
    CONVERTED,
    CONVERTED_NAMES,
    FIXTURES,
    NAMES,
    assert_same_bits,
    formats_of,
    letters_tokenizer,
    model_of,
    quick_for,
    tensors_of,
    values_of,
)
from tests.models.conftest import configured, drawn, tiny
from tests.models.test_sharding import mesh_of

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*(ssm_out|linear_value_head_dim|its maker also rounds)"
)

FORMATS = "safetensors", "mlx", "gguf"
TEXT_ONLY = [name for name in NAMES if "multimodal" not in name]
TEXT_ONLY += [f"variants/{name}" for name in ("gemma3", "mistral", "qwen2", "qwen3_moe")]
PUBLISHED = FIXTURES / "published"
AS_PUBLISHED = {
    **dict.fromkeys(("compressed4", "compressed8"), "safetensors"),
    **dict.fromkeys(("mxfp4", "nvfp4"), "mlx"),
}


def small(family="llama", **entries):
    return drawn(tiny(family, **{"num_hidden_layers": 1} | entries))


def gguf_tensors(folder):
    tensors = (x for file in folder.glob("*.gguf") for x in gguf.GGUFReader(file).tensors)
    return {x.name: gguf.dequantize(x.data, x.tensor_type) for x in tensors}


def contents(path):
    files = [path] if path.is_file() else path.glob("[!.]*")
    return {file.name: file.read_bytes() for file in files}


@pytest.mark.parametrize("name", quick_for(TEXT_ONLY, "llama_biased", "lfm2_moe"))
def test_tensors_are_those_that_transformers_wrote(tmp_path, name):
    gw.save(tmp_path, model_of(name), format="safetensors")
    ours, theirs = load_file(tmp_path / "model.safetensors"), tensors_of(name)
    if name == "qwen3_5_moe":  # its releases stack the experts, as we do, and the fixture does not
        ours, theirs = ({k: x[k] for k in x if ".experts." not in k} for x in (ours, theirs))
    np.testing.assert_equal(ours, theirs)
    assert_same_bits(gw.load(tmp_path)[0].layers, model_of(name).layers)


@pytest.mark.parametrize("name", quick_for(AS_PUBLISHED, "compressed4"))
def test_packed_tensors_are_those_that_their_maker_wrote(tmp_path, name):
    def stored(folder):
        found = deserialize((folder / "model.safetensors").read_bytes())
        return {key: (x["dtype"], x["shape"], bytes(x["data"])) for key, x in found}

    gw.save(tmp_path, gw.load(PUBLISHED / name)[0], format=AS_PUBLISHED[name])
    assert stored(tmp_path) == stored(PUBLISHED / name)
    assert_same_bits(gw.load(tmp_path)[0].layers, gw.load(PUBLISHED / name)[0].layers)


@pytest.mark.parametrize(
    ("source", "format", "kept_as"),
    [
        ("q4_0", "mlx", "affine4"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("q4_0", "safetensors", "affine4"),
                ("fp8", "safetensors", "fp8"),
                ("compressed_fp8_tiles", "safetensors", "fp8"),
                ("gptq3", "safetensors", "affine4"),
                ("awq", "safetensors", "affine4"),
                ("awq", "mlx", "affine4"),
                ("gptq4_experts", "mlx", "affine4"),
                ("compressed8", "gguf", "q8_0"),
            ]
        ),
    ],
)
def test_a_weight_moves_to_a_format_that_has_its_values(tmp_path, source, format, kept_as):
    if (PUBLISHED / source).exists():
        model = gw.load(PUBLISHED / source, dtype="float32")[0]
    else:
        model = gw.quantize(small(), {"*.down.weight": source})
    gw.save(tmp_path / "model.gguf", model, format=format)
    again = gw.load(tmp_path / "model.gguf", dtype="float32")[0]
    assert {each for parts in formats_of(again).values() for each in parts} == {kept_as, "float32"}
    np.testing.assert_equal(values_of(again), values_of(model))


@pytest.mark.exhaustive
def test_experts_are_stacked_beside_packed_weights(tmp_path):
    """transformers fails on a dense tensor for each expert there."""
    model = gw.quantize(small("qwen3-moe"), {"*.qkv.weight": "q8_0"})
    gw.save(tmp_path, model, format="safetensors")
    names = [name for name in load_file(tmp_path / "model.safetensors") if ".experts." in name]
    assert {name.split(".experts.")[1] for name in names} == {"gate_up_proj", "down_proj"}
    np.testing.assert_equal(values_of(gw.load(tmp_path)[0]), values_of(model))


@pytest.mark.exhaustive
def test_mxfp4_is_gguf_s_own(tmp_path):
    model = gw.quantize(small(), {"*.down.weight": "mxfp4"})
    gw.save(tmp_path / "model.gguf", model, format="gguf")
    [stored] = (x for x in gguf.GGUFReader(tmp_path / "model.gguf").tensors if "down" in x.name)
    assert stored.tensor_type.name == "MXFP4"
    values = gguf.dequantize(stored.data, stored.tensor_type)
    np.testing.assert_array_equal(values, values_of(model)["layers.0.ffn.down.weight"])


@pytest.mark.parametrize("name", quick_for(CONVERTED_NAMES, "llama"))
def test_a_folder_of_mlx_lm_keeps_its_bits(tmp_path, name):
    model = model_of(f"converted/{name}/mlx")
    gw.save(tmp_path, model, format="mlx")
    assert_same_bits(gw.load(tmp_path)[0].layers, model.layers)
    if name == "llama":
        theirs = tensors_of("converted/llama/mlx")
        np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), theirs)


@pytest.mark.parametrize("name", quick_for(CONVERTED_NAMES, "llama"))
def test_a_gguf_file_is_what_the_converter_wrote(tmp_path, name):
    model, tokenizer = gw.load(CONVERTED / name, dtype="float32")
    gw.save(tmp_path / "model.gguf", model, tokenizer, format="gguf")
    ours, theirs = gguf_tensors(tmp_path), gguf_tensors(CONVERTED / name)
    fused = {key for key in theirs.keys() - ours.keys() if re.search("qkv|gate_up", key)}
    for key in ours.keys() & theirs.keys() if fused else ours:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-6, err_msg=key, strict=True)
    again, words = gw.load(tmp_path, dtype="float32")
    if fused:  # by an option of the converter
        np.testing.assert_equal(values_of(again), values_of(model))
    assert formats_of(again) == formats_of(model)
    assert again.generation_config == model.generation_config
    assert (words.get_vocab(), words.chat_template) == (
        tokenizer.get_vocab(),
        tokenizer.chat_template,
    )


@pytest.mark.parametrize("format", FORMATS)
def test_the_tokenizer_and_settings_come_back(tmp_path, format):
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 7, "eos_token_id": [66, 3]}
    model, tokenizer = configured(small(eos_token_id=None), **settings), letters_tokenizer()
    gw.save(tmp_path / "new" / "model.gguf", model, tokenizer, format=format)
    again, words = gw.load(tmp_path / "new" / "model.gguf")
    assert_same_bits(again.layers, model.layers)
    found = dict(again.generation_config)
    assert sorted(found.pop("eos_token_id")) == sorted(settings.pop("eos_token_id"))
    assert found == settings
    chat = [{"role": "user", "content": "he was 42"}]
    assert words.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)


def test_shards_have_an_index_and_go_with_their_checkpoint(tmp_path, monkeypatch):
    model = small()
    with monkeypatch.context() as patch:
        patch.setattr(writing, "_SHARD_BYTES", 100_000)
        gw.save(tmp_path, model, format="safetensors")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in tmp_path.glob("*.safetensors")}
    assert len(shards) > 2
    assert index["weight_map"] == {key: name for name in shards for key in shards[name]}
    assert_same_bits(gw.load(tmp_path)[0].layers, model.layers)
    gw.save(tmp_path, model, format="safetensors")
    assert contents(tmp_path).keys() == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, monkeypatch, format):
    path = tmp_path / "model.gguf"
    gw.save(path, small(), format=format)
    before = contents(path)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(splitting, "_dense", full)
    with pytest.raises(OSError, match="No space left"):
        gw.save(path, small("qwen3"), format=format)
    assert contents(path) == before
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize("format", FORMATS)
def test_another_file_is_never_replaced(tmp_path, format):
    (tmp_path / "notes.txt").write_text("mine")
    for path in tmp_path, tmp_path / "notes.txt":
        with pytest.raises(FileExistsError, match="save: "):
            gw.save(path, small(), format=format)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("format", "packed"),
    [
        ("safetensors", "affine4"),
        ("gguf", "affine4"),
        pytest.param("mlx", "nvfp4", marks=pytest.mark.exhaustive),
    ],
)
def test_values_change_only_when_asked(tmp_path, format, packed):
    model, path = gw.quantize(small(), {"*.down.weight": packed}), tmp_path / "model.gguf"
    with pytest.raises(ValueError, match=rf"down.weight \({packed}\).*dequantize=True"):
        gw.save(path, model, format=format)
    assert not path.exists()
    gw.save(path, model, format=format, dequantize=True)
    np.testing.assert_equal(values_of(gw.load(path)[0]), values_of(model))


@pytest.mark.parametrize(
    ("format", "family", "entries", "word"),
    [
        ("gguf", "mistral", {"sliding_window": 8}, "window"),
        ("gguf", "llama", {"hidden_act": "gelu_pytorch_tanh"}, "geglu"),
        ("mlx", "llama", {"hidden_act": "gelu_pytorch_tanh"}, "geglu"),
        ("mlx", "qwen3", {"attention_bias": True}, "bias"),
    ],
)
def test_an_option_that_the_tool_would_ignore_is_refused(tmp_path, format, family, entries, word):
    with pytest.raises(ValueError, match=f"cannot describe this model to .*{word}"):
        gw.save(tmp_path / "model", small(family, **entries), format=format)
    assert not contents(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_that_is_more_than_its_weights_is_refused(tmp_path, format):
    model, edited = small(), small()
    edited.layers[0].ffn.down = nnx.Linear(
        *model.layers[0].ffn.down.weight.shape[::-1], rngs=nnx.Rngs(0)
    )
    changed = {
        "adapters": gw.lora.add(model, rank=2),
        "precision policy": gw.replace(model, precision=gw.Precision(weights={"*": "q8_0"})),
        "nnx.Linear at layers.0.ffn.down": edited,
    }
    for word, each in changed.items():
        with pytest.raises((ValueError, TypeError), match=word):
            gw.save(tmp_path / "model", each, format=format)
    assert not contents(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", FORMATS)
def test_a_mesh_leaves_no_trace(tmp_path, format):
    model = gw.quantize(small("granitemoe"), {"*.qkv.weight": "q8_0"})
    spread = gw.replace(model, mesh=mesh_of(data=2, model=2, expert=2))
    for name, each in ("one", model), ("spread", spread):
        gw.save(tmp_path / name / "model.gguf", each, format=format)
    assert contents(tmp_path / "spread" / "model.gguf") == contents(tmp_path / "one" / "model.gguf")
