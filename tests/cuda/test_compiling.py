"""A program's kernels are found in it, and compile with no arrays."""

import functools

import jax
import pytest

from gatework import ops
from gatework.generation import compiling
from tests.cuda.conftest import h100

pytestmark = pytest.mark.cuda_compiler


def test_a_programs_kernels_compile_apart_from_it(monkeypatch):
    def routed(x):
        return [ops.route(each, k, backend="gpu") for each, k in ((x, 2), (x + 1, 2), (x, 4))]

    lowered = jax.jit(routed).lower(jax.ShapeDtypeStruct((3, 32), "float32", sharding=h100()))
    first, _ = compiling._kernels_of(lowered)
    monkeypatch.setattr(jax, "jit", functools.partial(jax.jit, out_shardings=h100()))
    compiling._compile_alone(first)
    with pytest.raises(jax.errors.JaxRuntimeError, match="parse"):  # so it did compile the module
        compiling._compile_alone(first | {"module": b"damaged", "kernel_hash": bytes(32)})


def test_ptxas_is_asked_for_its_version_once():
    from jax._src.lib.mosaic_gpu import _mosaic_gpu_ext

    logits = jax.ShapeDtypeStruct((3, 999), "float32", sharding=h100())
    jax.jit(lambda x: ops.sample(x, uniform=0.5, top_p=0.9, backend="gpu")).lower(logits)
    asked = _mosaic_gpu_ext._get_ptxas_isa_version.cache_info()
    assert asked.misses == 1 < asked.hits
