import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework.ops import backends
from gatework.ops.delta_layer import Settings, Weights, layer_step
from gatework.ops.explain import explain
from tests import references
from tests.conftest import ON_GPU, further, in_all_versions, kernels_runnable, on_gpu
from tests.references import delta_layer_inputs, f64

EPS, OFFSET = 1e-3, 1.0


@pytest.fixture(params=["xla", "gpu"])
def backend(request):
    if request.param == "gpu" and ON_GPU and (reason := backends.why_not_hopper()):
        pytest.skip(reason)
    with kernels_runnable(request.param):
        yield request.param


def arguments(seed, batch, key_heads, heads, width=4, dtype="float32", size=128):
    *arrays, a_log, dt_bias = delta_layer_inputs(seed, batch, key_heads, heads, size, width)
    rng = np.random.default_rng(seed)
    arrays.append(rng.standard_normal(size))
    projected, history, taps, norm = (jnp.asarray(x, dtype) for x in arrays)
    state = jnp.asarray(rng.standard_normal((batch, heads, size, size), np.float32))
    return projected, history, state, taps, a_log, dt_bias, norm


def flat(backend, key_heads, projected, history, state, *weights):
    settings = Settings((key_heads, state.shape[2]), EPS, OFFSET)
    return layer_step(settings, projected, history, state, Weights(*weights), backend)


def exact(key_heads, *arrays):
    return references.delta_layer(*arrays[:-1], OFFSET + f64(arrays[-1]), key_heads, EPS)


@pytest.mark.parametrize(
    ("dtype", "batch", "key_heads", "heads", "width"),
    [
        in_all_versions("float32", 2, 1, 2, 4),
        further("bfloat16", 1, 2, 4, 4),
        further("float16", 3, 3, 3, 2),
        pytest.param("bfloat16", 1, 16, 32, 4, marks=on_gpu),
        pytest.param("float32", 15, 5, 15, 5, marks=on_gpu),
        pytest.param("bfloat16", 150, 2, 8, 4, marks=on_gpu),
    ],
)
def test_matches_float64(backend, dtype, batch, key_heads, heads, width):
    arrays = arguments(0, batch, key_heads, heads, width, dtype)
    call, kept = jax.jit(functools.partial(flat, backend, key_heads)), [*map(f64, arrays)]
    assert backend in [choice.backend for choice in explain(call, *arrays)]
    results, expected = call(*arrays), exact(key_heads, *arrays)
    assert [x.dtype for x in results] == [dtype, dtype, "float32"]
    tolerance = 1e-5 + 2 * float(jnp.finfo(dtype).eps)
    references.assert_close(results[0], expected[0], tolerance)
    references.assert_close(results[2], expected[2], tolerance)
    np.testing.assert_array_equal(f64(results[1]), expected[1])
    for first, second in zip((*results, *kept), (*call(*arrays), *arrays), strict=True):
        np.testing.assert_array_equal(f64(first), f64(second))


@pytest.mark.exhaustive
def test_gradients_under_vmap(backend):
    arrays = arguments(1, 2, 1, 2)

    def loss(*arrays):
        call = jax.vmap(lambda *own: flat(backend, 1, *own, *arrays[3:]))
        return sum(jnp.sin(x).sum() for x in call(*(x[:, None] for x in arrays[:3])))

    def exact_loss(*arrays):
        return sum(np.sin(x).sum() for x in exact(1, *arrays))

    references.assert_gradients(jax.jit(jax.grad(loss, range(7)))(*arrays), exact_loss, arrays)
