"""Our own format: exact, never half written, and never at the cost of other files."""

import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import gatework as gw
from gatework.checkpoints.native import manifest, reading, saving, version2
from tests.checkpoints import (
    FIXTURES,
    NAMES,
    assert_logits,
    assert_same_bits,
    model_of,
    quick_for,
    small_tokenizer,
    tensors_of,
)
from tests.files import AWKWARD, files_limited_to

FIRST, SECOND = (FIXTURES / "saved" / f"version{n}" for n in (1, 2))
CHAT = [{"role": "user", "content": "hello world"}]


@functools.cache
def everything():
    """Weights of each format, a projection of mixed formats, adapters and a precision policy."""
    return gw.load(FIRST)[0]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(script, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        cwd=FIXTURES.parents[1],
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("version", range(1, manifest.VERSION + 1))
@pytest.mark.versions
def test_every_format_version_still_opens(version):
    folder = FIXTURES / "saved" / f"version{version}"
    model, tokenizer = gw.load(folder)
    # On a GPU, Flax's LoRA would otherwise multiply in TF32.
    with np.load(folder / "logits.npz") as saved, jax.default_matmul_precision("highest"):
        assert_logits(model(saved["tokens"]), saved["logits"])
    sites = {"*.ffn": (8, 21), "*.0.ffn": "float32"}
    assert model.precision == gw.Precision("activation", (8, 20), sites=sites)
    assert model.generation_config == {"eos_token_id": [3, 5], "top_k": 7}
    parts = model.layers[1].mixer.qkv.weight.get_value()
    assert (parts[0].format, parts[1].dtype, parts[2].format) == ("q8_0", "float32", "affine6")
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == 4
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "<s>hello world\n"
    assert tokenizer.tokenize("hello w") == ["hell", "o", "Ġw"]


@pytest.mark.parametrize("name", quick_for(NAMES, "gemma4_moe", "lfm2_moe"))
def test_every_family_comes_back_bit_for_bit(tmp_path, name):
    gw.save(tmp_path, model_of(name))
    model, tokenizer = gw.load(tmp_path)
    assert_same_bits(model, model_of(name))
    assert tokenizer is None


def test_quantized_weights_adapters_and_settings_come_back_from_many_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_BATCH_BYTES", 20_000)
    model = gw.replace(everything(), dtype="bfloat16")
    model.norm.weight[...] = model.norm.weight[...].at[:3].set(jnp.bfloat16([np.nan, -0.0, np.inf]))
    adapter = model.layers[0].mixer.out
    adapter.lora_a.set_value(jnp.full((64, 2), 1 + 2**-20))  # float32 in a bfloat16 model
    gw.save(tmp_path / "new" / "folder", model, small_tokenizer())
    assert len(list(tmp_path.glob("new/folder/*/weights/*"))) > 2
    loaded, tokenizer = gw.load(tmp_path / "new" / "folder")
    assert_same_bits(loaded, model)
    assert tokenizer.apply_chat_template(CHAT) == small_tokenizer().apply_chat_template(CHAT)


def test_every_way_to_name_a_format_is_saved(tmp_path):
    sites = {"embed": "mxfp4", "logits": "float8_e4m3fn", "*.ffn": (5, 2)}
    precision = gw.Precision(kv_cache="nvfp4", router=jnp.bfloat16, sites=sites)
    gw.save(tmp_path, gw.replace(model_of("llama"), precision=precision))
    saved = gw.load(tmp_path)[0].precision
    assert saved == gw.Precision(kv_cache="nvfp4", router="bfloat16", sites=sites)


def test_stand_ins_of_every_shape(tmp_path):
    def draw(key, shape, dtype):  # Flax's own would compile for each shape
        return jax.device_put(random.standard_normal(shape).astype(dtype))

    model, random = gw.replace(model_of("llama_biased")), np.random.default_rng(0)
    rngs = nnx.Rngs(1)
    options = {"a_initializer": draw, "b_initializer": draw, "rngs": rngs}
    ffn, inner = model.layers[0].ffn, nnx.LoRA(32, 2, 67, base_module=model.head, **options)
    model.head = nnx.LoRA(32, 3, 67, base_module=inner, lora_param_type=nnx.Param, **options)
    ffn.down = nnx.LoRA(40, 2, 32, dtype=jnp.bfloat16, **options)
    plain = nnx.Linear(32, 80, use_bias=False, precision="highest", kernel_init=draw, rngs=rngs)
    ffn.gate_up = nnx.LoRA(32, 1, 80, base_module=plain, **options)
    gw.save(tmp_path, model)
    assert_same_bits(gw.load(tmp_path)[0], model)


def test_arguments_of_load_apply_to_a_saved_model():
    settings = {"dtype": "bfloat16", "precision": gw.Precision(), "backend": "xla"}
    assert_same_bits(gw.load(FIRST, **settings)[0], gw.replace(everything(), **settings))
    formats = {"embed": ("affine4", 32), "*.0.*.in_proj": "q8_0"}
    assert_same_bits(gw.load(FIRST, quantize=formats)[0], gw.quantize(everything(), formats))


class Scaled(nnx.LoRA):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("down", lambda: Scaled(40, 2, 32, rngs=nnx.Rngs(0)), r"ffn\.down is a .*Scaled"),
        ("down", lambda: nnx.LoRA(40, 2, 32, base_module=abs, rngs=nnx.Rngs(0)), "base_module"),
        ("down", lambda: nnx.Linear(40, 32, dot_general=abs, rngs=nnx.Rngs(0)), "dot_general"),
        ("down", lambda: nnx.Linear(40, 31, rngs=nnx.Rngs(0)), "out_features is 31"),
        ("extra", lambda: nnx.Param(jnp.ones(2)), r"ffn\.extra was added"),
        ("gating", lambda: "geglu", r"ffn\.gating is 'geglu', not 'swiglu'"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, name, value, message):
    model = gw.replace(model_of("llama"))
    setattr(model.layers[1].ffn, name, value())
    with pytest.raises(TypeError, match=message):
        gw.save(tmp_path / "model", model)
    assert not list(tmp_path.iterdir())


def test_wrong_arguments_write_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, resized = model_of("llama"), gw.replace(model_of("llama"))
    resized.embed.weight.set_value(jnp.ones((70, 32)))
    for call, message in [
        (lambda: gw.save(model, "a"), "model is a str"),
        (lambda: gw.save("a", model, "gpt2"), "tokenizer is a str"),
        (lambda: gw.save("gs://bucket/a", model), "a folder on disk"),
        (lambda: jax.eval_shape(functools.partial(gw.save, "a"), model), "traced"),
        (lambda: gw.save("a", resized), r"embed\.weight has shape \(70, 32\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", "{}"),
        ("gatework.json", '{"my": "settings"}'),
        ("gatework.json", "{"),
        ("gatework.json", '{"format": "gatework", "version": 999}'),
    ],
)
def test_what_is_not_ours_is_never_overwritten(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    for path in tmp_path, tmp_path / name:
        with pytest.raises(FileExistsError, match="left as it is"):
            gw.save(path, model_of("llama"))
    assert contents(tmp_path) == {tmp_path / name: text.encode()}


def test_saving_again_replaces_our_files_alone(tmp_path):
    gw.save(tmp_path, model_of("llama"), small_tokenizer())
    (tmp_path / "gatework-notes").mkdir()
    (tmp_path / "gatework-notes" / "a.txt").write_text("mine")
    gw.save(tmp_path, model_of("qwen3"))
    model, tokenizer = gw.load(tmp_path)
    assert_same_bits(model, model_of("qwen3"))
    assert tokenizer is None
    assert len(list(tmp_path.glob("*/weights"))) == 1
    assert (tmp_path / "gatework-notes" / "a.txt").read_text() == "mine"


def test_a_folder_that_only_looks_empty(tmp_path):
    clutter = {tmp_path / name: b"theirs" for name in (".DS_Store", "._a", "Thumbs.db", ".gitkeep")}
    for path, data in clutter.items():
        path.write_bytes(data)
    gw.save(tmp_path, model_of("llama"))
    assert_same_bits(gw.load(tmp_path)[0], model_of("llama"))
    assert clutter.items() < contents(tmp_path).items()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("/".join(AWKWARD), id="all"),
        *(
            pytest.param(name, id=str(n), marks=pytest.mark.exhaustive)
            for n, name in enumerate(AWKWARD)
        ),
    ],
)
def test_any_path_holds_a_checkpoint(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIRST, name)
    assert_same_bits(gw.load(name)[0], everything())
    gw.save(name, model_of("llama"), small_tokenizer())
    model, tokenizer = gw.load(name)
    assert_same_bits(model, model_of("llama"))
    assert tokenizer.tokenize("hello w") == ["hell", "o", "Ġw"]


