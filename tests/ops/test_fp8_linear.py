import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from gatework.formats.quantized import from_file, to_file
from gatework.formats.scaled import Scaled
from gatework.ops import backends
from gatework.ops.explain import explain
from gatework.ops.fp8_linear import fp8_linear
from tests.conftest import ON_GPU, kernels_runnable, on_gpu
from tests.ops import combination
from tests.ops.test_products import quantized
from tests.references import assert_close, f64

E4M3 = "float8_e4m3fn"
FORMATS = {
    "plain": E4M3,
    "row": Scaled(E4M3),
    "group": Scaled(E4M3, 128),
    "tensor": Scaled(E4M3, "tensor", bounds=(-7.0, 5.0)),
}


@pytest.fixture
def no_other_card():
    if ON_GPU and (reason := backends.why_not_hopper()):
        pytest.skip(reason)


def rounded(x, name):
    """Each element times its scale, in float64."""
    blocks = np.float32(x).reshape(len(x), -1, 128 if name == "group" else x.shape[1])
    peaks = {"plain": 448, "tensor": 7}.get(name) or np.abs(blocks).max(axis=-1, keepdims=True)
    scales = np.float32(peaks) / np.float32(448)
    elements = np.clip(blocks / np.where(scales > 0, scales, 1), -448, 448)
    return (f64(elements.astype(ml_dtypes.float8_e4m3fn)) * scales).reshape(x.shape)


def operands(rows, outputs, width, dtype="bfloat16"):
    """No two rows of x, and no two groups of the weight, have scales alike. One row is zero."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, width)) * rng.uniform(0.1, 9, (rows, 1))
    x[1] = 0
    weight = quantized(jnp.asarray(rng.standard_normal((outputs, width)), dtype), "fp8")
    codes, scales = to_file(weight)
    scales *= np.float32(rng.uniform(0.2, 2, scales.shape))
    return jnp.asarray(x, dtype), from_file((codes, scales), weight.packed_format, 128)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        combination("row", (259, 70, 384)),
        combination("group", (256, 136, 256)),
        *(
            pytest.param(name, sizes, marks=on_gpu)
            for name in FORMATS
            for sizes in ((2100, 4100, 2816), (256, 9, 128, "float16"))
        ),
    ],
)
@pytest.mark.usefixtures("no_other_card")
def test_the_kernel_multiplies_the_rounded_values(name, sizes):
    x, weight = operands(*sizes)
    run = functools.partial(fp8_linear, format=FORMATS[name], out_dtype=x.dtype, backend="gpu")
    with kernels_runnable():
        out = run(x, weight)
    expected = rounded(x, name) @ f64(weight.dequantize()).T
    assert not np.asarray(out[1]).any()
    assert_close(np.delete(f64(out), 1, 0), np.delete(expected, 1, 0), 2.5e-3)
    if jax.default_backend() == "gpu":  # where a race would show
        assert np.array_equal(out, run(x, weight))


@on_gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.usefixtures("no_other_card")
def test_the_kernel_rounds_each_input_as_the_format_does(name):
    x = operands(300, 8, 256)[0].at[2, 5].set(jnp.nan)
    identity = quantized(jnp.eye(256) * 448, "fp8")
    out = f64(fp8_linear(x, identity, FORMATS[name], out_dtype=x.dtype, backend="gpu"))
    assert np.isnan(out[2]).all()
    np.testing.assert_allclose(out[3:], 448 * rounded(x[3:], name), rtol=2**-8)


@pytest.mark.parametrize(
    ("rows", "format", "op"),
    [(256, "fp8", "fp8_linear"), (8, "fp8", "linear"), (256, "q8_0", "linear")],
)
def test_other_products_round_and_then_multiply(monkeypatch, rows, format, op):
    x, weight = operands(rows, 8, 128)
    weight = quantized(weight.dequantize(), format)
    run = functools.partial(fp8_linear, format=FORMATS["row"], out_dtype=x.dtype)
    expected = rounded(x, "row") @ f64(weight.dequantize()).T
    assert_close(run(x, weight, backend="xla")[2:], expected[2:], 6e-3)
    monkeypatch.setattr("gatework.ops.backends.why_not_hopper", lambda: None)
    assert [call.op for call in explain(run, x, weight, backend="auto")] == [op]
