"""Files that llama.cpp's converter wrote, and edited copies of them."""

import functools
import json
import shutil
import struct
import sys
import unicodedata
import warnings

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import gatework as gw
from gatework.checkpoints import slabs
from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.gguf import layouts
from gatework.checkpoints.joining import dequantized
from gatework.checkpoints.matching import Tensor
from tests.checkpoints import (
    APPLE_DOUBLE,
    CONVERTED,
    CONVERTED_NAMES,
    assert_logits,
    assert_same_bits,
    converted_logits,
    formats_of,
    peak_growth,
    quick_for,
    write_gguf,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*ssm_out")

LLAMA = CONVERTED / "llama" / "model.gguf"
CHAT = [{"role": "user", "content": "it's here"}]


@functools.cache
def loaded(name):
    return gw.load(CONVERTED / name, dtype="float32")


@functools.cache
def contents(name):
    reader = gguf.GGUFReader(CONVERTED / name / "model.gguf")
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}
    return {key: field.contents() for key, field in fields.items()}, tensors


def values_of(name, tensor):
    return gguf.dequantize(*contents(name)[1][tensor])


def rewritten(folder, name, keys=None, tensors=None, kind=None):
    """A copy with other keys and tensors, where None removes one. `kind` replaces Q8_0."""
    metadata, stored = contents(name)
    stored = {tensor: entry for tensor, entry in (stored | (tensors or {})).items() if entry}
    for tensor, entry in stored.items():
        if kind is not None and entry[1] == Type.Q8_0:
            stored[tensor] = gguf.quantize(gguf.dequantize(*entry), kind), kind
    return write_gguf(folder / "edited.gguf", metadata | (keys or {}), stored)


@pytest.mark.parametrize("name", quick_for(CONVERTED_NAMES, "llama", "qwen3_5_moe"))
def test_logits_are_those_of_transformers(name):
    if name == "qwen3_5":  # value heads of 16, so a Q8_0 block of its output holds two
        with pytest.warns(UserWarning, match=r"dequantized: blk\.0\.ssm_out\.weight\."):
            model, _ = gw.load(CONVERTED / name, dtype="float32")
    else:
        model, _ = loaded(name)
    tokens, logits = converted_logits(name, "transformers")
    assert_logits(model(tokens)[..., :32], logits)
    formats = formats_of(model)
    assert formats["embed.weight"] == formats["layers.1.mixer.qkv.weight"] == ["q8_0"]


@pytest.mark.parametrize("name", CONVERTED_NAMES)
def test_tokens_are_those_of_llama_cpp(name):
    _, tokenizer = loaded(name)
    for text, ids in json.loads((CONVERTED / name / "tokens.json").read_text()).items():
        assert tokenizer.encode(text) == ids
        if "<s>" not in text:
            assert tokenizer.decode(ids, skip_special_tokens=True) == text
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "<s>it's here<|im_end|><think>"
    ends = tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    if name == "qwen2":  # whose tokenizer class added this one before the conversion
        ends.append(tokenizer.convert_tokens_to_ids("<|endoftext|>"))
    assert loaded(name)[0].generation_config["eos_token_id"] == ends


def test_qwen_composes_accents_as_its_own_tokenizer_does(tmp_path):
    _, tokenizer = gw.load(rewritten(tmp_path, "qwen3", {"tokenizer.ggml.normalizer.nfc": None}))
    assert tokenizer.encode(unicodedata.normalize("NFD", "naïve")) == tokenizer.encode("naïve")


def test_q8_0_bytes_are_kept_and_value_heads_are_regrouped():
    """With 2 key heads and 6 value heads, the file's slots hold heads 0, 3, 1, 4, 2 and 5."""
    mixer, stored = loaded("qwen3_5_moe")[0].layers[0].mixer, contents("qwen3_5_moe")[1]
    slots = [0, 3, 1, 4, 2, 5]
    np.testing.assert_array_equal(
        mixer.dt_bias[...][np.array(slots)], stored["blk.0.ssm_dt.bias"][0]
    )
    blocks = np.asarray(mixer.out.weight.get_value().to_q8_0()).reshape(64, 6, 34)
    np.testing.assert_array_equal(
        blocks[:, slots].reshape(64, -1), stored["blk.0.ssm_out.weight"][0]
    )


