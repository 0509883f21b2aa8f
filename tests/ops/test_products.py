import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework import graphs, ops
from gatework.formats.schemes import quantize_array, scheme
from tests import references
from tests.references import f64, relative_error

BAR = {"float32": 1e-6, "bfloat16": 6e-3, "float16": 1e-3}
swiglu = functools.partial(graphs.swiglu, rounding="once")


@pytest.mark.parametrize("batch", [(), (1, 1), (50,), (0,)])
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        ("float32", "float32"),
        ("bfloat16", "bfloat16"),
        ("float16", "bfloat16"),
        ("float32", "float16"),
    ],
)
def test_linear(batch, dtype, stored):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((*batch, 72)), dtype)
    weight = jnp.asarray(rng.standard_normal((33, 72)), stored)
    assert ops.linear(x, weight).dtype == dtype
    wide = ops.linear(x, weight, out_dtype="float32")
    np.testing.assert_allclose(wide, f64(x) @ f64(weight).T, atol=2e-5)


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("outputs", [32, 96])
def test_partial_tiles(rows, outputs):
    ones = functools.partial(jnp.ones, dtype="bfloat16")
    assert (ops.linear(ones((rows, 544)), ones((outputs, 544))) == 544).all()


def quantized(weight, format, group_size=None):
    return quantize_array(weight, scheme(format, group_size))


@pytest.mark.parametrize(
    ("format", "group", "dtype", "batch"),
    [
        ("q8_0", 32, "bfloat16", (1,)),
        ("q8_0", 32, "float32", (2, 9)),
        ("affine8", 64, "float16", (3,)),
        ("affine8", 128, "float32", ()),
        ("affine4", 64, "bfloat16", (70,)),
        ("affine4", 32, "float32", (1, 1)),
    ],
)
def test_quantized_linear(format, group, dtype, batch):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((*batch, 5 * group)), dtype)
    weight = quantized(jnp.asarray(rng.standard_normal((77, 5 * group)), "bfloat16"), format, group)
    out = ops.linear(x, weight)
    assert out.dtype == dtype
    assert relative_error(out, f64(x) @ f64(weight.dequantize()).T) < BAR[dtype]


@pytest.mark.parametrize(("bits", "rows"), [(2, 1), (3, 4), (5, 1), (6, 0)])
def test_widths_that_have_no_kernel(bits, rows):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((size, 128), np.float32) for size in (rows, 9))
    weight = quantized(weight, f"affine{bits}")
    np.testing.assert_allclose(ops.linear(x, weight), x @ f64(weight.dequantize()).T, atol=2e-5)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 32), (50, 96)])
def test_partial_tiles_of_q8_0(rows, outputs):
    out = ops.linear(jnp.ones((rows, 544)), quantized(jnp.ones((outputs, 544)), "q8_0"))
    np.testing.assert_allclose(out, np.full((rows, outputs), 543.967), atol=1e-3)


def test_quantized_linear_under_vmap_and_grad():
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((rows, 64), np.float32) for rows in (3, 5))
    weight = quantized(weight, "affine4")
    dense = f64(weight.dequantize())
    np.testing.assert_allclose(jax.vmap(ops.linear, (0, None))(x, weight), x @ dense.T, atol=1e-5)
    for rows in x[:1], x:
        gradient = jax.jit(jax.grad(lambda x, w: ops.linear(x, w).sum()))(rows, weight)
        np.testing.assert_allclose(gradient[0], dense.sum(axis=0), atol=1e-5)


def test_float32_is_not_tf32():
    assert (ops.linear(jnp.full((64, 64), 1 + 2**-12), jnp.ones((64, 64))) == 64.015625).all()


@pytest.mark.parametrize("width", [1024, 67])
def test_one_row_under_vmap_and_grad(width):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((rows, width), np.float32) for rows in (3, 5))
    mapped = jax.vmap(ops.linear, (0, None))(x, weight)
    np.testing.assert_allclose(mapped, f64(x) @ f64(weight).T, atol=1e-4)
    np.testing.assert_allclose(ops.linear(x[0], weight), f64(weight) @ x[0], atol=1e-4)
    gradient = jax.grad(lambda row: ops.linear(row, weight).sum())(x[0])
    np.testing.assert_allclose(gradient, weight.sum(axis=0), atol=1e-5)


def test_one_row_makes_no_float32_copy_of_the_weight():
    x, weight = (jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16) for rows in (1, 8192))
    program = jax.jit(functools.partial(ops.linear, out_dtype="float32")).lower(x, weight).compile()
    assert program.memory_analysis().temp_size_in_bytes < weight.size


