import io
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import gatework as gw
from gatework.cli import app
from tests.checkpoints import FIXTURES, assert_logits, assert_same_bits, formats_of
from tests.models.conftest import BOS, EOS

TEXT = "Grüße\n\n你好, עולם 😀"


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def test_text_stays_apart_from_progress(folder, script):
    prompts = script(list("hé!".encode()))
    result = run("generate", folder, "q", "--system", "s", "--stop", "!")
    assert (result.exit_code, result.stdout, prompts) == (0, "hé\n", [[BOS, *b"sq>"]])
    assert "tokens/s" in result.stderr


def test_json(folder, script):
    script(list("hé".encode()))
    result = json.loads(run("generate", folder, "q", "--raw", "--json").stdout)
    wanted = {"text": "hé", "tokens": [104, 195, 169], "finish_reason": "length"}
    assert result.items() >= (wanted | {"prompt_tokens": 2}).items()


def test_json_lines_in_and_out(folder, script):
    prompts, file = script(*[b"abc", b"xyz"] * 4), folder / "prompts.jsonl"
    lines = [
        "a\u2028b",
        {"id": 7, "prompt": [1, 2], "max_new_tokens": 1, "seed": None},
        {"messages": [{"role": "user", "content": "c"}], "id": "é"},
        {"prompt": "d", "max_new_tokens": 0},
    ]
    text = "\n\n".join(json.dumps(line, ensure_ascii=False) for line in lines) + "\n"
    file.write_text(text, "utf-8-sig", newline="\r\n")
    result = run("generate", folder, "--jsonl", "-f", file, "-n", 2, "--max-new-tokens", 3)
    found = [(r.get("id"), r["text"]) for r in map(json.loads, result.stdout.splitlines())]
    texts = "abc", "xyz", "a", "x", "abc", "xyz", "", ""
    assert found == list(zip([None, None, 7, 7, "é", "é", None, None], texts, strict=True))
    assert prompts == [[BOS, *"a\u2028b>".encode()], [1, 2], [BOS, *b"c>"], [BOS, *b"d>"]]


def test_results_that_have_ended_are_written_before_a_failure(folder, script):
    script([97, EOS, 0], [97, 98, -1])
    result = run("generate", folder, "--jsonl", stdin='"a"\n"b"')
    assert (result.exit_code, json.loads(result.stdout)["text"]) == (1, "a")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plain text", "line 2 is not JSON"),
        ('{"prompt": "a", "score": NaN}', "line 2 is not JSON"),
        ('{"question": "a"}', 'line 2 needs one "prompt" or "messages"'),
        ('""', "and not empty"),
        ('{"prompt": "a", "top_k": 3}', "line 2 sets top_k, which all lines share"),
        ('{"prompt": "a", "text": "b"}', "its result would replace"),
        ('{"prompt": "a", "seed": 3}', "line 1 has no seed"),
    ],
)
def test_a_bad_line_is_named_before_loading(line, message):
    result = run("generate", "never-loaded", "--jsonl", stdin=f'"fine"\n{line}')
    assert (result.exit_code, result.stdout) == (1, "") and message in result.stderr


def test_a_chat_keeps_its_history_until_it_is_cleared(folder, script):
    prompts = script([*b"ok", EOS])
    result = run("chat", folder, "--system", "s", stdin="é\r\n\nb\n/clear\nc".encode("utf-8-sig"))
    assert (result.exit_code, result.stdout) == (0, "ok\n" * 3)
    assert prompts == [[BOS, *text.encode()] for text in ("sé>", "séokb>", "sc>")]


@pytest.mark.exhaustive
def test_a_chat_does_not_prefill_its_history_again(folder):
    result = run("chat", folder, "--max-new-tokens", 2, "--logit-bias", "97=999", stdin="abc\nd")
    assert result.stdout == "aa\naa\n" and "8 prompt tokens (4 cached)" in result.stderr


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        f"{TEXT}\n".encode(),
        f"{TEXT}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
    ],
)
def test_a_prompt_is_the_same_from_everywhere(folder, script, saved):
    prompts, file = script([97]), folder / "prompt.txt"
    file.write_bytes(saved)
    for source in [TEXT], ["--file", file], [], ["-"], ["-f", "-"]:
        assert run("generate", folder, "--raw", *source, stdin=saved).stdout == "a\n"
    assert prompts == [[BOS, *TEXT.encode()]] * 5


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_refused_by_name(tmp_path, encoding):
    (file := tmp_path / "prompt.txt").write_text("déjà vu", encoding)
    result = run("generate", "never-loaded", "--file", file)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr == f"gatework: {file} is not UTF-8 text. Save it as UTF-8.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "q", "--top-p", "7"], "top_p=7"),
        (["generate", "q", "--quantize", "int4"], "int4"),
        (["generate", "q", "--file", "prompt.txt"], "given twice"),
        (["generate", "--file", "absent.txt"], "absent.txt"),
        (["generate"], "standard input is empty"),
        (["generate", "q", "--raw", "--system", "s"], "--raw"),
        (["compare"], "nothing to compare"),
        (["generate", "q", "--logprobs", "2"], "needs --json"),
        (["generate", "q", "-n", "2"], "-n needs --json"),
        (["generate", "q", "--logit-bias", "the"], "as in 42=-1.5"),
        (["generate", "q", "--repetition-penalty", "0"], "repetition_penalty=0"),
        (["compare", "--dtype", "float16", "--plot", "errors.txt"], "no kind of picture"),
    ],
)
def test_errors_are_one_message(folder, arguments, message):
    result = run(arguments[0], folder, *arguments[1:])
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.rpartition("gatework: ")[2]


