import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from gatework import graphs
from tests import references
from tests.references import f64, sigmoid

pytestmark = pytest.mark.versions

bf16 = ml_dtypes.bfloat16
ROUNDINGS = ["once", "activation", "stepwise"]


@pytest.fixture(params=["direct", "upcast in the caller's jit"])
def call(request):
    def run(graph, *arrays, **options):
        if request.param == "direct":
            return np.asarray(graph(*arrays, **options)).astype(np.float32)
        return np.asarray(jax.jit(lambda *a: graph(*a, **options).astype(jnp.float32))(*arrays))

    return run


def test_the_table_of_values(call):
    i = np.arange(4096, dtype=np.float32)
    gate, x = np.sin(np.float32(0.013) * i).astype(bf16), np.cos(np.float32(0.017) * i).astype(bf16)
    assert call(graphs.geglu, gate, x)[3516] == -0.8203125
    assert call(graphs.geglu, gate, x, rounding="once")[3516] == -0.82421875
    gate, x = np.array([0.010314941], bf16), np.array([-2.96875], bf16)
    assert call(graphs.swiglu, gate, x) == np.float32(-0.015319824)
    assert call(graphs.precise_swiglu, gate, x) == np.float32(-0.015380859)
    assert call(graphs.packed_swiglu, np.concatenate([gate, x])) == np.float32(-0.015380859)
    assert call(graphs.swiglu, np.float32([1]), np.float32([2])) == np.float32(1.4621172)
    assert call(graphs.sigmoid_gate, 0, 4) == 2
    capped = call(graphs.logit_softcap, np.float32([20, -20]), 10)
    assert capped.tolist() == np.float32([9.640276, -9.640276]).tolist()


def in_float64(name, rounding, gate, x):
    def r(value):
        return f64(np.asarray(value).astype(x.dtype))

    g = f64(gate)
    if rounding != "stepwise":
        inner = 2 * np.sqrt(2 / np.pi) * (g + 0.044715 * g**3) if name == "geglu" else g
        activation = sigmoid(inner) * (1 if name == "sigmoid_gate" else g)
        activation = activation.astype(np.float32) if rounding == "once" else r(activation)
        return r(activation * x.astype(activation.dtype))
    if name == "geglu":
        inner = r(r(np.sqrt(2 / np.pi)) * r(g + r(r(0.044715) * r(g**3))))
        return r(r(r(0.5 * g) * r(1 + r(np.tanh(inner)))) * f64(x))
    y = 1 / (1 + r(np.exp(np.abs(g))))
    y = r(np.where(g < 0, y, 1 - y))
    return r((r(g * y) if name == "swiglu" else y) * f64(x))


@pytest.mark.parametrize("name", ["geglu", "swiglu", "sigmoid_gate"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", [bf16, np.float16])
def test_every_gate_rounds_by_the_rule(name, rounding, dtype):
    gate = np.arange(2**16, dtype=np.uint16).view(dtype)
    x = np.random.default_rng(0).standard_normal(2**16).astype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        expected, size = in_float64(name, rounding, gate, x), np.abs(f64(gate))
    graph = getattr(graphs, name)
    actual = f64(jax.jit(lambda *a: graph(*a, rounding=rounding).astype(jnp.float32))(gate, x))
    # CPUs flush float32's subnormals, which are bfloat16's too.
    usable = np.isfinite(expected) & (size > 1e-30) & (np.abs(expected) > 1e-30)
    # A float32 result within its own error of a tie may round the other way.
    assert np.mean(actual[usable] != expected[usable]) < 1e-3
    info = ml_dtypes.finfo(dtype)
    tolerance = {"rtol": 3 * float(info.eps), "atol": 4 * float(info.smallest_subnormal)}
    np.testing.assert_allclose(actual[usable], expected[usable], **tolerance)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_large_inputs_and_gradients(rounding):
    def slope(graph, gate):
        return jax.jit(jax.grad(lambda g: graph(g, jnp.ones_like(g), rounding=rounding).sum()))(
            gate
        )

    gate = np.float16([-14, 300])
    assert graphs.geglu(gate, np.float16(1), rounding=rounding).tolist() == [0, 300]
    assert slope(graphs.geglu, gate).tolist() == [0, 1]
    assert slope(graphs.geglu, np.array([-1e30, 1e30], bf16)).tolist() == [0, 1]
    assert slope(graphs.swiglu, np.float16([-7])).item() == pytest.approx(-5.46e-3, rel=2e-3)
    np.testing.assert_allclose(
        f64(slope(graphs.swiglu, np.array([-90, 90], bf16))), [0, 1], atol=1e-30
    )
    subnormal = graphs.swiglu(np.float16(-10), np.float16(1), rounding=rounding)
    assert float(subnormal) == pytest.approx(-4.53e-4, rel=4e-3)


def test_softcap():
    x = np.float32([5000, -10000, 0, 7, -49, 51])
    assert graphs.logit_softcap(x, 50)[:2].tolist() == [50, -50]
    traces = graphs.logit_softcap.trace_count
    np.testing.assert_allclose(graphs.logit_softcap(x, 30), 30 * np.tanh(f64(x) / 30), rtol=4e-7)
    assert graphs.logit_softcap.trace_count == traces
    slopes = jax.jit(jax.grad(lambda x: graphs.logit_softcap(x, 50.0).sum()))(x)
    np.testing.assert_allclose(slopes, 1 - np.tanh(f64(x) / 50) ** 2, atol=1e-6)
    assert graphs.logit_softcap(x.astype(bf16), np.float32(50)).dtype == bf16


def test_dtypes():
    narrow, wide = np.ones(2, bf16), np.ones(2, np.float32)
    assert graphs.swiglu(narrow, 2.0).dtype == bf16
    assert graphs.precise_swiglu(wide, narrow).dtype == bf16
    assert graphs.precise_swiglu(narrow, narrow, dtype="float32").dtype == "float32"


def test_affine_router():
    rng = np.random.default_rng(0)
    x, scale, weight = (
        rng.standard_normal(shape).astype(bf16) for shape in ((5, 64), 64, (16, 64))
    )
    scale, gains = scale / bf16(8), rng.random(16, np.float32)
    normalized = f64(x) / np.sqrt((f64(x) ** 2).mean(axis=1, keepdims=True) + 1e-6) * f64(scale)
    logits = (f64(normalized.astype(bf16)) @ f64(weight).T).astype(bf16)
    expected = references.route(logits, 8, expert_scale=gains)
    indices, weights = graphs.affine_router(x, scale, weight, gains)
    np.testing.assert_array_equal(indices, expected[0])
    np.testing.assert_allclose(weights, expected[1], rtol=1e-5)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="rounding='twice'"):
        graphs.swiglu(1.0, 1.0, rounding="twice")
    with pytest.raises(TypeError, match="gate has dtype int"):
        graphs.geglu(np.arange(3), np.ones(3))
    with pytest.raises(ValueError, match=r"\[\(3,\), \(4,\)\], do not broadcast"):
        graphs.swiglu(np.ones(3), np.ones(4))
    with pytest.raises(ValueError, match="size 5 cannot be '2\\*n'"):
        graphs.packed_swiglu(np.ones((2, 5)))
