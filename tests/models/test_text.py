"""One model gives the same ids and the same text from every format."""

import json
import shutil
import warnings

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import gatework as gw
from gatework.checkpoints import tokenizer as files
from gatework.checkpoints.gguf import vocabulary
from tests.checkpoints import FIXTURES
from tests.models.conftest import BOS, EOS, drawn

CHAT = [{"role": "user", "content": "a"}]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0a1b\nsize 2507\n"
MARKS = [
    *("<|channel>", "<channel|>", "<|tool_call>", '<|"|>', "<|tool_call|>", "<|tool_call_start|>"),
    *("<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>"),
]
CONTROLS = ["<s>", "<|im_end|>", "<|turn>", "<|start_of_role|>", "<pad>"]
MERGES = [("Ċ", "Ċ"), ("Ġ", "o"), ("l", "d"), ("Ġo", "ld"), ("a", "â")]


def byte_level():
    """Splits digits first, as SmolLM2 does."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in MERGES]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, MERGES))
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    core.add_special_tokens(CONTROLS + MARKS)
    core.add_tokens(["<|fim_prefix|>"])
    return core


def sentencepiece():
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁old", "▁maps"]
    core = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    core.add_special_tokens(CONTROLS + MARKS)
    return core


def read(folder):
    return files.read(folder, [path.name for path in folder.iterdir()])


def written(folder, core, model_type="llama", **settings):
    core.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<|im_end|>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def from_gguf(core, kind, **stated):
    """llama.cpp's converter makes most added tokens controls (3), and some user-defined (4)."""
    tokens, added = sorted(core.get_vocab(), key=core.token_to_id), core.get_added_tokens_decoder()
    types = [4 if t in MARKS[:4] else 3 if n in added else 1 for n, t in enumerate(tokens)]
    stated |= {"model": kind, "pre": "smollm", "tokens": [*tokens, "[PAD]"]}
    stated |= {"token_type": [*types, 5], "scores": [0.0] * (len(tokens) + 1)}
    stated |= {"merges": [" ".join(pair) for pair in MERGES] if kind == "gpt2" else []}
    stated |= {"bos_token_id": tokens.index("<s>"), "eos_token_id": tokens.index("<|im_end|>")}
    return vocabulary.tokenizer({f"tokenizer.ggml.{k}": v for k, v in stated.items()}, "m.gguf")


@pytest.fixture(scope="module")
def model():
    return drawn(gw.models.PRESETS["tiny-llama"] | {"vocab_size": 300})


@pytest.fixture(scope="module", params=["tokenizer.json", "gguf"])
def kinds(request, tmp_path_factory):
    cores = {"gpt2": byte_level(), "llama": sentencepiece()}
    if request.param == "gguf":
        return {kind: from_gguf(core, kind) for kind, core in cores.items()}
    return {k: read(written(tmp_path_factory.mktemp(k), core)) for k, core in cores.items()}


@pytest.fixture
def say(model, script):
    """The result, if the model writes these tokens."""

    def say(tokenizer, tokens, prompt="a", **options):
        script([t if isinstance(t, int) else tokenizer.get_vocab()[t] for t in tokens])
        result = gw.generate(model, tokenizer, prompt, **options)
        assert "".join(gw.stream(model, tokenizer, prompt, **options)) == result.text
        return result

    return say


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_ids_are_those_of_tokenizer_json_whatever_class_is_named(tmp_path, make, named):
    core, text = make(), " Steps:\n\n1. Mix<|turn>an old  2"
    tokenizer = read(written(tmp_path, core, tokenizer_class=named))
    tokenizer.save_pretrained(tmp_path / "saved")
    with warnings.catch_warnings(action="error"):
        again = read(tmp_path / "saved")
    assert tokenizer.encode(text) == again.encode(text) == core.encode(text).ids


def test_a_save_that_may_have_lost_its_splitting_says_so(tmp_path):
    from transformers import AutoTokenizer

    written(tmp_path, byte_level(), tokenizer_class="GPT2Tokenizer")
    AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    with pytest.warns(UserWarning, match=r"GPT2Tokenizer.*Save again"):
        read(tmp_path / "saved")