def test_a_link_or_a_tilde_is_followed_and_no_path_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to("not yet")
    gw.save("~/link", model_of("llama"), gw.load(FIRST)[1])
    assert (tmp_path / "link").is_symlink()
    assert_same_bits(gw.load("~/not yet")[0], model_of("llama"))
    for data in contents(tmp_path / "not yet").values():
        for folder in tmp_path, FIXTURES, tempfile.gettempdir():
            assert f"{folder}/".encode() not in data


def test_safetensors_reads_the_weights(tmp_path):
    gw.save(tmp_path, model_of("llama"))
    [file] = tmp_path.glob("*/weights/*")
    stored, original = load_file(file), tensors_of("llama")
    for ours, theirs in ("embed", "embed_tokens"), ("layers.1.ffn.down", "layers.1.mlp.down_proj"):
        wanted = original[f"model.{theirs}.weight"]
        np.testing.assert_array_equal(stored[f"{ours}.weight.0.values"], wanted, strict=True)


def test_a_save_that_fails_or_does_not_read_back_replaces_nothing(tmp_path, monkeypatch):
    gw.save(tmp_path, model_of("qwen3"))
    before, write = contents(tmp_path), version2.write
    with pytest.raises(OSError, match="could not write"), files_limited_to(5000):
        gw.save(tmp_path, model_of("llama"))

    def write_badly(path, *arguments):
        sums = write(path, *arguments)
        path.write_bytes(path.read_bytes()[:-4] + b"lost")
        return sums

    monkeypatch.setattr(version2, "write", write_badly)
    with pytest.raises(OSError, match=r"does not load.*0\.safetensors is damaged"):
        gw.save(tmp_path, model_of("llama"))
    assert contents(tmp_path) == before