@pytest.mark.parametrize(
    ("kind", "dtype"), [(Type.F32, "float32"), (Type.F16, "float16"), (Type.BF16, "bfloat16")]
)
def test_floats_are_kept(tmp_path, kind, dtype):
    model, _ = gw.load(rewritten(tmp_path, "llama", kind=kind))
    assert {each for parts in formats_of(model).values() for each in parts} == {dtype}
    reference = loaded("llama")[0].layers[1].mixer.qkv.weight.get_value().dequantize()
    np.testing.assert_array_equal(
        model.layers[1].mixer.qkv.weight[...], np.asarray(reference).astype(dtype)
    )


def test_other_types_are_dequantized_with_one_warning(tmp_path):
    up = values_of("llama", "blk.0.ffn_up.weight")
    kinds = Type.MXFP4, Type.Q5_1
    tensors = {f"blk.{n}.ffn_up.weight": (gguf.quantize(up, k), k) for n, k in enumerate(kinds)}
    with pytest.warns(UserWarning, match="dequantized: MXFP4 tensors\\.") as caught:
        model, _ = gw.load(rewritten(tmp_path, "llama", tensors=tensors))
    assert formats_of(model)["layers.1.ffn.gate_up.weight"] == ["q8_0", "q5_1"]
    assert [warning.filename for warning in caught] == [__file__]
    gate, up = model.layers[0].ffn.gate_up.weight.get_value()
    assert (gate.format, model.dtype) == ("q8_0", "bfloat16")
    reference = gguf.dequantize(*tensors["blk.0.ffn_up.weight"])
    np.testing.assert_array_equal(up, reference.astype("bfloat16"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("format", "kept"), [("q4_k", "affine4"), ("q6_k", None)])
def test_columns_that_move_within_a_block_keep_their_values(format, kept):
    """Qwen3.5's converter reorders heads of 128 columns."""
    weight = gw.quantize(np.random.default_rng(0).standard_normal((3, 256), np.float32), format)
    packed = Packed.of(weight)
    tensors = {"out": Tensor("out", weight.shape, "F32", lambda: packed, packed.scheme)}
    layouts._Edits(tensors, "").change("out", lambda x: np.roll(x, x.shape[1] // 2, 1), run=128)
    assert (tensors["out"].scheme and tensors["out"].scheme.format) == kept
    theirs = gguf.dequantize(np.asarray(packed.arrays[0]), Type[format.upper()])
    np.testing.assert_array_equal(dequantized(tensors["out"]).read(), np.roll(theirs, 128, 1))


@pytest.mark.parametrize("kind", [Type.MXFP4, Type.Q4_0, Type.BF16])
def test_large_tensors_are_read_in_slabs(tmp_path, monkeypatch, kind):
    path = rewritten(tmp_path, "llama", kind=kind)
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 1920)
    with warnings.catch_warnings(action="ignore"):  # that MXFP4 is dequantized
        model, _ = gw.load(path, dtype="float32")
    for module, name in (model.embed, "token_embd"), (model.layers[1].ffn.down, "blk.1.ffn_down"):
        weight = module.weight.get_value()
        values = weight.dequantize() if kind == Type.Q4_0 else weight
        np.testing.assert_array_equal(values, stored[f"{name}.weight"])


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("kind", "quantize", "kept_bits"),
    [(Type.MXFP4, None, 16), (Type.Q4_0, "q8_0", 8.5), (Type.Q8_0, None, 8.5)],
)
def test_a_large_table_peaks_near_what_is_kept(tmp_path, kind, quantize, kept_bits):
    rows = np.tile(gguf.quantize(values_of("llama", "token_embd.weight"), kind), (5000, 1))
    path = rewritten(tmp_path, "llama", tensors={"token_embd.weight": (rows, kind)})
    kept = len(rows) * 64 * kept_bits / 8
    # Slabs, the compiler and the allocator's slack get 1 byte for each weight.
    assert peak_growth(path, quantize=quantize) < kept + len(rows) * 64


@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("m-Q4_0.gguf", [f"{kind}-m-Q8_0.gguf" for kind in ("dflash", "dspark", "eagle3", "mtp")]),
        ("m-Q4_0.gguf", ["m-DFlash-Q8_0.gguf", "m-mtp-Q8_0.gguf", "MTP/m-Q8_0.gguf"]),
        ("m-MTP-Q8_0.gguf", ["m-Q4_0.gguf"]),
        ("m-mtp-Q4_0.gguf", ["mmproj-F16.gguf"]),
        ("m.gguf", ["._m.gguf", "__MACOSX/._m.gguf"]),
    ],
)
def test_the_model_is_chosen_from_among_its_companions(tmp_path, model, others):
    for name in others:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(APPLE_DOUBLE)
    shutil.copy(LLAMA, tmp_path / model)
    assert gw.load(tmp_path)[0].config["model_type"] == "llama"


