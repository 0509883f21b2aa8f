"""A one-token step with prologues and epilogues computes what it did without them."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

from gatework import graphs, ops
from gatework.formats.policy import ROUNDINGS
from gatework.ops.fusion import fused
from gatework.ops.norm import scaled_norm
from tests import references
from tests.conftest import kernels_runnable, on_gpu
from tests.ops import combination
from tests.ops.test_products import OTHER_FORMATS, expert_inputs, quantized
from tests.references import assert_close, f64

linear = functools.partial(ops.linear, backend="gpu")


def in_one_step(function):
    return jax.jit(lambda *arrays: fused("gpu", lambda: function(*arrays)))


def outside_kernels(function, *arrays):
    """How often each primitive stands in the trace. A kernel counts under its own name."""

    def names(jaxpr):
        for equation in jaxpr.eqns:
            if (name := equation.primitive.name) in ("mpmd_map", "pallas_call", "core_map"):
                yield equation.params["name"]
                continue
            yield name
            if inner := next(core.jaxprs_in_params(equation.params), None):
                yield from names(inner)

    return collections.Counter(names(jax.make_jaxpr(function)(*arrays).jaxpr))


def random(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [
        jnp.asarray(rng.standard_normal(s) * s[-1] ** (-0.5 * (len(s) == 2)), dtype) for s in shapes
    ]


def normed(x, weight):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * (1 + f64(weight))


def feed_forward(x, branch, scale, gate_up, down):
    x = x + branch
    gate, up = jnp.split(linear(scaled_norm(x, scale, 1e-6, 1.0, "gpu"), gate_up), 2, axis=-1)
    return x, linear(graphs.swiglu(gate, up, rounding="once"), down)


@pytest.mark.parametrize(
    ("format", "dtype", "hidden", "inner"),
    [
        pytest.param("q8_0", "bfloat16", 128, 32, marks=pytest.mark.versions),
        combination(None, "float32", 256, 41),
        combination("affine4", "bfloat16", 1152, 64),
        *(
            pytest.param(format, dtype, *sizes, marks=on_gpu)
            for format, dtype in [
                (None, "float16"),
                *((f, "bfloat16") for f in (None, "q8_0", "affine4")),
            ]
            for sizes in ((2816, 2112), (4096, 12288), (8192, 64), (8192, 2112), (128, 20032))
        ),
        *(pytest.param(format, "bfloat16", 4352, 2304, marks=on_gpu) for format in OTHER_FORMATS),
    ],
)
def test_a_feed_forward_network_is_two_kernels(format, dtype, hidden, inner):
    shapes = (1, 1, hidden), (1, 1, hidden), (hidden,), (2 * inner, hidden), (hidden, inner)
    x, branch, scale, *weights = random(dtype, *shapes)
    weights = [quantized(weight, format) if format else weight for weight in weights]
    run = in_one_step(feed_forward)
    with kernels_runnable():
        residual, out = run(x, branch, scale, *weights)
        counts = outside_kernels(run, x, branch, scale, *weights)
    assert counts["row_product_kernel"] == 2 and not counts["reduce_sum"]
    assert counts["logistic"] == (dtype == "float16")  # whose exact rounding takes integer steps
    np.testing.assert_array_equal(residual, np.asarray(x) + np.asarray(branch))
    gate_up, down = (f64(weight.dequantize() if format else weight) for weight in weights)
    gate, up = np.split(normed(f64(residual), scale) @ gate_up.T, 2, axis=-1)
    bar = {"float32": 2e-6, "bfloat16": 8e-3, "float16": 1e-3}[dtype]
    assert_close(out, gate / (1 + np.exp(-gate)) * up @ down.T, bar)
    if jax.default_backend() == "gpu":  # where a race would show
        assert np.array_equal(out, run(x, branch, scale, *weights)[1])


@pytest.mark.exhaustive
def test_a_mixture_and_the_next_product_are_three_kernels():
    x, routing, *experts = expert_inputs((1,), 8, k=6, width=128, inner=16)
    scale, weight = random("float32", (128,), (9, 128))

    def layer(x, indices, weights):
        out = ops.experts(x, (indices, weights), *experts, activation=graphs.swiglu, backend="gpu")
        return linear(scaled_norm(x + out, scale, 1e-6, 1.0, "gpu"), weight)

    with kernels_runnable():
        out = (run := in_one_step(layer))(x, *routing)
        unknown = run(x, jnp.asarray(routing.indices).at[0, 3].set(8), routing.weights)
        counts = outside_kernels(run, x, *routing)
    assert (counts["row_product_kernel"], counts["formula_kernel"], counts["add"]) == (3, 0, 0)
    mixed = references.experts(x, *routing, *experts)
    assert_close(out, normed(f64(x) + mixed, scale) @ f64(weight).T, 2e-6)
    assert np.isnan(unknown).all()


@pytest.mark.exhaustive
def test_a_norm_of_many_vectors_is_a_kernel_of_its_own():
    *xs, scale, weight = random("float32", *[(1, 1, 128)] * 5, (128,), (9, 128))
    run = in_one_step(lambda xs: linear(scaled_norm(sum(xs), scale, 1e-6, 1.0, "gpu"), weight))
    with kernels_runnable():
        out, counts = run(xs), outside_kernels(run, xs)
    assert (counts["row_product_kernel"], counts["formula_kernel"], counts["add"]) == (1, 1, 0)
    assert_close(out, normed(sum(map(f64, xs)), scale) @ f64(weight).T, 2e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("format", "hidden", "inner"), [(None, 384, 37), ("affine4", 1152, 192)])
def test_workers_take_slabs_in_turn(monkeypatch, format, hidden, inner):
    monkeypatch.setattr("gatework.pallas_kernels.gpu.products.cuts._STAYING_OUTPUTS", 1)
    jax.clear_caches()
    test_a_feed_forward_network_is_two_kernels(format, "bfloat16", hidden, inner)
    jax.clear_caches()


def by_halves(y):
    return jnp.split(y, 2, axis=-1)


UNUSUAL = {
    "a sum of a broadcast": lambda x, w: linear(x * jnp.broadcast_to(x[0, 3], x.shape).sum(), w),
    "only a broadcast sum": lambda x, w: linear(jnp.broadcast_to(x.sum(), x.shape), w),
    "a transposing reshape": lambda x, w: linear(
        jax.lax.reshape((x / x.sum()).reshape(2, 64), x.shape, (1, 0)), w
    ),
    "an unaligned slice": lambda x, w: linear(jnp.tile(x, 2)[:, 3:131] / x.sum(), w),
    "a strided slice": lambda x, w: linear(
        jax.lax.slice(jnp.tile(x, 2), (0, 0), (1, 256), (1, 2)) / x.sum(), w
    ),
    "a mask from elsewhere": lambda x, w: linear(jnp.where(jnp.isfinite(x), x, 0) / x.sum(), w),
    "a product used twice": lambda x, w: (y := linear(x, w), jnp.exp(y) * 2),
    "one half": lambda x, w: jnp.exp(by_halves(linear(x, w))[1]),
    "a half used twice": lambda x, w: ((h := by_halves(linear(x, w)))[0] * h[1], h[0]),
    "an outer product": lambda x, w: (y := linear(x, w)) * y.reshape(-1, 1),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_arithmetic_keeps_its_meaning(name):
    x, weight = random("float32", (1, 128), (8, 128))
    x, weight = jnp.abs(x), quantized(weight, "q8_0")
    with kernels_runnable():
        found, expected = (run(UNUSUAL[name])(x, weight) for run in (in_one_step, jax.jit))
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-7), found, expected
    )


@pytest.mark.exhaustive
def test_under_vmap_and_grad():
    xs, scale, *weights = random("float32", (2, 1, 128), (128,), (64, 128), (8, 32))
    weights = [quantized(weight, "q8_0") for weight in weights]

    def loss(x):
        return (feed_forward(x, x, scale, *weights)[1] ** 2).sum()

    with kernels_runnable():
        found, expected = (
            jax.vmap(jax.value_and_grad(run(loss)))(xs) for run in (in_one_step, jax.jit)
        )
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5), found, expected
    )


@on_gpu
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_an_epilogue_keeps_the_bits_of_every_rounding(name, rounding):
    """For each finite bfloat16 gate. The product only picks a weight's first column."""
    gates = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    gates = np.where(np.isfinite(np.float32(gates)), gates, 0).astype(jnp.bfloat16)
    ups = np.asarray(random("bfloat16", gates.shape)[0])
    weight = np.pad(np.concatenate([gates, ups])[:, None], ((0, 0), (0, 7)))
    activation = functools.partial(getattr(graphs, name), rounding=rounding)
    run = in_one_step(lambda x, weight: activation(*by_halves(linear(x, weight))))
    x = jnp.eye(1, 8, dtype=jnp.bfloat16)
    assert not outside_kernels(run, x, weight)["mul"]
    np.testing.assert_array_equal(np.float32(run(x, weight)[0]), np.float32(activation(gates, ups)))
