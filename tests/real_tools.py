"""Checks that transformers, mlx-lm and llama.cpp open what we write, and that we open theirs.

    python -m tests.real_tools PEER_PYTHON LLAMA_CPP_BIN [PATTERN [CALIBRATED]]

PEER_PYTHON has PyTorch, transformers, accelerate, compressed-tensors and mlx-lm. PATTERN chooses
checks by name, such as "lfm2.*mlx" or "smollm2". It prints a line for each. CALIBRATED is a folder
that keeps the calibrated SmolLM2 between runs.

Small random models must give our logits. SmolLM2 must give our tokens and perplexity in llama.cpp.
One check is known to miss, at 1.4e-4: "tiny-qwen3.5-moe in q4_0 to mlx". The error is mlx-lm's:
it is 1.9e-4 from transformers in float64, and we are 5e-5 from that.
"""

import json
import re
import string
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

TEXTS = Path(__file__).parents[1] / "notebooks" / "text"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "We were here and it is 12345 by the clock\nThe quick brown fox jumps over 9 lazy dogs"
CHAT = [{"role": "user", "content": "Name three planets"}]
# The most that a logit may be off, over the spread of the logits. llama.cpp rounds the inputs of a
# packed product to 8 bits, and its tables of GELU to 16.
DENSE, ROUNDED = 1e-4, 0.1
TOLERANCES = {"safetensors": (DENSE, DENSE), "mlx": (DENSE, DENSE), "gguf": (5e-3, ROUNDED)}
# mlx-lm rounds this model's embedding scale, the root of 32, to bfloat16.
LOOSER = {"gemma3_multimodal to mlx": 1e-3}
# What the other tool does not implement, and the word with which `save` must refuse it.
REFUSED = {
    **dict.fromkeys(("gemma3 to mlx", "gemma4 to mlx"), "bias"),
    **dict.fromkeys(("gemma3 to gguf", "gemma3_multimodal to gguf", "lfm2_moe to gguf"), "scale"),
    **{f"{n} to {f}": "window" for n in ("mistral", "qwen2", "qwen3") for f in ("mlx", "gguf")},
    "qwen3_moe to mlx": "window",
    **dict.fromkeys(("llama.gguf to safetensors", "llama.gguf to mlx"), "scaling"),
    "qwen3_moe to gguf": "ffn.down",
    **{f"published {name}_experts to gguf": "normalize" for name in ("fp8", "gptq4")},
    # Their heads are narrower than a block.
    **{f"tiny-{name} in q4_0 to gguf": "mixer.out" for name in ("qwen3.5", "qwen3.5-moe")},
}
# What the format cannot hold packed.
UNPACKED = re.compile(
    r".*\.gguf to safetensors|published (.*fp8.* to (mlx|gguf)|nvfp4 to gguf"
    r"|(.*experts|..fp4) to safetensors)"
)
EXACT = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1
ALL = "safetensors", "mlx", "gguf"
PACKED = {"q4_0": ("mlx", "gguf")}
OTHER_PACKED = {
    **dict.fromkeys((f"affine{bits}" for bits in (2, 3, 4, 5, 6, 8)), ("mlx",)),
    **dict.fromkeys(("q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "mxfp4"), ("mlx", "gguf")),
    "q6_k": ("gguf",),
}
# Entries that no preset or fixture has, and that llama.cpp runs or that `save` warns of.
VARIANTS = {
    "tiny-qwen3.5": {"linear_num_value_heads": 6, "linear_key_head_dim": 16},
    "tiny-qwen3.5-moe": {"attention_bias": True},
    "tiny-qwen3": {"attention_bias": True},
    "tiny-qwen3-moe": {"attention_bias": True},
    "tiny-gemma3": {"attention_bias": True},
    "tiny-granitemoe": {"attention_bias": True, "rope_scaling": {"type": "yarn", "factor": 4}},
}
# Widths that hold the K formats' blocks.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
WIDENED = {
    "tiny-llama": {},
    "tiny-qwen3-moe": {"moe_intermediate_size": 256},
    "tiny-qwen3.5": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}


def small_models():
    """Each check's name and formats, and how to get its model and tokenizer."""
    import gatework as gw
    from tests.checkpoints import CONVERTED, FIXTURES, letters_tokenizer, projections
    from tests.models.conftest import drawn

    def random(entries, packed=None, dtype="float32"):
        model = drawn(entries, dtype)
        return gw.quantize(model, packed) if packed else model, letters_tokenizer()

    def partly(entries, packed):
        model = drawn(entries)
        return gw.quantize(model, dict.fromkeys(projections(model), packed)), letters_tokenizer()

    def fixture(folder):
        return gw.load(folder)[0], letters_tokenizer()

    def converted(folder):
        model, tokenizer = gw.load(folder, dtype="float32")
        # This one splits as GPT-2 does, and AutoTokenizer splits any Qwen3.5's text as Qwen does.
        return model, letters_tokenizer() if folder.name == "qwen3_5_moe" else tokenizer

    def published(folder):
        return gw.load(folder, dtype="float32")[0], letters_tokenizer(string.ascii_lowercase)

    presets = {name: each for name, each in gw.models.PRESETS.items() if name.startswith("tiny-")}
    for name, entries in presets.items():
        yield name, ALL, partial(random, entries)
        for packed, formats in PACKED.items():
            yield f"{name} in {packed}", formats, partial(random, entries, packed)
        yield f"{name} partly in q8_0", ["safetensors"], partial(partly, entries, "q8_0")
    for name, entries in VARIANTS.items():
        yield f"{name} varied", ["gguf"], partial(random, presets[name] | entries)
    wide = presets["tiny-qwen3.5"] | WIDENED["tiny-qwen3.5"]
    yield "wide qwen3.5 in q4_0", ["gguf"], partial(random, wide, "q4_0")
    wide = presets["tiny-llama"] | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    for packed, formats in OTHER_PACKED.items():
        yield f"llama in {packed}", formats, partial(random, wide, packed)
    for packed in "fp8", "q4_0", "q5_0", "q6_k":
        yield f"llama partly in {packed}", ["safetensors"], partial(partly, wide, packed)
    for file in sorted(FIXTURES.rglob("expected.npz")):  # with every option that a family has
        if file.parent.name != "granite":  # which an example registers
            yield file.parent.name, ALL, partial(fixture, file.parent)
    for folder in sorted(CONVERTED.iterdir()):  # with every kind of tokenizer
        yield f"{folder.name}.gguf", ALL, partial(converted, folder)
    for folder in sorted((FIXTURES / "published").iterdir()):
        yield f"published {folder.name}", ALL, partial(published, folder)


def check_small(scratch, chosen):
    import gatework as gw
    from tests.checkpoints import formats_of

    jobs = {}
    for name, formats, make in small_models():
        checks = {f"{name} to {f}": f for f in formats if chosen(f"{name} to {f}")}
        if not checks:
            continue
        model, tokenizer = make()
        expected = asked(tokenizer, lambda tokens, model=model: model([tokens]))
        packed = any("float32" not in parts for parts in formats_of(model).values())
        for check, format in checks.items():
            path = scratch / check.replace(" ", "_")
            dequantize = bool(UNPACKED.fullmatch(check))
            try:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    gw.save(path, model, tokenizer, format=format, dequantize=dequantize)
            except ValueError as error:
                yield check, bool(re.search(REFUSED.get(check, "^$"), str(error))), error
                continue
            opens = not any("will not open" in str(warning.message) for warning in caught)
            tolerance = LOOSER.get(check, TOLERANCES[format][packed])
            jobs[check] = path, format, expected if opens else None, tolerance
    for format in "safetensors", "mlx":
        if paths := [job[0] for job in jobs.values() if job[1] == format]:
            ask_peer(format, *paths)
    for check, (path, format, ours, tolerance) in jobs.items():
        theirs = from_llama_cpp(path) if format == "gguf" else answer(path)
        if ours is None:
            yield check, "error" in theirs, theirs.get("error", "a false warning")
        elif check in REFUSED:
            yield check, False, "not refused"
        else:
            yield check, *compared(ours, theirs, tolerance)


def compared(ours, theirs, tolerance):
    if "error" in theirs:
        return False, theirs["error"]
    if wrong := [key for key in theirs if key != "logits" and theirs[key] != ours[key]]:
        return False, f"{wrong} differ"
    logits, reference = np.array(theirs["logits"]), np.array(ours["logits"])
    error = np.abs(logits - reference[-len(logits) :]).max() / reference.std()
    return error < tolerance, f"{error:.1e}"


def check_smollm2(scratch, chosen):
    import gatework as gw

    def calibrated():
        folder = Path(sys.argv[4]) if sys.argv[4:] else scratch / "calibrated"
        if not folder.exists():
            options = "--quantize", "q4_1", "--calibration", TEXTS / "calibration.txt"
            command = sys.executable, "-m", "gatework", "convert", SMOLLM2, folder, *options
            subprocess.run(command, check=True)
        return gw.load(folder)

    for name, make, formats in [
        ("bfloat16", partial(gw.load, SMOLLM2), ["safetensors"]),
        ("q8_0", partial(gw.load, SMOLLM2, quantize="q8_0"), ["gguf"]),
        ("calibrated q4_1", calibrated, ["gguf", "mlx"]),
    ]:
        for format in formats:
            if not chosen(check := f"smollm2 in {name} to {format}"):
                continue
            (model, tokenizer), path = make(), scratch / check.replace(" ", "_")
            gw.save(path, model, tokenizer, format=format)
            if format == "gguf":
                yield from against_llama_cpp(check, path, model, tokenizer)
            else:
                ask_peer(format, path)
                yield check, *compared(in_float32(model, tokenizer), answer(path), DENSE)


def check_llama_quantize(scratch, chosen):
    """Files in Q4_K_M. SmolLM2's width is no multiple of 256, so most of it gets other types."""
    import jax

    import gatework as gw
    from tests.checkpoints import formats_of, letters_tokenizer, values_of
    from tests.models.conftest import drawn

    def random(name):
        return drawn(gw.models.PRESETS[name] | WIDE | WIDENED[name]), letters_tokenizer()

    for name in *WIDENED, "smollm2":
        if not chosen(check := f"{name} from llama-quantize"):
            continue
        dense, file, again = (scratch / f"{name}-{n}.gguf" for n in range(3))
        gw.save(dense, *(random(name) if name in WIDENED else gw.load(SMOLLM2)), format="gguf")
        llama_cpp("llama-quantize", dense, file, "Q4_K_M", 1).check_returncode()
        model, tokenizer = gw.load(file)
        formats = sorted({each for parts in formats_of(model).values() for each in parts})
        ratio = sum(array.nbytes for array in jax.tree.leaves(model)) / file.stat().st_size
        yield f"{check}, size", ratio <= 1.25, f"{ratio:.3f} times the file's, in {formats}"

        model = gw.load(file, dtype="float32")[0]
        # Qwen3.5's reordered columns have left their K blocks.
        gw.save(again, model, tokenizer, format="gguf", dequantize=name == "tiny-qwen3.5")
        ours = values_of(model)
        for what, other in ("llama.cpp's values", unpacked(file)), ("saved again", again):
            theirs = values_of(gw.load(other, dtype="float32")[0])
            slack = {path: 1e-6 * path.endswith("a_log") for path in ours}  # stored as -exp of it
            wrong = [
                path for path in ours if not np.allclose(ours[path], theirs[path], 0, slack[path])
            ]
            yield f"{check}, {what}", not wrong, wrong or "equal"
        if name in WIDENED:
            ours = in_float32(model, tokenizer)
            yield f"{check}, logits", *compared(ours, from_llama_cpp(file), ROUNDED)
        else:
            yield from against_llama_cpp(check, file, model, tokenizer)


def check_mlx_lm_convert(scratch, chosen):
    import gatework as gw

    if chosen(check := "smollm2 from mlx_lm.convert"):
        ask_peer("convert", path := scratch / "converted")
        yield check, *compared(in_float32(*gw.load(path)), answer(path), DENSE)


def in_float32(model, tokenizer):
    import gatework as gw

    return asked(tokenizer, lambda tokens: gw.replace(model, dtype="float32")([tokens]))


def against_llama_cpp(check, file, model, tokenizer):
    import gatework as gw

    model, text = gw.replace(model, dtype="float32"), TEXTS / "held_out.txt"
    tokens = tokenizer.encode(text.read_text("utf-8"))
    theirs = json.loads(llama_cpp("llama-tokenize", "-m", file, "-f", text, "--ids").stdout)
    yield f"{check}, tokens", theirs == tokens, f"{len(theirs)} of {len(tokens)}"

    # It scores the second half of each chunk.
    chunks = np.reshape(tokens[: 4 * 512], (4, 1, 512))
    ours = np.exp(-np.mean([gw.log_probs(model, chunk)[:, 256:] for chunk in chunks]))
    run = llama_cpp("llama-perplexity", "-m", file, "-f", text, "-c", 512, "--chunks", 4, "-t", 1)
    theirs = float(re.search(r"PPL = (\S+)", run.stdout + run.stderr)[1])
    yield f"{check}, perplexity", abs(theirs / ours - 1) < 0.01, f"{theirs:.3f}, ours {ours:.3f}"

    # Its packed products round their inputs, which can break a near tie the other way.
    ours = gw.generate(model, tokenizer, CHAT, max_new_tokens=24, temperature=0).text.strip()
    theirs = greedy_answer(unpacked(file))
    yield f"{check}, greedy answer in float32", theirs == ours, f"{theirs!r}, ours {ours!r}"
    prompt = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    prompt, tokens = tokenizer.encode(prompt), tokenizer.encode(theirs := greedy_answer(file))
    logits = np.asarray(model([prompt + tokens]))[0, len(prompt) - 1 : -1]
    behind = (logits.max(axis=-1) - logits[np.arange(len(tokens)), tokens]).max()
    detail = f"{theirs!r}, at most {behind:.3f} below our best logit"
    yield f"{check}, greedy answer", behind < ROUNDED * logits.std(axis=-1).min(), detail


def greedy_answer(file):
    options = "--jinja", "--single-turn", "--no-display-prompt", "--temp", 0, "-n", 24, *EXACT
    run = llama_cpp("llama-completion", "-m", file, "-p", CHAT[0]["content"], "-c", 256, *options)
    return run.stdout.replace("[end of text]", "").strip()


def unpacked(file):
    """By llama.cpp itself."""
    dense = Path(f"{file}.f32.gguf")
    llama_cpp("llama-quantize", "--allow-requantize", file, dense, "F32").check_returncode()
    return dense


def ask_peer(job, *paths):
    subprocess.run([sys.argv[1], "-P", __file__, job, *paths], check=True)


def answer(path):
    return json.loads(result(path).read_text())


def result(path):
    return Path(f"{path}.json")


def from_transformers(path):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return asked(
            transformers.AutoTokenizer.from_pretrained(path),
            lambda tokens: model(torch.tensor([tokens])).logits,
        )


def from_mlx_lm(path):
    import mlx.core as mx
    import mlx_lm

    model, tokenizer = mlx_lm.load(path)
    model.set_dtype(mx.float32)
    return asked(tokenizer, lambda tokens: model(mx.array([tokens])))


def by_mlx_lm_convert(path):
    import huggingface_hub
    import mlx_lm

    source = huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"])
    mlx_lm.convert(source, path, quantize=True, q_bits=4)
    return from_mlx_lm(path)


def asked(tokenizer, logits_of):
    tokens, chat = tokenizer.encode(PROMPT), tokenizer.apply_chat_template(CHAT, tokenize=False)
    return {"tokens": tokens, "chat": chat, "logits": logits_of(tokens)[0].tolist()}


def llama_cpp(program, *arguments):
    command = [Path(sys.argv[2], program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", input="")


def from_llama_cpp(path):
    """It gives the last token's logits alone."""
    out = Path(f"{path}.out")
    saving = "--save-logits", "--logits-output-dir", out
    run = llama_cpp("llama-debug", "-m", path, "-p", PROMPT, "-c", 256, *EXACT, *saving)
    if run.returncode:
        return {"error": re.findall(".*(?:error|ASSERT).*", run.stderr)[:1] or run.stderr[-300:]}
    tokens, logits = sorted(out.glob("*.bin"), key=lambda file: "tokens" not in file.name)
    return {
        "tokens": np.fromfile(tokens, np.int32).tolist(),
        "logits": [np.fromfile(logits, np.float32)],
    }


def main():
    chosen, failed = re.compile("".join(sys.argv[3:4])).search, False
    with tempfile.TemporaryDirectory() as scratch:
        for checks in check_small, check_smollm2, check_llama_quantize, check_mlx_lm_convert:
            for name, passed, detail in checks(Path(scratch), chosen):
                print("ok    " if passed else "FAILED", f"{name}: {detail}", flush=True)
                failed |= not passed
    sys.exit(failed)


def as_peer(read, paths):
    for path in paths:
        try:
            outcome = read(path)
        except Exception as error:
            outcome = {"error": f"{error!r:.400}"}
        result(path).write_text(json.dumps(outcome))


if __name__ == "__main__":
    peers = {"safetensors": from_transformers, "mlx": from_mlx_lm, "convert": by_mlx_lm_convert}
    if read := peers.get(sys.argv[1]):
        as_peer(read, sys.argv[2:])
    else:
        main()
