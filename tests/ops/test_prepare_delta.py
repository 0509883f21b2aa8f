import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework.ops.explain import explain
from gatework.ops.prepare_delta import prepare_delta
from tests import references
from tests.conftest import further, in_all_versions, kernels_runnable, on_gpu
from tests.references import convolved_token, delta_layer_inputs, f64


@pytest.fixture(params=["xla", "gpu"])
def backend(request):
    with kernels_runnable(request.param):
        yield request.param


def flat(backend, keys, *arrays):
    inputs, history = prepare_delta(*arrays, keys=keys, backend=backend)
    return *inputs, history


@pytest.mark.parametrize(
    ("dtype", "batch", "key_heads", "heads", "size", "width"),
    [
        in_all_versions("float32", 2, 4, 8, 32, 4),
        further("bfloat16", 1, 16, 32, 128, 4),
        further("float16", 3, 4, 12, 64, 2),
        further("bfloat16", 1, 4, 4, 256, 5),
    ],
)
def test_matches_float64(backend, dtype, batch, key_heads, heads, size, width):
    *arrays, a_log, dt_bias = delta_layer_inputs(0, batch, key_heads, heads, size, width)
    arrays = *(jnp.asarray(x, dtype) for x in arrays), a_log, dt_bias
    call = functools.partial(flat, backend, (key_heads, size))
    assert [choice.backend for choice in explain(call, *arrays)] == [backend]
    results, exact = jax.jit(call)(*arrays), convolved_token(*arrays, key_heads)
    assert [x.dtype for x in results] == [dtype] * 3 + ["float32"] * 2 + [dtype]
    for actual, expected in zip(results[:5], exact, strict=False):
        one_rounding = float(jnp.finfo(actual.dtype).eps) / 2
        np.testing.assert_allclose(f64(actual), expected, one_rounding + 2e-6, 2e-6)
    np.testing.assert_array_equal(f64(results[5]), exact[5])
    np.testing.assert_array_equal(f64(arrays[1])[:, 1:], exact[5][:, :-1])  # the caller's is kept


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [5, 40])
def test_the_kernel_takes_a_padded_sequence(length):
    _, history, *rest = delta_layer_inputs(0, 2, 4, 4, 32)
    tokens = delta_layer_inputs(1, 2 * length, 4, 4, 32)[0].reshape(2, length, -1)
    counts = np.int32([length, length - 3])
    with kernels_runnable():
        inputs, after = prepare_delta(
            tokens, history, *rest, keys=(4, 32), counts=counts, backend="gpu"
        )
    for t in range(length):
        *exact, moved = convolved_token(tokens[:, t : t + 1], history, *rest, 4)
        real = t < counts
        for actual, expected in zip(inputs, exact, strict=True):
            np.testing.assert_allclose(f64(actual)[real, t], expected[real, 0], 1e-5, 2e-6)
        history = np.where(real[:, None, None], moved, history)
    np.testing.assert_array_equal(after, history)


@on_gpu
def test_a_history_that_is_a_slice_is_read_and_its_whole_is_kept():
    projected, history, *rest = delta_layer_inputs(0, 1, 4, 8, 32)
    longer = np.pad(history, ((0, 0), (4, 0), (0, 0)))
    whole = jnp.asarray(longer)
    results = jax.jit(lambda whole: flat("gpu", (4, 32), projected, whole[:, 4:], *rest))(whole)
    for actual, expected in zip(
        results, convolved_token(projected, history, *rest, 4), strict=True
    ):
        np.testing.assert_allclose(actual, expected, 1e-5, 2e-6)
    np.testing.assert_array_equal(whole, longer)


def test_slow_and_fast_heads_keep_their_decay_and_a_zero_head_stays_zero(backend):
    projected, history, taps, a_log, _ = delta_layer_inputs(1, 1, 4, 8, 32)
    dt_bias = np.array([-60, -17, -9, -1e-3, 0, 3, 20, 200], np.float32)
    projected[..., -8:], taps[:32] = 0, 0
    arrays = projected, history, taps, a_log, dt_bias
    q, _, _, g, *_ = flat(backend, (4, 32), *arrays)
    np.testing.assert_allclose(g, convolved_token(*arrays, 4)[3], 1e-5)
    assert not np.any(q[:, :, 0])


@pytest.mark.exhaustive_if_interpreted
def test_gradients_under_vmap(backend):
    arrays = delta_layer_inputs(2, 2, 4, 4, 32)

    def loss(projected, history, *weights):
        call = jax.vmap(lambda *own: flat(backend, (4, 32), *own, *weights))
        return sum(jnp.sin(x).sum() for x in call(projected[:, None], history[:, None]))

    def exact(*arrays):
        return sum(np.sin(x).sum() for x in convolved_token(*arrays, 4))

    references.assert_gradients(jax.jit(jax.grad(loss, range(5)))(*arrays), exact, arrays)


@pytest.mark.parametrize("sizes", [(4, 4, 16, 4), (2, 4, 32, 4), (4, 4, 32, 1)])
def test_other_sizes_take_plain_jax(sizes):
    arrays = delta_layer_inputs(3, 1, *sizes)
    call = functools.partial(flat, "gpu", sizes[::2])
    assert [choice.backend for choice in explain(call, *arrays)] == ["xla"]
    for actual, expected in zip(call(*arrays), convolved_token(*arrays, sizes[0]), strict=True):
        np.testing.assert_allclose(actual, expected, 2e-6, 2e-6)


def test_many_tokens_with_padding_are_one_token_after_another():
    _, history, *weights = delta_layer_inputs(4, 2, 2, 4, 8)
    projected = np.random.default_rng(5).standard_normal((2, 3, 104), np.float32)
    call = jax.jit(functools.partial(prepare_delta, keys=(2, 8)))
    inputs, last = jax.device_get(call(projected, history, *weights, counts=np.int32([3, 1])))
    for row, count in enumerate([3, 1]):
        past = history[row, None]
        for t in range(count):
            *exact, past = convolved_token(projected[None, row, t, None], past, *weights, 2)
            for actual, expected in zip(inputs, exact, strict=True):
                np.testing.assert_allclose(actual[row, t], expected[0, 0], 2e-6, 2e-6)
        np.testing.assert_array_equal(last[row], past[0])
    assert not inputs.g[1, 1:].any() and not inputs.beta[1, 1:].any()


@pytest.mark.versions
def test_the_kernel_lowers_in_64_bit_mode():
    with jax.enable_x64():
        call = jax.jit(functools.partial(flat, "gpu", (16, 128)))
        traced = call.trace(*delta_layer_inputs(0, 1, 16, 32, 128))
        assert "delta_inputs_kernel" in traced.lower(lowering_platforms=("cuda",)).as_text()
