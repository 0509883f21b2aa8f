import json
import os
import subprocess
import sys
import types

import jax
import pytest
from typer.testing import CliRunner

import gatework as gw
from gatework import environment
from gatework.cli import app
from gatework.ops import backends

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it stands in for a GPU")


def test_importing_starts_nothing_and_changes_nothing():
    script = """
import sys, gatework as gw
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
gw.ops, gw.graphs, gw.formats, gw.explain, gw.info
assert not {"flax", "jax.experimental.pallas"} & sys.modules.keys()
try:
    import flax.nnx
except Exception:  # ops and graphs also run under a JAX that is too new for Flax
    pass
else:
    [getattr(gw, name) for name in gw.__all__]
assert not {"transformers", "matplotlib", "orbax.checkpoint", "torch"} & sys.modules.keys()
assert before.items() <= jax.config.values.items()
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("kind", "capability", "backend", "reason"),
    [
        ("NVIDIA H100", "9.0", "gpu", "a Hopper GPU"),
        ("NVIDIA A100", "8.0", "xla", "NVIDIA A100 is not a Hopper GPU"),
        ("NVIDIA B200", "10.0", "xla", "NVIDIA B200 is not a Hopper GPU"),
    ],
)
def test_only_a_hopper_gets_the_kernels(monkeypatch, kind, capability, backend, reason):
    card = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(backends, "default_device", lambda: card)
    monkeypatch.setattr(environment, "attention", lambda *_, **__: None)  # it would look for cuDNN
    kernels = gw.info().kernels
    for op in "route", "sample", "gated_delta", "gated_delta_step":
        assert kernels[op]["backend"] == backend and reason in kernels[op]["reason"]


@on_a_cpu
@pytest.mark.parametrize(
    ("listing", "status", "problems"),
    [("GPU 0: NVIDIA L4 (UUID: GPU-1)", 0, 1), ("No devices were found", 6, 0)],
)
def test_info_tells_of_a_gpu_that_jax_cannot_see(tmp_path, monkeypatch, listing, status, problems):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\nexit {status}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    found = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)
    assert found["versions"]["jax"] == jax.__version__ and len(found["problems"]) == problems
    printed = CliRunner().invoke(app, ["info"]).stdout
    assert "the device is a CPU" in printed
    assert ("(NVIDIA L4), but JAX cannot see it" in printed) == bool(problems)
