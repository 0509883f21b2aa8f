"""Every element of each gradient, against the reverse pass of the float64 recurrence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework import ops
from tests import references
from tests.conftest import further, on_gpu
from tests.ops import combination
from tests.ops.test_backends import spec
from tests.ops.test_gated_delta import inputs, random_state
from tests.references import assert_close, delta_gradients, f64, worst_error

BAR = {"float32": 3e-6, "bfloat16": 5e-3, "float16": 1e-3}
NAMES = "q", "k", "v", "g", "beta", "initial_state"
# The axes of one head of one token, and how many bars it may be off. A gate's gradient is a single
# number, so its errors do not average out as those of a vector do.
ONE_HEAD = {"g": ((), 8), "beta": ((), 8), "initial_state": ((-2, -1), 3)}


def cotangents_like(*arrays):
    rng = np.random.default_rng(3)
    return tuple(rng.standard_normal(x.shape).astype(x.dtype) for x in arrays)


def whole(*arrays, **options):
    return ops.gated_delta(*arrays[:5], initial_state=arrays[5], **options)


def assert_matches(backend, arrays, run=whole, floor=0.0, chunk_size=64, **options):
    """An error is relative to the gradient's norm, or to `floor` if that is larger."""
    run = functools.partial(run, backend=backend, chunk_size=chunk_size, **options)
    results, pullback = jax.vjp(run, *arrays)
    cotangents, bar = cotangents_like(*results), BAR[arrays[0].dtype.name]
    expected = delta_gradients(arrays, cotangents, **options)
    for name, actual, exact in zip(NAMES, pullback(cotangents), expected, strict=True):
        assert np.linalg.norm(f64(actual) - exact) <= bar * max(np.linalg.norm(exact), floor), name
        axis, spread = ONE_HEAD.get(name, (-1, 3))
        assert worst_error(actual, exact, axis, floor) < spread * bar, name
    return results


def marks(batch, length):
    rng = np.random.default_rng(2)
    segments = np.cumsum(rng.random((batch, length)) < 3 / length, axis=1)
    return {"mask": rng.random((batch, length)) < 0.8, "segment_ids": segments}


@pytest.mark.parametrize("head_order", ["grouped", "tiled"])
def test_the_reverse_pass_matches_differences(head_order):
    sizes, options = (2, 9, 2, 6, 4, 3), marks(2, 9) | {"head_order": head_order}
    q, k, *rest = references.delta_inputs(0, *sizes)
    arrays = q[:1], k[:1], *rest, random_state(*sizes)
    cotangents = cotangents_like(arrays[2], arrays[5])

    def loss(*arrays):
        results = references.gated_delta(*arrays, **options)[:2]
        return sum((x * y).sum() for x, y in zip(results, cotangents, strict=True))

    references.assert_gradients(delta_gradients(arrays, cotangents, **options), loss, arrays, 1e-7)


@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        further(
            "float32", (1, 9, 2, 6, 8, 5), {"head_order": "tiled", "chunk_size": 4, "scale": 0.5}
        ),
        combination("bfloat16", (1, 150, 1, 2, 128, 128), {}),
        combination("bfloat16", (2, 70, 2, 4, 24, 40), marks(2, 70) | {"head_order": "tiled"}),
        pytest.param("bfloat16", (2, 600, 4, 8, 128, 128), {"scale": 0.5}, marks=on_gpu),
        combination("float16", (2, 70, 1, 2, 24, 40), marks(2, 70)),
    ],
)
def test_random_inputs(backend, dtype, sizes, options):
    assert_matches(backend, [*inputs(dtype, *sizes), random_state(*sizes)], **options)


@pytest.mark.exhaustive
def test_shared_keys_masks_and_segments():
    sizes = (2, 200, 2, 4, 16, 24)
    q, k, v, g, beta = inputs("float32", *sizes)
    options = marks(2, 200)
    v = jnp.where(options["mask"][..., None, None], v, jnp.nan)
    assert_matches("auto", [q[:1], k[:1], v, g, beta, random_state(*sizes)], **options)


@pytest.mark.exhaustive
def test_shared_keys_and_a_gradient_for_each_example(backend):
    sizes = (2, 5, 1, 2, 16, 24)
    q, k, *rest = inputs("bfloat16", *sizes)
    arrays = [q[:1], k[:1], *rest, random_state(*sizes)]
    cotangents = cotangents_like(*assert_matches(backend, arrays))

    def pulled_back(cotangents):
        return jax.vjp(functools.partial(whole, backend=backend), *arrays)[1](cotangents)

    both = jax.vmap(pulled_back)(tuple(jnp.stack([x, -2 * x]) for x in cotangents))
    for actual, exact in zip(both, delta_gradients(arrays, cotangents), strict=True):
        assert_close(actual, np.stack([exact, -2 * exact]), BAR["bfloat16"], axis=(0, -1))


