"""The GPU kernels pass the real compiler, and its machine code is what they rely on."""

import functools
import re

import jax
import pytest

from gatework.generation.programs import COMPILER_OPTIONS
from tests.compiling import placed
from tests.cuda.conftest import h100
from tests.tpu.test_kernels import CASES, linear

pytestmark = pytest.mark.cuda_compiler
FEW_REGISTERS = 16  # bytes


@pytest.fixture
def compile_kernels(tmp_path, monkeypatch):
    """Gives the assembler's report and the machine code."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def compile_kernels(op, arrays, options):
        call = jax.jit(functools.partial(op, backend="gpu", **options))
        call.lower(*placed(arrays, h100())).compile(COMPILER_OPTIONS)
        return ("".join(p.read_text() for p in tmp_path.glob(g)) for g in ("*.ptxas", "*.sass*"))

    return compile_kernels


@pytest.mark.parametrize("name", [name for name in CASES if "attention" not in name])
def test_compiles(compile_kernels, name):
    report, _ = compile_kernels(*CASES[name])
    assert "sm_90a" in report
    # The assembler warns when it serialises tensor-core work, or ignores a register budget.
    assert not re.search(r"C75\d\d", report)
    if not name.endswith(("odd", "largest")):
        assert max(map(int, re.findall(r"(\d+) bytes spill", report))) <= FEW_REGISTERS


@pytest.mark.parametrize(
    ("format", "dtype", "fused", "separate"),
    [
        ("affine4", "bfloat16", "HFMA2", "HMUL2"),
        ("affine4", "float16", "HFMA2", "HMUL2"),
        ("q8_0", "float16", "FFMA", "FADD"),
    ],
)
def test_dequantizing_rounds_once(compile_kernels, format, dtype, fused, separate):
    op, (x, weight), options = linear(format, 8, 1024, 256, dtype)
    if weight.biases is not None:
        weight = jax.tree.map(lambda a: a if a.dtype == "uint16" else a.update(dtype=dtype), weight)
    _, code = compile_kernels(op, (x, weight), options)
    assert fused in code and separate not in code