@pytest.mark.exhaustive
def test_convert_and_compare(folder, tmp_path_factory):
    saved = tmp_path_factory.mktemp("saved") / "small"
    assert run("convert", folder, saved, "--quantize", "q8_0").exit_code == 0
    small, tokenizer = gw.load(saved)
    assert_same_bits(small, gw.quantize(gw.load(folder)[0], "q8_0"))

    options = "--text", TEXT, "--max-tokens", 16, "--json"
    picture = saved.parent / "errors.png"
    report = json.loads(run("compare", folder, saved, *options, "--plot", picture).stdout)
    assert report == json.loads(run("compare", folder, "--quantize", "q8_0", *options).stdout)
    assert picture.read_bytes().startswith(b"\x89PNG")
    tokens = [tokenizer.encode(TEXT)[:16]]
    p, q = (np.exp(np.float64(model(tokens))) for model in (gw.load(folder)[0], small))
    p, q = p / p.sum(-1, keepdims=True), q / q.sum(-1, keepdims=True)
    assert report["kl"] == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=0.02)


@pytest.mark.exhaustive
def test_flags_steer_the_step(folder):
    flags = "--logit-bias 97=900 --logit-bias 98=800 --logit-bias 99=999 --logit-bias 257=2000"
    flags += " --suppress-tokens 99 --min-new-tokens 3 --presence-penalty 90 --frequency-penalty 50"
    flags += " --repetition-penalty 1.01 --special-tokens --logprobs 2 --json --raw"
    result = json.loads(run("generate", folder, "q", *flags.split()).stdout)
    assert result["text"] == "aba</s>"
    logits = np.float64(gw.load(folder)[0]([[BOS, *b"qaba"]]))[0, 1:]
    wanted = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    np.testing.assert_allclose(result["logprobs"], wanted[range(4), result["tokens"]], atol=1e-4)
    assert result["top_tokens"] == np.argsort(-wanted)[:, :2].tolist()


def test_compare_refuses_other_token_ids(folder, tmp_path_factory):
    other = shutil.copytree(folder, tmp_path_factory.mktemp("other"), dirs_exist_ok=True)
    entries = json.loads((other / "tokenizer.json").read_text())
    entries["model"]["vocab"] |= {"<0x01>": 2, "<0x02>": 1}  # neither is in the text
    (other / "tokenizer.json").write_text(json.dumps(entries))
    result = run("compare", folder, other, "--text", "ab")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "different token ids (id 1 is '<0x01>' in one and '<0x02>'" in result.stderr


def test_a_plot_that_fails_leaves_the_earlier_one(folder, monkeypatch):
    class Report:
        def plot(self):
            return self

        def savefig(self, file, **_):
            (file if hasattr(file, "write") else file.open("wb")).write(b"half")
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(gw.precision, "compare", lambda *_, **__: Report())
    (picture := folder / "errors.png").write_bytes(b"earlier")
    result = run("compare", folder, "--dtype", "float32", "--plot", picture)
    assert (result.exit_code, picture.read_bytes()) == (1, b"earlier")


def test_control_characters_reach_a_pipe_and_no_terminal(folder, script, monkeypatch):
    text = "a\x1b]0;b\x07\r\x9b\x7f\n\tc"
    script(text.encode())
    assert run("generate", folder, "q").stdout_bytes == f"{text}\n".encode()
    printed = run("generate", folder, "q", "--json").stdout
    assert json.loads(printed)["text"] == text and printed.strip().isprintable()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", Terminal())
    app(["generate", str(folder), "q"], standalone_mode=False)
    assert sys.stdout.getvalue() == r"a\u001b]0;b\u0007\u000d\u009b\u007f" + "\n\tc\n"

    (folder / "generation_config.json").write_text(json.dumps({"x\x1b]": 1}))
    assert r"gatework: x\u001b] in" in run("generate", folder, "q").stderr
    (folder / "chat_template.jinja").write_text("{{ raise_exception('x\x1b]') }}")
    result = run("generate", folder, "q")
    assert result.exit_code == 1 and "\x1b]" not in result.stderr
    assert "chat_template.jinja does not take this chat" in result.stderr


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:quantize. the group size")
@pytest.mark.parametrize("source", ["file", "self"])
def test_convert_calibrates_for_another_tool(folder, tmp_path_factory, source):
    text = tmp_path_factory.mktemp("saved") / "text.txt"
    text.write_text(TEXT * 3, "utf-8")
    options = "--quantize", "q4_1", "--method", "gptq", "--calibration-tokens", 40, "--calibration"
    result = run(
        "convert",
        folder,
        text.parent / "mlx",
        "--format",
        "mlx",
        *options,
        text if source == "file" else source,
    )
    assert result.exit_code == 0 and "Calibrating on 40 tokens" in result.stderr
    model, tokenizer = gw.load(folder)
    given = {"calibration": [tokenizer.encode(TEXT * 3)[:40]]}
    given = given if source == "file" else {"calibration": "self", "calibration_tokens": 40}
    saved, wanted, nearest = (
        each.layers[0].ffn.gate_up.weight.get_value().dequantize()
        for each in (
            gw.load(text.parent / "mlx")[0],
            gw.quantize(model, "q4_1", **given),
            gw.quantize(model, "q4_1"),
        )
    )
    assert np.array_equal(saved, wanted) and not np.array_equal(saved, nearest)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:quantize. the group size")