def unit(v, g, beta, dtype):
    """One head with q = k = (1, 0, ...), and the given values along the first axis, from zero."""
    first = np.eye(8)[0]
    keys = jnp.asarray(np.tile(first, (1, len(v), 1, 1)), dtype)
    gates = (np.broadcast_to(np.float32(x), len(v)).reshape(1, -1, 1) for x in (g, beta))
    values = jnp.asarray(np.outer(v, first)[None, :, None], dtype)
    return keys, keys, values, *gates, np.zeros((1, 1, 8, 8), np.float32)


@pytest.mark.parametrize("dtype", [further("float32"), combination("bfloat16")])
def test_strong_decay_and_identical_keys(backend, dtype):
    options = {"mask": np.ones((1, 64), bool), "scale": 1}  # the next test has the same programs
    for g in -30, -np.inf:
        out, _ = assert_matches(backend, unit(np.ones(64), g, 0.5, dtype), **options)
        assert f64(out)[0, :, 0, 0].tolist() == [0.5] * 64
    # Each token erases the last, so g's gradient is 0: a difference of terms as large as v.
    arrays = unit(np.arange(64), 0, 1, dtype)
    out, _ = assert_matches(backend, arrays, floor=64, **options)
    assert f64(out)[0, :, 0, 0].tolist() == list(range(64))


@pytest.mark.parametrize(
    "dtype",
    [
        further("float32"),
        pytest.param("bfloat16", marks=[pytest.mark.exhaustive, pytest.mark.versions]),
    ],
)
def test_padding_does_not_decay_the_state(backend, dtype):
    real = np.isin(np.arange(64), [0, 2])
    arrays = unit(np.where(real, 1, 9), np.where(real, 0, -5), 0.5, dtype)
    _, state = assert_matches(backend, arrays, mask=real[None], scale=1)
    assert state[0, 0, 0, 0] == 0.75


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_prefill_continues(backend, dtype):
    def in_halves(*arrays, **options):
        first, state = whole(*(x[:, :2] for x in arrays[:5]), arrays[5], **options)
        second, state = whole(*(x[:, 2:] for x in arrays[:5]), state, **options)
        return jnp.concatenate([first, second], axis=1), state

    out, _ = assert_matches(backend, unit([1] * 4, 0, 0.5, dtype), in_halves, scale=1)
    assert f64(out)[0, :, 0, 0].tolist() == [0.5, 0.75, 0.875, 0.9375]


@pytest.mark.exhaustive_if_interpreted
def test_step(backend):
    def step(*arrays, chunk_size, **options):
        out, state = ops.gated_delta_step(*(x[:, 0] for x in arrays[:5]), arrays[5], **options)
        return out[:, None], state

    sizes = (3, 1, 2, 6, 5, 33)
    arrays = [*inputs("float32", *sizes), random_state(*sizes)]
    assert_matches(backend, arrays, step, head_order="tiled")


@pytest.mark.exhaustive
def test_chunks(backend):
    sizes = (1, 11, 1, 2, 16, 24)
    arrays = [*inputs("float32", *sizes), random_state(*sizes)]

    def run(*arrays):
        options = {"initial_state": arrays[5], "chunk_size": 4, "backend": backend}
        return ops.gated_delta_chunks(*arrays[:5], **options)

    results, pullback = jax.vjp(run, *arrays)
    cotangents = cotangents_like(*results)

    def loss(*arrays):
        _, final, states, written = references.gated_delta(*arrays, keep_every=4)
        return sum((x * y).sum() for x, y in zip((states, written, final), cotangents, strict=True))

    references.assert_gradients(pullback(cotangents), loss, arrays)


def states_for_each_token(backend, length, chunk_size=64):
    """The working memory of a forward and backward pass, in units of a state for each token."""
    vectors, gates = spec(1, length, 1, 128, dtype="bfloat16"), spec(1, length, 1)
    arrays = vectors, vectors, vectors, gates, gates, spec(1, 1, 128, 128)

    def loss(*arrays):
        results = whole(*arrays, chunk_size=chunk_size, backend=backend)
        return sum((x.astype(jnp.float32) ** 2).sum() for x in results)

    program = jax.jit(jax.grad(loss, range(6))).lower(*arrays).compile()
    return program.memory_analysis().temp_size_in_bytes / (length * 128 * 128 * 4)


@pytest.mark.exhaustive
def test_memory_holds_no_state_for_each_token(backend):
    assert states_for_each_token(backend, 8192) < 1 / 4


@pytest.mark.exhaustive
def test_memory_follows_the_number_of_chunks():
    """Chunks of one token are the recurrence."""
    with jax.default_device(jax.devices("cpu")[0]):  # cuBLAS adds a workspace of a fixed size
        assert states_for_each_token("xla", 2048, chunk_size=1) > 1
        assert states_for_each_token("xla", 2048) < 1 / 4
