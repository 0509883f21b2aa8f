"""What "auto" picks on a card that is no Hopper passes the real compiler for that card."""

import multiprocessing
import re
import types

import jax
import pytest

from gatework.layers.calls import COMPILER_OPTIONS
from gatework.ops import backends
from gatework.workloads import WORKLOADS
from tests.compiling import placed
from tests.cuda.conftest import SHARED_KIB, card
from tests.test_environment import PORTABLE

pytestmark = pytest.mark.cuda_compiler


def compile_for(capability):
    from jax.experimental.mosaic.gpu import utils

    kind = types.SimpleNamespace(platform="gpu", device_kind="It", compute_capability=capability)
    backends.default_device = lambda: kind
    utils._infer_arch = lambda: tuple(map(int, capability.split(".")))
    arrays = {name: jax.eval_shape(WORKLOADS[name].arrays) for name in PORTABLE}
    every = jax.jit(lambda arrays: [WORKLOADS[name].call(*own) for name, own in arrays.items()])
    every.lower(placed(arrays, card(capability))).compile(COMPILER_OPTIONS)


@pytest.mark.parametrize("capability", sorted(SHARED_KIB.keys() - {"9.0"}))
def test_the_portable_kernels_compile(monkeypatch, tmp_path, capability):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # Mosaic keeps its first card
        pool.apply(compile_for, (capability,))
    reports = [path.read_text() for path in tmp_path.glob("*.ptxas")]
    assert len(reports) == len(PORTABLE) + 1  # experts take two products
    for report in reports:
        assert f"sm_{capability.replace('.', '')}" in report
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