def test_convert_packs_only_what_transformers_can_hold(folder, tmp_path_factory):
    saved = tmp_path_factory.mktemp("saved")
    result = run("convert", folder, saved, "--format", "safetensors", "--quantize", "q8_0")
    assert result.exit_code == 0 and "no embeddings" in result.stderr
    formats = formats_of(gw.load(saved)[0])
    assert formats["embed.weight"] == ["float32"]
    assert formats["layers.0.ffn.gate_up.weight"] == ["affine8"]


@pytest.mark.exhaustive
def test_convert_merges_an_adapter(tmp_path):
    adapter = FIXTURES / "adapters" / "patterns"
    options = "--adapter", adapter, "--format", "safetensors"
    assert run("convert", FIXTURES / "llama_biased", tmp_path, *options).exit_code == 0
    with np.load(adapter / "logits.npz") as peft:
        assert_logits(gw.load(tmp_path)[0](peft["tokens"]), peft["logits"])


@pytest.mark.exhaustive
def test_convert_refuses_a_format_before_calibrating(folder):
    options = "--format gguf --quantize affine4 --calibration self"
    result = run("convert", folder, folder / "model.gguf", *options.split())
    assert result.exit_code == 1 and "--dequantize" in result.stderr
    assert "Calibrating" not in result.stderr and not (folder / "model.gguf").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format onnx", "format='onnx'"),
        ("--calibration self", "needs --quantize"),
        ("--quantize q4_0 --method gptq", "needs --calibration"),
        ("--quantize q4_0 --calibration-tokens 9", "needs --calibration"),
        ("--quantize q4_0 --calibration self --method nearest", "uses no --calibration"),
        ("--quantize q4_0 --calibration self --method awq", "method='awq'"),
        ("--quantize q4 --calibration self", "'q4'"),
        ("--quantize q4_0 --calibration absent.txt", "absent.txt"),
    ],
)
def test_convert_checks_its_options_before_loading(tmp_path, options, message):
    result = run("convert", "never-loaded", tmp_path, *options.split())
    assert result.exit_code == 1 and message in result.stderr


def test_convert_refuses_a_strangers_folder_before_loading(folder):
    result = run("convert", "never-loaded", folder)
    assert result.exit_code == 1 and "is not a gatework checkpoint" in result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_a_running_command_ends_cleanly(folder, ending):
    options = ["--max-new-tokens", "50", "--temperature", "9", "--top-k", "99", "--seed", "1"]
    # A test run in the background ignores Ctrl-C, and the command would inherit that.
    start = "import signal as s; s.signal(s.SIGINT, s.default_int_handler); "
    start += "from gatework.__main__ import main; main()"
    with subprocess.Popen(
        [sys.executable, "-c", start, "generate", folder, "q", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},
    ) as process:
        if ending == "interrupt":
            assert process.stderr.read(1)  # the progress bar: it is loading
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        errors = process.stderr.read().decode()
    assert process.returncode == {"interrupt": -signal.SIGINT, "closed pipe": 1}[ending]
    assert not any(word in errors for word in ("Traceback", "Error", "tokens/s"))


def test_a_draft_is_lookup_or_a_model(folder, script):
    script([97])
    for draft in "lookup", folder:
        assert run("generate", folder, "q", "--draft", draft, "--draft-tokens", 2).stdout == "a\n"
    assert "needs a draft" in run("chat", folder, "--draft-tokens", 2, stdin="q").stderr


def test_an_adapter_goes_on_the_model_and_not_its_draft(folder, tmp_path_factory, monkeypatch):
    def note(request):
        models.extend(request.drafted.members)
        raise ValueError("no need to run")

    models, adapter = [], tmp_path_factory.mktemp("adapter")
    gw.save(adapter, adapted := gw.lora.add(gw.load(folder)[0], rank=2), format="peft")
    monkeypatch.setattr("gatework.generation.text.Decoding", note)
    run("generate", folder, "q", "--adapter", adapter, "--draft", folder)
    assert_same_bits(models, [adapted, gw.load(folder)[0]])
