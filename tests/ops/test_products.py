import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework import graphs, ops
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


def expert_inputs(tokens, count, dtype="float32", k=2):
    rng = np.random.default_rng(0)
    shapes = (*tokens, 24), (count, 2 * 10, 24), (count, 24, 10)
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