def test_a_draft_is_loaded_only_by_name(tmp_path):
    draft = shutil.copy(LLAMA, tmp_path / "dflash-m-Q8_0.gguf")
    with pytest.raises(FileNotFoundError, match=r"dflash-m-Q8_0\.gguf are drafts"):
        gw.load(tmp_path)
    assert gw.load(draft)[0].config["model_type"] == "llama"


def test_quantize_converts_as_it_loads(tmp_path):
    path, formats = rewritten(tmp_path, "llama", kind=Type.F32), {"*": "q8_0"}
    assert_same_bits(gw.load(path, quantize=formats)[0].layers, loaded("llama")[0].layers)
    formats = {"*.qkv": "affine4"}
    model, _ = gw.load(LLAMA, dtype="float32", quantize=formats)
    assert_same_bits(model, gw.quantize(loaded("llama")[0], formats))


@pytest.mark.parametrize("name", ["llama", "gemma4_e"])
def test_it_is_saved_with_its_tokenizer_and_rope(tmp_path, name):
    gw.save(tmp_path, *loaded(name))
    model, tokenizer = gw.load(tmp_path)
    assert_same_bits(model, loaded(name)[0])
    for text, ids in json.loads((CONVERTED / name / "tokens.json").read_text()).items():
        assert tokenizer.encode(text) == ids


def test_draft_layers_and_an_older_converters_keys(tmp_path):
    keys = {
        "qwen35moe.block_count": 3,
        "qwen35moe.nextn_predict_layers": 1,
        "qwen35moe.attention.recurrent_layers": None,
    }
    tensors = dict.fromkeys(
        ("blk.2.nextn.enorm.weight", "blk.2.attn_norm.weight"), (np.ones(64, "f"), Type.F32)
    )
    model, _ = gw.load(rewritten(tmp_path, "qwen3_5_moe", keys, tensors), dtype="float32")
    assert_same_bits(model.layers, loaded("qwen3_5_moe")[0].layers)


def test_sampling_defaults_and_named_templates(tmp_path):
    keys = {
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.1,
        "general.sampling.mirostat": 2,
        "general.sampling.novelty": "high",
        "tokenizer.ggml.suppress_tokens": [7, 9],
        "tokenizer.chat_template.tool_use": "tools",
    }
    model, tokenizer = gw.load(rewritten(tmp_path, "llama", keys))
    assert model.generation_config == dict(loaded("llama")[0].generation_config) | {
        "do_sample": True,
        "temperature": 0.7,
        "top_k": 20,
        "repetition_penalty": 1.1,
        "mirostat": 2,
        "novelty": "high",
        "suppress_tokens": [7, 9],
    }
    assert not loaded("llama")[0].generation_config["do_sample"]
    assert tokenizer.apply_chat_template(CHAT, tokenize=False).startswith("<s>")
    assert tokenizer.apply_chat_template(CHAT, chat_template="tool_use", tokenize=False) == "tools"


