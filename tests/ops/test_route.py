import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework import ops
from tests import references
from tests.conftest import ON_GPU, further, in_all_versions, on_gpu
from tests.ops import combination


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "score", "extras"),
    [
        further((8,), 8, "float32", "softmax", {}),
        further((3, 33), 5, "bfloat16", "softmax", {"normalize": False, "scale": 2.5}),
        in_all_versions((2, 4, 256), 8, "float32", "sigmoid", {"bias": True, "eps": 1e-6}),
        combination((4, 512), 16, "float16", "sigmoid", {"expert_scale": True}),
        combination((5, 64), 1, "float32", "softmax", {"bias": True, "expert_scale": True}),
        further((4099 if ON_GPU else 4, 96), 3, "bfloat16", "sigmoid", {}),
        further((259, 8), 2, "float32", "softmax", {}),
    ],
)
def test_matches_float64(backend, shape, k, dtype, score, extras):
    rng = np.random.default_rng(0)
    logits = jnp.asarray(3 * rng.standard_normal(shape), dtype)
    per_expert = rng.random(shape[-1], np.float32)
    options = {name: per_expert if value is True else value for name, value in extras.items()}
    indices, weights = ops.route(logits, k, score=score, backend=backend, **options)
    expected = references.route(logits, k, score, **options)
    assert (indices.dtype, weights.dtype) == (jnp.int32, jnp.float32)
    np.testing.assert_array_equal(indices, expected[0])
    np.testing.assert_allclose(weights, expected[1], rtol=1e-5)


@pytest.mark.parametrize("score", ["softmax", further("sigmoid")])
def test_order_of_ties_nan_and_infinities(backend, score):
    nan, inf = np.nan, np.inf
    logits = np.array(
        [
            [nan, nan, nan, nan, nan],
            [nan, -inf, 1, -nan, -inf],
            [-0.0, 0.0, -0.0, 0.0, -1],
            [0, -200, -110, -300, -400],  # the scores underflow to a tie; the logits do not
            [5, inf, 100, 90, 0],
            [1, 2, 3, 4, 5],
        ],
        np.float32,
    )
    indices, weights = jax.device_get(ops.route(logits, 4, score=score, backend=backend))
    expected = [[0, 1, 2, 3], [2, 1, 4, 0], [0, 1, 2, 3], [0, 2, 1, 3], [1, 2, 3, 0], [4, 3, 2, 1]]
    np.testing.assert_array_equal(indices, expected)
    assert np.isnan(weights[0]).all() and np.isfinite(weights[2:]).all()
    np.testing.assert_allclose(weights[5], references.route(logits[5], 4, score)[1], rtol=1e-5)


@pytest.mark.exhaustive_if_interpreted
def test_bias_stays_float32(backend):
    bias = np.array([7, 7.004, 7.008, 7.012], np.float32)
    routing = ops.route(jnp.zeros(4, jnp.bfloat16), 2, score="sigmoid", bias=bias, backend=backend)
    assert routing.indices.tolist() == [3, 2]


@pytest.mark.exhaustive_if_interpreted
def test_bias_chooses_but_does_not_weigh(backend):
    logits, bias = jnp.array([4.0, 2, 0, -2]), jnp.array([0, 0.2, 0.4, 0])
    indices, weights = ops.route(logits, 2, score="sigmoid", bias=bias, backend=backend)
    assert indices.tolist() == [1, 0]
    np.testing.assert_allclose(weights, [0.4728, 0.5272], atol=1e-4)


@pytest.mark.exhaustive_if_interpreted
def test_tiny_sum_is_floored(backend):
    weights = ops.route(jnp.array([-20.0, -500]), 2, score="sigmoid", backend=backend).weights
    np.testing.assert_allclose(weights, np.exp([-20, -80]) * 2**14, rtol=1e-5)


@pytest.mark.exhaustive_if_interpreted
def test_vmap_and_gradient(backend):
    logits, gains = np.random.default_rng(1).standard_normal((2, 2, 6)).astype(np.float32)

    def first_weight(logits, gains, scale):
        return ops.route(logits, 3, expert_scale=gains, scale=scale, backend=backend).weights[0]

    gradient = jax.vmap(jax.grad(first_weight), (0, 0, None))
    actual = jax.jit(gradient)(logits, gains, 2.0)
    for row, step in np.ndindex(2, 6):
        nudged = logits[row] + np.outer([1e-6, -1e-6], np.eye(6)[step])
        ends = references.route(nudged, 3, scale=2.0, expert_scale=gains[row])[1][:, 0]
        assert actual[row, step] == pytest.approx((ends[0] - ends[1]) / 2e-6, abs=1e-5)


@pytest.mark.exhaustive_if_interpreted
def test_gradients_with_a_bias(backend):
    arrays = list(np.random.default_rng(2).standard_normal((3, 6), np.float32))

    def loss(route, logits, bias, gains):
        return (route(logits, 3, score="sigmoid", bias=bias, expert_scale=gains)[1] ** 2).sum()

    route = functools.partial(ops.route, backend=backend)
    gradients = jax.grad(functools.partial(loss, route), range(3))(*arrays)
    references.assert_gradients(gradients, functools.partial(loss, references.route), arrays)


@on_gpu
def test_slices_at_any_offset_go_in_and_out():
    route = functools.partial(ops.route, k=4, backend="gpu")
    logits = np.random.default_rng(0).normal(size=(65, 32)).astype(np.float32)
    found = jax.jit(lambda x, out: out.at[1:].set(route(x[1:])[1]))(logits, np.ones((65, 4), "f"))
    np.testing.assert_allclose(found[1:], references.route(logits[1:], 4)[1], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 5}, "k=5 is more than the 4 experts"),
        ({"k": 0}, "k=0"),
        ({"k": 1.5}, "k=1.5"),
        ({"score": "tanh"}, "score='tanh'"),
        ({"bias": np.zeros(3)}, r"bias has shape \(3,\)"),
        ({"logits": np.zeros((2, 4), int)}, "logits has dtype int"),
        ({"eps": -1}, "eps=-1"),
        ({"backend": "cuda"}, "backend='cuda'"),
        ({"logits": np.zeros(513), "backend": "gpu"}, "covers 512 experts"),
    ],
)
def test_errors_name_the_cause(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.route(**{"logits": np.zeros((2, 4)), "k": 2} | change)
