"""Every kernel passes the real compiler for each card that is no Hopper, in its shared memory."""

import functools
import multiprocessing
import re

import jax
import pytest

from benchmarks.other_card import SHARED_KIB, lower_as
from gatework.layers.calls import COMPILER_OPTIONS
from gatework.workloads import WORKLOADS
from tests.compiling import placed
from tests.cuda.conftest import card
from tests.cuda.test_kernels import CASES, delta_gradient

pytestmark = pytest.mark.cuda_compiler

# What takes the most shared memory or registers, and what the workloads leave out.
FURTHER = (
    *("attention largest", "attention in fp8", "delta largest", "linear largest"),
    *("linear q4_k 16", "linear affine3 2048", "experts bfloat16 65536", "sample largest"),
    *("formula", "linear nvfp4 1"),
)
# A prefill's attention is cuDNN's, and the last needs a Hopper.
LEFT_OUT = "attention", "attention, its gradient", "gated_delta_step, a whole layer"
MOST_SPILLED = 160  # bytes
HOPPER_ALONE = r"wgmma|cp\.async\.bulk|setmaxnreg|barrier\.cluster|mapa"


def compile_for(capability):
    lower_as(capability)
    own = (work for name, work in WORKLOADS.items() if name not in LEFT_OUT)
    calls = [(w.call, jax.eval_shape(w.arrays), {}) for w in own]
    calls += [*map(CASES.get, FURTHER), delta_gradient(1, 128, 2, 4, 64, 64)]
    for op, arrays, options in calls:
        call = jax.jit(functools.partial(op, backend="gpu", **options))
        call.lower(*placed(arrays, card(capability))).compile(COMPILER_OPTIONS)


@pytest.mark.parametrize("capability", sorted(SHARED_KIB.keys() - {"9.0"}))
def test_every_kernel_compiles(monkeypatch, tmp_path, capability):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # Mosaic keeps its first card
        pool.apply(compile_for, (capability,))
    reports = [path.read_text() for path in tmp_path.glob("*.ptxas")]
    assert len(reports) > len(WORKLOADS) + len(FURTHER)
    for report in reports:
        assert f"sm_{capability.replace('.', '')}" in report
        assert max(map(int, re.findall(r"(\d+) bytes spill", report))) <= MOST_SPILLED, report
    assert not any(re.search(HOPPER_ALONE, path.read_text()) for path in tmp_path.glob("*.ptx"))