def test_what_is_not_known_is_said(tmp_path):
    keys = {"tokenizer.ggml.pre": "future", "llama.novelty\x1b": 3}
    with warnings.catch_warnings(record=True, action="always") as caught:
        _, tokenizer = gw.load(rewritten(tmp_path, "llama", keys))
    first, second = (str(warning.message) for warning in caught)
    assert tokenizer is None and r"novelty\x1b" in first and "'future'" in second
    assert gw.load(rewritten(tmp_path, "llama", {"tokenizer.ggml.model": "no_vocab"}))[1] is None


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "bert"}, {}, "architecture='bert' is not supported.*qwen35"),
        ({"general.type": "adapter"}, {}, r"edited\.gguf is an adapter"),
        ({"llama.attention.causal": False}, {}, r"edited\.gguf: llama\.attention\.causal=False"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.expert_count": 8}, {}, "expert_count is not supported"),
        ({"prism.hadamard.version": 1}, {}, "hadamard"),
        ({"llama.context_length": None}, {}, r"llama\.context_length=None"),
        ({"llama.block_count": 2**30}, {}, "is impossible"),
        ({"llama.feed_forward_length": 2**30}, {}, r"blk\.0\.ffn_gate\.weight has shape"),
        ({"llama.attention.head_count_kv": [2]}, {}, "an integer for each layer"),
        ({"tokenizer.ggml.merges": ["not-a token"]}, {}, r"edited\.gguf is damaged"),
        ({}, {"blk.1.attn_v.weight": None}, r"blk\.1\.attn_v\.weight is missing"),
        ({}, {"token_embd.weight": None}, r"token_embd\.weight is missing"),
        ({}, {"extra\x1b": (np.ones(3, "f"), Type.F32)}, r"extra\\x1b is unexpected"),
        ({}, {"output_norm.weight": (np.ones(64, "i"), Type.I32)}, "cannot read.*I32"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, keys, tensors, message):
    with pytest.raises(ValueError, match=message):
        gw.load(rewritten(tmp_path, "llama", keys, tensors))


def test_damaged_files(tmp_path):
    data, path, huge = LLAMA.read_bytes(), tmp_path / "damaged.gguf", struct.pack("<Q", 2**60)

    def replaced(marker, skipped, new):
        start = data.index(marker) + len(marker) + skipped
        return data[:start] + new + data[start + len(new) :]

    for damaged, message in [
        (b"", "runs past the end"),
        (data[:5000], "not a whole GGUF"),
        (data[:-40], "does not hold"),
        (b"PK" + data, "does not start as one"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (replaced(b"GGUF", 0, struct.pack(">I", 3)), "little-endian"),
        (replaced(b"GGUF", 4, huge), f"declares {2**60} items"),
        (replaced(b"tokenizer.ggml.tokens", 8, huge), f"declares {2**60} items"),
        (replaced(b"general.architecture", 4, huge), "runs past the end"),
        (replaced(b"token_embd.weight", 0, struct.pack("<I", 2**31)), "axes"),
        (replaced(b"token_embd.weight", 4, huge), r"does not hold token_embd\.weight"),
        (replaced(b"token_embd.weight", 20, struct.pack("<I", 999)), "cannot read"),
        (replaced(b"token_embd.weight", 24, huge), r"does not hold token_embd\.weight"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=rf"damaged\.gguf .*{message}"):
            gw.load(path)


def test_any_part_names_a_split_model_and_all_must_be_there(tmp_path):
    folder = shutil.copytree(CONVERTED / "granitemoe", tmp_path / "model")
    first, second, third = sorted(folder.glob("*.gguf"))
    assert_same_bits(gw.load(second, dtype="float32")[0], loaded("granitemoe")[0])
    third.unlink()
    with pytest.raises(FileNotFoundError, match=f"{third.name} is missing"):
        gw.load(folder)
    with pytest.raises(ValueError, match="not the part of a split model"):
        gw.load(first.rename(folder / "renamed.gguf"))
