"""Hub ids, against a server of the test's own."""

import hashlib
import http.server
import json
import math
import shutil
import socket
import threading
import urllib.parse

import pytest
from huggingface_hub import constants

import gatework as gw
from tests.checkpoints import CONVERTED, FIXTURES, assert_same_bits, config_of, model_of

COMMIT, NEXT = "0123456789" * 4, "abcdef0123" * 4
LLAMA = (CONVERTED / "llama" / "model.gguf").read_bytes()


def files_in(folder, pattern="**/*"):
    paths = [path for path in folder.glob(pattern) if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def config_with(**entries):
    return {"config.json": json.dumps(config_of("llama") | entries).encode()}


PARTS = files_in(CONVERTED / "granitemoe", "*.gguf")
REPOSITORIES = {
    "dense": files_in(FIXTURES / "llama") | {"pytorch_model.bin": b"", "model-Q8_0.gguf": b""},
    "gated": files_in(FIXTURES / "llama"),
    "saved": files_in(FIXTURES / "saved" / "version1"),
    "huge": config_with(intermediate_size=2**30, hidden_size=2**20) | {"model.safetensors": b""},
    "gguf": {
        **config_with(),
        **dict.fromkeys(("m-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-Q8_0.gguf"), b""),
        **dict.fromkeys(("dflash-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "._m-Q8_0.gguf"), b""),
        "m-Q8_0.gguf": LLAMA,
        **{f"UD-Q6_K/{name.replace('model', 'm-UD-Q6_K')}": PARTS[name] for name in PARTS},
    },
    "narrow": dict.fromkeys(("m.Q4_0.gguf", "m.Q5_0.gguf"), LLAMA),
}
PUSHED = files_in(FIXTURES / "qwen3_5_moe_multimodal")  # what any repository holds at NEXT


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        is_api, parts = path.startswith("/api/"), path.removeprefix("/api/models").split("/", 5)
        name, action, revision, file = [*parts[2:], "", "", "", ""][:4]
        self.server.requests += 1
        head = NEXT if self.server.requests > self.server.push_after else COMMIT
        self.commit = revision if revision in (COMMIT, NEXT) else head
        files = REPOSITORIES.get(name) if self.commit == COMMIT else PUSHED
        if files is None:
            self.reply(404, b"", "RepoNotFound")
        elif revision not in ("", "main", COMMIT, NEXT):
            self.reply(404, b"", "RevisionNotFound")
        elif action == "tree":  # as some mirrors do
            self.reply(404, b"")
        elif is_api:
            siblings = [{"rfilename": path} for path in files]
            self.reply(
                200, json.dumps({"id": name, "sha": self.commit, "siblings": siblings}).encode()
            )
        elif name == "gated":
            self.reply(403, b"", "GatedRepo")
        else:
            self.server.asked.add(file)
            self.reply(200, files[file])

    do_HEAD = do_GET

    def reply(self, status, data, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The server, with an empty cache. Nothing else can be reached, and no token is sent."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.reachable = set(), True
    server.requests, server.push_after = 0, math.inf
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, connect = f"http://127.0.0.1:{server.server_port}", socket.create_connection

    def connect_to_server(address, *arguments, **options):
        assert tuple(address) == server.server_address
        if not server.reachable:
            raise OSError("Network is unreachable")
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", connect_to_server)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_fetched(hub):
    assert_same_bits(gw.load("owner/dense")[0], model_of("llama"))
    assert hub.asked == {"config.json", "generation_config.json", "model.safetensors"}
    hub.asked.clear()
    assert gw.load("owner/gguf")[0].config["model_type"] == "llama"
    assert hub.asked == {"m-Q8_0.gguf"}


@pytest.mark.parametrize("requests", [0, 1, 2, 4])
def test_a_push_during_a_load_mixes_no_commits(hub, requests):
    hub.push_after, listed = requests, model_of("llama" if requests else "qwen3_5_moe_multimodal")
    assert_same_bits(gw.load("owner/dense")[0], listed)
    assert hub.requests > requests
    hub.reachable = False
    assert_same_bits(gw.load("owner/dense")[0], listed)


@pytest.mark.parametrize("choice", [":ud-q6_k", "/UD-Q6_K/m-UD-Q6_K-00001-of-00003.gguf"])
def test_a_gguf_file_is_chosen_by_its_type_or_name(hub, choice):
    assert gw.load(f"owner/gguf{choice}")[0].config["model_type"] == "granitemoe"
    assert len(hub.asked) == 3


@pytest.mark.parametrize("name", ["dense", "gguf", "gguf:UD-Q6_K", "saved"])
def test_a_cached_model_loads_offline(hub, monkeypatch, name):
    online, tokenizer = gw.load(f"owner/{name}")
    hub.reachable = False
    for told in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", told)
        model, again = gw.load(f"owner/{name}")
        assert_same_bits(model, online)
        assert (again is None) == (tokenizer is None) == (name == "dense")


def test_a_load_that_fetches_nothing_leaves_the_cached_commit_in_use(hub):
    gw.load("owner/dense")
    hub.push_after = 0
    with pytest.raises(FileNotFoundError, match="does not name one GGUF model"):
        gw.load("owner/dense:Q2_K")
    hub.reachable = False
    assert_same_bits(gw.load("owner/dense")[0], model_of("llama"))


def test_offline_the_cache_never_stands_in_for_what_it_lacks(hub, tmp_path):
    gw.load("owner/gguf:UD-Q6_K")
    with pytest.raises(ValueError, match="matches no matrix"):
        gw.load("owner/dense", quantize={"x": "q8_0"})  # which leaves its config in the cache
    hub.reachable = False
    with pytest.raises(ConnectionError, match="network"):
        gw.load("owner/gguf:Q8_0")
    with pytest.raises(ConnectionError, match="network"):
        gw.load("owner/dense")
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(ConnectionError, match=r"owner/gguf is not on disk or in the cache"):
        gw.load("owner/gguf")


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("owner/dens", {}, FileNotFoundError, "owner/dens, and no such model.*spelling"),
        ("./models/dense", {}, FileNotFoundError, "not a Hub id"),
        ("owner/gated", {}, PermissionError, "owner/gated is gated"),
        ("owner/dense", {"revision": "v2"}, FileNotFoundError, "revision='v2'"),
        ("owner/narrow", {}, FileNotFoundError, r"m\.Q4_0\.gguf, m\.Q5_0\.gguf"),
        ("owner/gguf:Q2_K", {}, FileNotFoundError, r"m-Q4_K_M\.gguf"),
        ("owner/huge", {}, MemoryError, "owner/huge need .* GiB.*quantize="),
        ("owner/dense", {"quantize": "int4"}, ValueError, "'int4' must be one of"),
        ("owner/gguf", {"quantize": "int4"}, ValueError, "'int4' must be one of"),
        ("owner/gguf", {"backend": "cuda"}, ValueError, "backend"),
    ],
)
def test_each_failure_is_explained_before_weights_are_fetched(hub, source, options, error, message):
    with pytest.raises(error, match=message) as caught:
        gw.load(source, **options)
    assert "\n" not in str(caught.value)
    assert hub.asked <= {"config.json"}
