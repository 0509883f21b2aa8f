import json
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from typer.testing import CliRunner

import gatework as gw
from gatework import environment
from gatework.cli import app
from gatework.ops import backends
from gatework.workloads import WORKLOADS, Workload
from tests.ops import combination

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
    ("kind", "capability", "says"),
    [
        ("NVIDIA A100", "8.0", "are compiled for capability 8.0, but not run on such a card"),
        ("Tesla T4", "7.5", None),
        combination("NVIDIA H100", "9.0", "checked and timed on an H100"),
        combination("NVIDIA Thor", "11.0", "not even compiled"),
        combination("AMD Instinct", "gfx942", None),
    ],
)
def test_a_card_gets_the_kernels_that_it_can_run(monkeypatch, kind, capability, says):
    card = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(backends, "default_device", lambda: card)
    for name in "attention", "attention, its gradient":  # they would look for cuDNN
        monkeypatch.delitem(WORKLOADS, name)
    info = gw.info()
    fp8 = "linear, fp8 inputs", "linear, fp8 inputs from a norm"
    for name in *fp8, "gated_delta_step, a whole layer":
        assert info.kernels.pop(name)["backend"] == ("gpu" if "H100" in kind else "xla")
    assert {own["backend"] for own in info.kernels.values()} == {"gpu" if says else "xla"}
    assert (says or f"{kind} is not") in repr(info)


@pytest.mark.parametrize(
    ("kernel", "status", "says"),
    [
        (lambda x: x * 1.001, 0, "1.0e-03"),
        (lambda x: x * 1.1, 1, "scale has an error above"),
        (lambda x: x * jnp.nan, 1, "scale has an error above"),
        (lambda x: x[5, 5], 1, "scale raised IndexError"),
    ],
)
def test_check_tells_a_wrong_kernel_from_a_right_one(monkeypatch, kernel, status, says):
    def call(x, backend):
        return x, x if backend == "xla" else kernel(x)

    monkeypatch.setitem(WORKLOADS, "scale", Workload(call, lambda: (jnp.arange(9.0),)))
    monkeypatch.setattr(
        environment, "_kernels", lambda: {"scale": {"backend": "gpu", "reason": ""}}
    )
    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == status and says in result.stdout and jax.__version__ in result.stdout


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