def test_gemma_gets_one_bos_from_every_format(tmp_path, model, script):
    core = sentencepiece()
    core.normalizer = normalizers.Replace(" ", "▁")
    settings = {"add_bos_token": False, "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    tokenizer = read(written(tmp_path, core, "gemma4", **settings))
    tokenizer.save_pretrained(tmp_path / "saved")
    wanted = [core.token_to_id("<s>"), core.token_to_id("a")]
    for each in tokenizer, read(tmp_path / "saved"), from_gguf(core, "gemma4", add_bos_token=False):
        assert each.encode("a") == wanted
    prompts = script([0], [0], [0])
    gw.generate(model, tokenizer, ["a", "<s>a", CHAT])
    assert prompts == [wanted] * 3


def test_what_only_the_configs_say_of_bos_and_eos(tmp_path):
    core = byte_level()
    with pytest.warns(UserWarning, match=r"sets add_bos_token, but tokenizer\.json adds no"):
        assert read(written(tmp_path, core, add_bos_token=True)).encode("a") == core.encode("a").ids
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": core.token_to_id("<pad>")}))
    assert read(tmp_path).eos_token == "<pad>"


def test_text_continues_its_prompt(kinds, say):
    for tokenizer, old in (kinds["llama"], "▁old"), (kinds["gpt2"], "Ġold"):
        assert say(tokenizer, [old, "<pad>", old]).text == " old old"
        assert say(tokenizer, [old], "a<|turn>").text == " old"
        result = say(tokenizer, [old, old], stop=" old")
        assert (result.text, result.finish_reason, len(result.tokens)) == ("", "stop", 1)
    assert say(kinds["llama"], ["▁old", "▁maps"], "<s>").text == "old maps"  # no text came before


@pytest.mark.parametrize("data", [b"a\xe2\x82\xac\xf0\x9f", b"\xffa\xe2\x82 \xef\xbf\xbd\xc2\xad"])
def test_a_broken_character_spoils_no_other(kinds, say, data):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    wanted = data.decode(errors="replace")
    assert say(kinds["llama"], data).text == wanted
    assert say(kinds["llama"], [*data, "<|im_end|>"]).text == wanted
    assert say(kinds["gpt2"], [bytes_to_unicode()[byte] for byte in data]).text == wanted


def test_marks_of_reasoning_and_tools_are_kept_and_other_controls_are_not(kinds, say):
    for tokenizer in kinds.values():
        assert say(tokenizer, ["a", *CONTROLS, *MARKS], eos=()).text == "a" + "".join(MARKS)
    padding = byte_level().get_vocab_size()
    assert say(kinds["gpt2"], ["<|fim_prefix|>", padding, "a"]).text == "a"


@pytest.mark.parametrize(
    ("options", "text", "count"),
    [
        ({"stop": "<|im_end|>", "eos": ()}, "aa", 4),
        ({"stop": "a<|im_end|>"}, "a", 4),
        ({"stop": "<pad>a"}, "a", 3),
        ({"stop": "aa"}, "", 3),
        ({"stop": "<|im_end|><think>", "eos": ()}, "aa", 5),
        ({"stop": "a<pad>b", "eos": ()}, "aa<think>a", 6),
        ({"eos": "<pad>"}, "a", 2),
        ({"eos": ["<think>", 0]}, "aa", 5),
    ],
)
def test_stops_are_matched_before_tokens_are_hidden(kinds, say, options, text, count):
    for tokenizer in kinds.values():
        result = say(tokenizer, ["a", "<pad>", "a", "<|im_end|>", "<think>", "a"], **options)
        assert (result.text, len(result.tokens)) == (text, count)
        assert result.finish_reason == ("length" if count == 6 else "stop")


def test_an_end_that_is_no_token_is_refused(model, tokenizer):
    with pytest.raises(ValueError, match=r"eos='END' is not a token.*stop"):
        gw.generate(model, tokenizer, "a", eos="END")
    with pytest.raises(TypeError, match=r"eos='</s>' is text.*pass its id"):
        gw.generate_tokens(model, [[1]], eos="</s>")


def test_chats_are_continued_and_their_parts_joined(model, tokenizer, script):
    prompts = script([EOS])
    parts = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]
    chat = [*CHAT, {"role": "assistant", "content": parts}]
    gw.generate(model, tokenizer, chat)
    gw.generate(model, tokenizer, chat, chat_options={"continue_final_message": True})
    gw.generate(model, tokenizer, [{"role": "tool", "content": [1, 2]}])
    assert prompts == [[BOS, *b"abc>"], [BOS, *b"abc"], [BOS, *b"[1, 2]>"]]
    parts.append({"type": "image_url", "image_url": {"url": "cat.png"}})
    with pytest.raises(ValueError, match=r"type 'image_url'.*text only"):
        gw.generate(model, tokenizer, chat)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("chat_template.jinja", POINTER, "is a Git LFS pointer"),
        ("tokenizer.json", POINTER, "is a Git LFS pointer"),
        ("tokenizer_config.json", POINTER, "is a Git LFS pointer"),
        ("chat_template.jinja", b"", "is empty"),
        ("chat_template.jinja", "{{ 1 }}".encode("utf-16"), "is not UTF-8"),
        ("chat_template.jinja", "{{ 1 }}".encode("utf-16-le"), "is not UTF-8"),
        ("chat_template.jinja", b"{% for m in messages %}{{ m.con", "is damaged or cut short"),
        ("chat_template.jinja", b"{{ raise_exception('No users') }}", "does not take.*No users"),
        ("chat_template.jinja", b"{{ 1 // 0 }}", "does not take.*ZeroDivisionError"),
        ("chat_template.jinja", b"{% set a = 1 %}", "gives no text"),
        ("tokenizer_config.json", b'{"chat_template": "{% if"}', "is damaged or cut short"),
        ("tokenizer_config.json", b'{"bos_token": 5}', "does not give a tokenizer"),
    ],
)
def test_a_bad_file_is_named(tmp_path, model, name, data, message):
    (written(tmp_path, byte_level()) / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        gw.generate(model, read(tmp_path), CHAT)


def test_merges_must_be_whole_where_they_are_used(tmp_path):
    core = byte_level()
    core.model.save(str(written(tmp_path, core, tokenizer_class="GPT2Tokenizer")))
    merges = tmp_path / "merges.txt"
    whole = merges.read_text("utf-8")
    merges.write_bytes(POINTER)
    assert read(tmp_path).tokenize("a old") == ["a", "Ġold"]
    (tmp_path / "tokenizer.json").unlink()
    for data in POINTER, b"", b"#version: 0.2\n", whole.encode()[:-12]:
        merges.write_bytes(data)
        with pytest.raises(
            ValueError, match=r"merges\.txt (is a Git LFS|is empty|lacks the merges)"
        ):
            read(tmp_path)
    merges.write_text(whole, "utf-8-sig", newline="\r\n")
    assert read(tmp_path).tokenize("a old") == ["a", "Ġold"]


def test_load_gives_this_tokenizer(tmp_path):
    core = byte_level()
    shutil.copytree(FIXTURES / "llama", written(tmp_path, core), dirs_exist_ok=True)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert gw.load(tmp_path)[1].tokenize("\n\n1") == ["ĊĊ", "1"]
