import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework.ops import backends
from gatework.ops.delta_layer import Memory, Settings, Weights, layer_step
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
    out, memory = layer_step(
        settings, projected, Memory(history, state), Weights(*weights), backend
    )
    return out, *memory[:2]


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


@pytest.mark.parametrize(
    ("dtype", "batch", "length", "key_heads", "heads", "lags"),
    [
        further("float32", 1, 3, 1, 2, True),
        further("float32", 2, 2, 1, 1, False),
        pytest.param("bfloat16", 1, 5, 16, 32, True, marks=on_gpu),
        pytest.param("float16", 3, 8, 3, 9, True, marks=on_gpu),
    ],
)
def test_a_few_tokens_follow_those_that_wait(backend, dtype, batch, length, key_heads, heads, lags):
    _, history, state, *weights = arguments(0, batch, key_heads, heads, dtype=dtype)
    tokens = arguments(1, batch * length, key_heads, heads, dtype=dtype)[0].reshape(
        batch, length, -1
    )
    _, k, v, g, beta = references.delta_inputs(2, batch, length, key_heads, heads, 128, 128)
    pending = (jnp.asarray(k, dtype), jnp.asarray(v, dtype), g, beta) if lags else ()
    history = jnp.pad(history, ((0, 0), ((length - 1) * lags, 0), (0, 0)), constant_values=3)
    settings, memory = Settings((key_heads, 128), EPS, OFFSET), Memory(history, state, pending)
    out, after = layer_step(settings, tokens, memory, Weights(*weights), backend)

    tolerance = 1e-5 + 2 * float(jnp.finfo(dtype).eps)
    now = lagging = references.gated_delta(k, *pending, state)[1] if lags else state
    past = history[:, -3:]
    for t in range(length):
        inputs = references.convolved_token(tokens[:, t, None], past, *weights[:3], key_heads)
        expected, past, now = exact(key_heads, tokens[:, t, None], past, now, *weights)
        references.assert_close(out[:, t, None], expected, tolerance)
        for kept, value in zip(after.pending, inputs[1:], strict=False):
            references.assert_close(kept[:, t, None], value, tolerance)
    references.assert_close(after.state, lagging if lags else now, tolerance)
    both = np.concatenate([f64(history), f64(tokens)[..., : history.shape[2]]], axis=1)
    np.testing.assert_array_equal(f64(after.history), both[:, length:])
    assert len(after.pending) == len(pending)


@pytest.mark.exhaustive
def test_gradients_under_vmap(backend):
    arrays = arguments(1, 2, 1, 2)

    def loss(*arrays):
        call = jax.vmap(lambda *own: flat(backend, 1, *own, *arrays[3:]))
        return sum(jnp.sin(x).sum() for x in call(*(x[:, None] for x in arrays[:3])))

    def exact_loss(*arrays):
        return sum(np.sin(x).sum() for x in exact(1, *arrays))

    references.assert_gradients(jax.jit(jax.grad(loss, range(7)))(*arrays), exact_loss, arrays)
