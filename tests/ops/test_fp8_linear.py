import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from gatework import graphs
from gatework.formats.policy import ROUNDINGS
from gatework.formats.quantized import from_file, to_file
from gatework.formats.scaled import Scaled
from gatework.ops import backends
from gatework.ops.explain import explain
from gatework.ops.fp8_linear import fp8_linear
from gatework.ops.norm import scaled_norm
from tests.conftest import ON_GPU, kernels_runnable, on_gpu
from tests.ops import combination
from tests.ops.test_fusion import in_one_step, outside_kernels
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


@pytest.mark.parametrize(
    ("tokens", "width", "rounding"),
    [
        combination((2, 129), 128, "once"),
        *(pytest.param((1, 515), 12288, rounding, marks=on_gpu) for rounding in ROUNDINGS),
        pytest.param((2, 130), 11008, "stepwise", marks=on_gpu),
    ],
)
@pytest.mark.usefixtures("no_other_card")
def test_a_gated_activation_is_the_prologue_of_the_rounding(tokens, width, rounding):
    x, weight = operands(np.prod(tokens), 64, width)
    both = jnp.concatenate([x / 4 + 1, x[::-1] + 1], axis=1).reshape(*tokens, -1)
    run = functools.partial(fp8_linear, format=FORMATS["row"], out_dtype=x.dtype, backend="gpu")

    def activated(both):
        return graphs.swiglu(*jnp.split(both, 2, axis=-1), rounding=rounding)

    step = in_one_step(lambda both: run(activated(both), weight))
    with kernels_runnable():
        found, again = step(both), step(both)
    expected = rounded(activated(both).reshape(x.shape), "row") @ f64(weight.dequantize()).T
    assert_close(found.reshape(expected.shape), expected, 2.5e-3)
    assert np.array_equal(found, again)
    assert "split" not in outside_kernels(step, both)


def normed(x, branch, scale):
    x += branch
    return scaled_norm(x, scale, 1e-6, 1.0, "xla"), x


@pytest.mark.parametrize(
    ("tokens", "width"),
    [
        combination((2, 129), 128),
        *(pytest.param(*x, marks=on_gpu) for x in [((1, 4096), 4096), ((3, 301), 2816)]),
        pytest.param((1, 384), 384, marks=on_gpu),
    ],
)
@pytest.mark.usefixtures("no_other_card")
def test_a_norm_is_the_prologue_of_the_rounding(tokens, width):
    x, weight = operands(np.prod(tokens), 64, width)
    arrays = x.reshape(*tokens, -1), x[::-1].reshape(*tokens, -1), x[0] / 32
    run = functools.partial(fp8_linear, format=FORMATS["row"], out_dtype=x.dtype, backend="gpu")

    def layer(*arrays):
        inputs, stream = normed(*arrays)
        return run(inputs, weight), stream

    with kernels_runnable():
        (found, stream), again = (in_one_step(layer)(*arrays) for _ in range(2))
    np.testing.assert_array_equal(stream, (f64(arrays[0]) + f64(arrays[1])).astype(x.dtype))
    stream = f64(stream).reshape(x.shape)
    inputs = stream / np.sqrt(np.mean(stream**2, 1, keepdims=True) + 1e-6) * (1 + f64(arrays[2]))
    expected = rounded(inputs.astype(x.dtype), "row") @ f64(weight.dequantize()).T
    assert_close(found.reshape(expected.shape), expected, 4e-3)
    assert np.array_equal(found, again[0])
    assert "rsqrt" not in outside_kernels(in_one_step(layer), *arrays)


ACROSS_ROWS = {
    "a sum over tokens": lambda x, v: x / x.sum(axis=1)[..., None],
    "a vector along tokens": lambda x, v: x * v[None, :, None] / x.sum(axis=2, keepdims=True),
    "sums along a row": lambda x, v: x / x.sum(axis=2)[:, None],
    "a vector as sums": lambda x, v: x / (x.sum(axis=2) + v[None])[..., None],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ACROSS_ROWS)
@pytest.mark.usefixtures("no_other_card")
def test_tokens_are_not_taken_for_elements_when_they_are_as_many(name):
    x, weight = operands(256, 8, 256)
    arrays = abs(x[None]).astype("f") + 1, abs(x[0]).astype("f") * 300
    run = functools.partial(fp8_linear, format=FORMATS["row"], out_dtype=x.dtype, backend="gpu")
    with kernels_runnable():
        found = in_one_step(lambda *a: run(ACROSS_ROWS[name](*a).astype(x.dtype), weight))(*arrays)
    inputs = ACROSS_ROWS[name](*map(f64, arrays))[0].astype(x.dtype)
    assert_close(found[0], rounded(inputs, "row") @ f64(weight.dequantize()).T, 6e-3)


@on_gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.usefixtures("no_other_card")
def test_the_kernel_rounds_each_input_as_the_format_does(name):
    x = operands(3000, 8, 256)[0].at[2, 5].set(jnp.nan)
    if name in ("plain", "tensor"):  # a fixed scale saturates
        x = x.at[4, :2].set(jnp.array([jnp.inf, -3e38], x.dtype))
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