def test_a_save_before_the_files_are_open_gives_the_new_model(tmp_path, monkeypatch):
    gw.save(tmp_path, model_of("qwen3"))
    read = manifest.Manifest.read

    def read_and_lose_the_race(path):
        monkeypatch.undo()
        earlier = read(path)
        gw.save(tmp_path, model_of("llama"))
        return earlier

    monkeypatch.setattr(manifest.Manifest, "read", read_and_lose_the_race)
    assert_same_bits(gw.load(tmp_path)[0], model_of("llama"))


def test_a_save_after_the_files_are_open_gives_the_old_model(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_BATCH_BYTES", 10_000)
    gw.save(tmp_path, model_of("qwen3"))
    read = version2.Reader.read

    def save_first(reader, names):
        monkeypatch.undo()
        gw.save(tmp_path, model_of("llama"))
        assert len(list(tmp_path.glob("*/weights/*"))) == 1
        return read(reader, names)

    monkeypatch.setattr(version2.Reader, "read", save_first)
    assert_same_bits(gw.load(tmp_path)[0], model_of("qwen3"))


def test_version_1_replaced_as_it_is_read_is_not_called_damaged(tmp_path):
    folder = shutil.copytree(FIRST, tmp_path / "model")
    checkpoint = reading.read_at(folder / "gatework.json", folder)
    gw.save(folder, model_of("llama"))
    with pytest.raises(reading.Replaced, match="Load it again"):
        list(checkpoint.weights(None))


_SAVING = """
import itertools, sys
import gatework as gw
from tests.checkpoints import model_of, small_tokenizer

for name in itertools.cycle(["llama", "qwen3"]):
    gw.save(sys.argv[1], model_of(name), small_tokenizer())
    print(flush=True)
"""


@pytest.mark.exhaustive
def test_loads_while_another_process_saves(tmp_path):
    seen = []
    with python(_SAVING, tmp_path) as process:
        try:
            process.stdout.readline()
            while (len(seen) < 30 or len(set(seen)) < 2) and process.poll() is None:
                model, tokenizer = gw.load(tmp_path)
                seen.append(model.config["model_type"])
                assert_same_bits(model, model_of(seen[-1]))
                assert tokenizer is not None
            assert process.poll() is None
        finally:
            process.kill()


_FAILING = """
import os, resource, shutil, signal, sys
import gatework as gw

model, folder, moments = gw.load(sys.argv[1])[0], sys.argv[2], sys.argv[3]
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
try:
    gw.save(folder, model)
except OSError as error:
    print(error, sorted(os.listdir(folder)), flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)

def photograph(event, arguments):
    # What a kill would leave, before each rename and each removal of a folder.
    if event in ("os.rename", "shutil.rmtree"):
        shutil.copytree(folder, f"{moments}/{len(os.listdir(moments))}")
    if event == "os.rename" and "first" in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(photograph)
gw.save(folder, model)
gw.save(folder + "first", model)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(os.name != "posix", reason="limits file sizes, and sends SIGKILL")
def test_a_full_disk_or_a_kill_leaves_a_whole_checkpoint(tmp_path):
    folder, moments = tmp_path / "model", tmp_path / "moments"
    moments.mkdir()
    gw.save(folder, model_of("llama"))
    before = sorted(path.name for path in folder.iterdir())
    with python(_FAILING, FIXTURES / "qwen3", folder, moments) as process:
        output = process.stdout.read()
    assert process.returncode == -signal.SIGKILL
    assert f"could not write {folder}" in output and str(before) in output

    seen = []
    for moment in sorted(moments.iterdir(), key=lambda path: int(path.name)):
        model = gw.load(moment)[0]
        seen.append(model.config["model_type"])
        assert_same_bits(model, model_of(seen[-1]))
    assert seen == sorted(seen) and set(seen) == {"llama", "qwen3"}

    killed = tmp_path / "modelfirst"
    with pytest.raises(FileNotFoundError, match="no save to it has finished"):
        gw.load(killed)
    gw.save(killed, model_of("llama"))
    assert len(list(killed.glob("gatework-*"))) == 1


def needed_files(folder):
    return {p: data for p, data in contents(folder).items() if p.suffix not in (".npz", ".lock")}


@pytest.mark.parametrize(("fixture", "count"), [(FIRST, 14), (SECOND, 5)], ids=["1", "2"])
def test_any_file_cut_short_or_missing_is_named(tmp_path, fixture, count):
    files = needed_files(folder := shutil.copytree(fixture, tmp_path / "model"))
    assert len(files) == count
    for path, data in files.items():
        for damage in functools.partial(path.write_bytes, data[: len(data) // 2]), path.unlink:
            damage()
            with pytest.raises((ValueError, FileNotFoundError)) as error:
                gw.load(folder)
            assert path.name in str(error.value)
        path.write_bytes(data)


@pytest.mark.parametrize("places", [4, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_a_flipped_bit_or_a_zeroed_sector_anywhere_is_named(tmp_path, places):
    gw.save(tmp_path, model_of("llama"), small_tokenizer())
    for path, data in needed_files(tmp_path).items():
        for at in np.linspace(0, len(data) - 1, places, dtype=int):
            for damage in bytes([data[at] ^ 1]), bytes(len(data[at : at + 512])):
                path.write_bytes(data[:at] + damage + data[at + len(damage) :])
                with pytest.raises(ValueError, match=f"{path.name} is damaged"):
                    gw.load(tmp_path)
        path.write_bytes(data)


def test_a_manifest_that_is_valid_but_not_as_saved(tmp_path):
    path = shutil.copytree(SECOND, tmp_path / "model") / "gatework.json"
    text = path.read_text()
    for old, new in [
        ('"top_k": 7', '"top_k": 6'),
        ('"version": 2', '"version": 1'),
        ('m":', 'l":'),
    ]:
        assert old in text
        path.write_text(new.join(text.rsplit(old, 1)))
        with pytest.raises(ValueError, match=r"gatework\.json is damaged"):
            gw.load(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {"version": 99}, r"gatework\.json has format version 99.*Upgrade"),
        (lambda m: {"data": "../model"}, "outside its folder"),
        (lambda m: {"files": {"../../a": 1}}, "outside its folder"),
        (lambda m: {"files": {}}, "more weights than its files can hold"),
        (lambda m: {"weights": None}, "weights must be a list"),
        (lambda m: {"weights": []}, r"embed\.weight is missing"),
        (lambda m: {"stand_ins": {"norm": {"module": "eval"}}}, r"gatework\.json is damaged"),
        (lambda m: {"config": m["config"] | {"vocab_size": 10**9}}, r"embed\.weight has shape"),
    ],
)
def test_a_manifest_that_cannot_be_right(tmp_path, change, message):
    path = shutil.copytree(FIRST, tmp_path / "model") / "gatework.json"
    entries = json.loads(path.read_text())
    path.write_text(json.dumps(entries | change(entries)))
    with pytest.raises(ValueError, match=message):
        gw.load(path.parent)


@pytest.mark.parametrize("fixture", [FIRST, SECOND], ids=["1", "2"])
def test_text_files_as_windows_saves_them(tmp_path, fixture):
    folder = shutil.copytree(fixture, tmp_path / "model")
    for path in *folder.rglob("*.json"), *folder.rglob("*.jinja"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    model, tokenizer = gw.load(folder)
    assert_same_bits(model, gw.load(fixture)[0])
    assert tokenizer.apply_chat_template(CHAT) == small_tokenizer().apply_chat_template(CHAT)


@pytest.mark.exhaustive
def test_saved_on_one_mesh_and_loaded_on_another_or_on_none(tmp_path):
    devices = jax.devices("cpu")
    first = jax.make_mesh((2, 2), ("model", "expert"), devices=devices[:4])
    second = jax.make_mesh((4, 2), ("data", "model"), devices=devices)
    gw.save(tmp_path, gw.load(FIRST, mesh=first)[0])
    assert_same_bits(gw.load(tmp_path)[0], everything())
    with jax.set_mesh(second):
        model, _ = gw.load(tmp_path, mesh=second)
    assert_same_bits(model, gw.replace(everything(), mesh=second))
    assert model.embed.weight.get_value().scales.addressable_shards[0].data.shape == (128, 1)


_SPREAD = """
import sys
import jax

source, folder, port, process = sys.argv[1:]
jax.distributed.initialize(
    f"127.0.0.1:{port}", 2, int(process), coordinator_bind_address=f"127.0.0.1:{port}",
    cluster_detection_method="deactivate",
)
import gatework as gw

model, _ = gw.load(source, mesh=jax.make_mesh((4,), ("model",)))
assert not model.head.weight.get_value().scales.is_fully_addressable
gw.save(folder, model)
try:
    gw.save(folder + "/gatework.json", model)
except OSError as error:
    print("refused:", error)
"""


@pytest.mark.exhaustive
def test_saved_from_four_devices_in_two_processes_and_loaded_on_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    source = tmp_path / "source"
    model = gw.from_config(
        gw.models.PRESETS["tiny-llama"] | {"num_hidden_layers": 1}, quantize={"head": "affine4"}
    )
    gw.save(source, model)
    arguments = _SPREAD, source, tmp_path / "model", port
    processes = [python(*arguments, n, JAX_NUM_CPU_DEVICES="2") for n in range(2)]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert "left as it is" in outputs[0] and "process 0 could not write" in outputs[1]
    assert_same_bits(gw.load(tmp_path / "model")[0], model)
