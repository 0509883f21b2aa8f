"""Each private name of JAX that we use still does what we need, and a CPU needs none of them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.interpreters import mlir
from jax.sharding import PartitionSpec
from jaxlib.mlir import ir

import gatework as gw
from benchmarks.other_card import lower_as
from gatework import internals
from tests.ops.test_products import quantized

pytestmark = pytest.mark.versions

ON_A_CPU = {"JAX_PLATFORMS": "cpu"}


def test_no_other_file_uses_a_private_name():
    private = re.compile(
        r"\b(jax|jaxlib|flax|nnx|lax|pl|plgpu|pltpu|mgpu)(\.\w+)*\._(?!_)|[( ]_\w+="
    )
    files = Path(internals.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["internals.py"]


def test_interpreter_parameters():
    assert internals.interpreter_parameters() is None
    with plgpu.force_gpu_interpret_mode(parameters := plgpu.InterpretGPUParams()):
        assert internals.interpreter_parameters() is parameters
    with pltpu.force_tpu_interpret_mode(parameters := pltpu.InterpretParams()):
        assert internals.interpreter_parameters() is parameters


def test_without_shard_map_checks():
    def varying_axes(x):
        checked = jax.typeof(jax.lax.axis_index("rows")).manual_axis_type.varying
        with internals.without_shard_map_checks():
            unchecked = jax.typeof(jax.lax.axis_index("rows")).manual_axis_type.varying
        assert (checked, unchecked) == ({"rows"}, set())
        return x

    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], ("rows",)), PartitionSpec("rows")
    jax.eval_shape(
        jax.shard_map(varying_axes, mesh=mesh, in_specs=rows, out_specs=rows), np.ones(1)
    )


@pytest.mark.parametrize("mask", ["CAUSAL", "PADDING"])
def test_cudnn_attention(monkeypatch, mask):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    counts = dict.fromkeys(["q_seqlen", "kv_seqlen"], np.int32([8]))
    options = counts if mask == "PADDING" else {"sliding_window_length": 4}

    def attend(x):
        return internals.cudnn_attention(
            x, x, x, mask=mask, scale=1.0, return_residual=True, **options
        )

    out, logsumexp = jax.eval_shape(attend, jax.ShapeDtypeStruct((1, 8, 2, 64), jnp.bfloat16))
    assert (out.shape, logsumexp.shape, logsumexp.dtype) == ((1, 8, 2, 64), (1, 2, 8), "float32")


def test_canonical_layout():
    # Four warps of one row each; the lanes' axis of size 1 has to go.
    layout = internals.canonical_layout([(4, 32, 8), (1, 32, 8)], warps=-6, lanes=(-3, -2))
    assert layout.vector_length == 8 and len(layout.lane_dims) == 1
    assert np.prod(layout.registers_shape((8, 32, 8))) == 2


def test_from_registers():
    with mlir.make_ir_context(), ir.Location.unknown(), ir.InsertionPoint(ir.Module.create().body):
        one = mgpu.c(1, ir.F32Type.get())
        ones = mgpu.FragmentedArray.splat(one, (64, 8), mgpu.WGMMA_LAYOUT)
        again = internals.from_registers(ones.registers, ones.layout)
        assert (again.shape, again.layout, again.is_signed) == ((64, 8), mgpu.WGMMA_LAYOUT, None)


def test_a_kernel_lowers_for_an_a100(monkeypatch):
    """That takes `gpu_architecture` and `address_of`."""
    lower_as("8.0", monkeypatch.setattr)
    assert internals.gpu_architecture() == (8, 0)
    # No other test has this shape, and so none gets this trace.
    x, weight = jnp.ones((11, 192), "bfloat16"), quantized(np.ones((72, 192), "f"), "q8_0")
    traced = jax.jit(lambda *arrays: gw.ops.linear(*arrays, backend="gpu")).trace(x, weight)
    assert "address_of" in str(traced.jaxpr) and "wgmma" not in str(traced.jaxpr)
    assert "product_kernel" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_use_compilation_store(monkeypatch):
    from jax._src import compilation_cache

    monkeypatch.setattr(compilation_cache, "_cache", None)  # and put back afterwards
    monkeypatch.setattr(compilation_cache, "_cache_initialized", True)
    internals.use_compilation_store(store := object())
    assert compilation_cache._get_cache(jax.devices()[0].client) is store


def test_decompress_executable():
    from jax._src.compilation_cache import compress_executable

    entry = compress_executable(program := bytes(range(256)))
    assert internals.decompress_executable(entry) == program
    with pytest.raises(Exception, match=r"(?i)decompress|truncated|ended"):
        internals.decompress_executable(entry[:-20])


@pytest.mark.exhaustive
def test_a_cpu_needs_no_kernel_and_no_private_name():
    script = """
import sys, jax, numpy as np
for name in "pallas", "mosaic":
    sys.modules[f"jax.experimental.{name}"] = None  # importing it now raises
from gatework import internals
for name, value in list(vars(internals).items()):
    if getattr(value, "__module__", None) == internals.__name__:
        delattr(internals, name)
import gatework as gw
assert gw.info().kernels["experts"]["backend"] == "xla"
model = jax.eval_shape(lambda: gw.from_config("tiny-qwen3.5-moe", quantize="q8_0"))
jax.jit(lambda model, tokens: model(tokens)).lower(model, np.ones((1, 1), np.int32))
assert gw.ops.route(np.float32([1, 3, 2]), 1).indices == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | ON_A_CPU)