def expert_inputs(tokens, count, dtype="float32", k=2, width=24, inner=10):
    rng = np.random.default_rng(0)
    shapes = (*tokens, width), (count, 2 * inner, width), (count, width, inner)
    x, gate_up, down = (jnp.asarray(rng.standard_normal(shape) / 2, dtype) for shape in shapes)
    # Skewed: the last experts get most tokens, and some get none.
    logits = rng.standard_normal((*tokens, count)) + np.linspace(0, 6, count)
    return x, ops.Routing(*references.route(logits, k)), gate_up, down


@pytest.mark.parametrize(
    ("tokens", "count", "dtype"),
    [
        ((), 8, "float32"),
        ((3, 37), 7, "float32"),
        ((5,), 16, "bfloat16"),
        ((40,), 64, "float16"),
        ((700,), 3, "bfloat16"),
    ],
)
def test_experts(tokens, count, dtype):
    x, routing, gate_up, down = expert_inputs(tokens, count, dtype)
    out = ops.experts(x, routing, gate_up, down, activation=swiglu)
    assert out.dtype == dtype
    assert relative_error(out, references.experts(x, *routing, gate_up, down)) < BAR[dtype]


@pytest.mark.parametrize(
    ("tokens", "format", "dtype"),
    [((2,), "q8_0", "float32"), ((1,), "affine4", "float16"), ((41,), "affine4", "bfloat16")],
)
def test_quantized_experts(tokens, format, dtype):
    x, routing, *weights = expert_inputs(tokens, 6, dtype, width=96, inner=32)
    weights = [quantized(weight, format, 32) for weight in weights]
    out = ops.experts(x, routing, *weights, activation=swiglu)
    exact = references.experts(x, *routing, *(weight.dequantize() for weight in weights))
    assert relative_error(out, exact) < BAR[dtype]


@pytest.mark.parametrize("gathered_bytes", [1, 7000, 2**28])
def test_experts_as_an_accelerator_runs_them(monkeypatch, gathered_bytes):
    monkeypatch.setattr(sys.modules[ops.experts.__module__], "_GATHERED_BYTES", gathered_bytes)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    x, routing, gate_up, down = expert_inputs((53,), 7)
    # A new function object, so that no earlier trace is reused.
    out = ops.experts(x, routing, gate_up, down, activation=functools.partial(swiglu))
    assert relative_error(out, references.experts(x, *routing, gate_up, down)) < BAR["float32"]


def test_experts_under_vmap_and_grad():
    x, routing, gate_up, down = expert_inputs((2, 9), 4)

    def loss(down):
        run = functools.partial(ops.experts, gate_up=gate_up, down=down, activation=swiglu)
        return jax.vmap(run)(x, routing).sum()

    # The output is linear in `down`.
    slope = (jax.jit(jax.grad(loss))(down) * down).sum()
    assert slope == pytest.approx(references.experts(x, *routing, gate_up, down).sum(), rel=1e-4)


def multiplications(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        if equation.primitive.name == "dot_general":
            contracted = equation.params["dimension_numbers"][0][0]
            sizes = [equation.invars[0].aval.shape[axis] for axis in contracted]
            total += equation.outvars[0].aval.size * np.prod(sizes)
        total += max(map(multiplications, inner), default=0) * equation.params.get("length", 1)
    return total


@pytest.mark.parametrize("count", [4, 64, 1024])
def test_cost_follows_the_experts_chosen(count):
    run = functools.partial(ops.experts, activation=swiglu)
    cost = multiplications(jax.make_jaxpr(run)(*expert_inputs((256,), count)).jaxpr)
    assert 1 <= cost / (256 * 2 * 3 * 24 * 10) <= 2


def test_errors_name_the_cause():
    x, routing, gate_up, down = expert_inputs((2,), 4)
    beyond = routing._replace(indices=np.array([[0, 4], [1, 2]]))
    with pytest.raises(ValueError, match=r"weight has shape \(3, 5\)"):
        ops.linear(np.zeros(4), np.zeros((3, 5)))
    with pytest.raises(ValueError, match="no GPU kernel"):
        ops.linear(np.zeros(4), np.zeros((3, 4)), backend="gpu")
    with pytest.raises(ValueError, match="gate_up has shape"):
        ops.experts(x, routing, gate_up[:, :10], down, activation=swiglu)
    with pytest.raises(ValueError, match=r"routing\.indices=4"):
        ops.experts(x, beyond, gate_up, down, activation=swiglu)
    traced = jax.jit(functools.partial(ops.experts, activation=swiglu))(x, beyond, gate_up, down)
    assert np.isnan(traced[0]).all() and np.isfinite(traced[1]).all()
