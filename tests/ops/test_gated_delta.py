import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework import ops
from tests import references
from tests.conftest import ON_GPU, further, in_all_versions, kernels_runnable, on_gpu
from tests.ops import combination
from tests.references import assert_close, delta_inputs

BAR = {"float32": 2e-6, "bfloat16": 5e-3, "float16": 1e-3}
HEAD = (-2, -1)  # the axes of one head's state


def inputs(dtype, *sizes):
    q, k, v, g, beta = delta_inputs(0, *sizes)
    return [*(x.astype(jnp.dtype(dtype)) for x in (q, k, v)), g, beta]


def random_state(batch, _, __, *shape):
    return np.random.default_rng(1).standard_normal((batch, *shape), np.float32)


@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        combination("float32", (2, 11, 1, 2, 12, 20), {}),
        further(
            "float32", (1, 9, 2, 6, 8, 5), {"head_order": "tiled", "chunk_size": 4, "scale": 0.5}
        ),
        combination("float32", (1, 70, 1, 1, 12, 20), {}),
        combination("bfloat16", (1, 300, 1, 2, 128, 128), {}),
        in_all_versions("bfloat16", (2, 70, 2, 4, 24, 40), {"head_order": "tiled"}),
        combination("float16", (1, 1, 1, 1, 64, 64), {}),
        combination("bfloat16", (1, 5, 1, 8, 8, 260), {}),
        pytest.param("bfloat16", (3, 1100, 16, 32, 128, 128), {}, marks=on_gpu),
        pytest.param("float32", (1, 300, 2, 4, 256, 128), {}, marks=on_gpu),
    ],
)
def test_matches_the_recurrence(backend, dtype, sizes, options):
    arrays, options = inputs(dtype, *sizes), options | {"initial_state": random_state(*sizes)}
    out, state = ops.gated_delta(*arrays, backend=backend, **options)
    options["keep_every"] = options.pop("chunk_size", 64)
    expected = references.gated_delta(*arrays, **options)
    assert (out.dtype, state.dtype) == (dtype, jnp.float32)
    assert_close(out, expected[0], BAR[dtype])
    assert_close(state, expected[1], BAR[dtype], axis=HEAD)


@pytest.mark.parametrize(
    ("sizes", "head_order"),
    [
        combination((1, 260, 1, 2, 24, 128), "grouped"),
        pytest.param((5, 1, 4, 16, 64, 100), "tiled", marks=on_gpu),
        pytest.param((9, 130, 16, 32, 128, 128), "grouped", marks=on_gpu),
    ],
)
def test_a_batch_that_fills_a_hopper(monkeypatch, sizes, head_order):
    monkeypatch.setattr("gatework.pallas_kernels.gpu.gated_delta.whole_heads.sm_count", lambda: 2)
    arrays = inputs("bfloat16", *sizes)
    options = {"initial_state": random_state(*sizes), "head_order": head_order}
    with kernels_runnable():
        out, state = ops.gated_delta(*arrays, backend="gpu", **options)
    expected = references.gated_delta(*arrays, **options)
    assert_close(out, expected[0], BAR["bfloat16"])
    assert_close(state, expected[1], BAR["bfloat16"], axis=HEAD)
    if ON_GPU:  # where a race would show
        assert np.array_equal(out, ops.gated_delta(*arrays, backend="gpu", **options)[0])


@pytest.mark.parametrize(
    ("dtype", "length", "size"), [further("float32", 11, 4), combination("bfloat16", 130, 64)]
)
def test_chunks_show_states_and_new_values(backend, dtype, length, size):
    sizes = (1, length, 1, 2, 16, 24)
    arrays, start = inputs(dtype, *sizes), random_state(*sizes)
    actual = ops.gated_delta_chunks(*arrays, initial_state=start, chunk_size=size, backend=backend)
    _, state, states, new_values = references.gated_delta(*arrays, start, keep_every=size)
    assert_close(actual[0], states, BAR[dtype], axis=HEAD)
    assert_close(actual[1], new_values, BAR[dtype])
    assert_close(actual[2], state, BAR[dtype], axis=HEAD)


@pytest.mark.parametrize(
    ("dtype", "sizes", "head_order"),
    [
        in_all_versions("float32", (3, 1, 2, 6, 5, 33), "tiled"),
        further("bfloat16", (1, 1, 1, 2, 128, 128), "grouped"),
        combination("float16", (1, 1, 1, 2, 8, 130), "grouped"),
        pytest.param("bfloat16", (9, 1, 16, 32, 128, 128), "grouped", marks=on_gpu),
    ],
)
def test_step(backend, dtype, sizes, head_order):
    arrays, start = inputs(dtype, *sizes), random_state(*sizes)
    token = [x[:, 0] for x in arrays]
    out, state = ops.gated_delta_step(*token, start, head_order=head_order, backend=backend)
    expected = references.gated_delta(*arrays, start, head_order=head_order)
    assert_close(out, expected[0][:, 0], BAR[dtype])
    assert_close(state, expected[1], BAR["float32"], axis=HEAD)


@pytest.mark.parametrize(
    ("dtype", "length"), [further("float32", 12), combination("bfloat16", 100)]
)
def test_masks_and_segments(backend, dtype, length):
    sizes, rng = (2, length, 1, 1, 16, 16), np.random.default_rng(2)
    q, k, v, g, beta = inputs(dtype, *sizes)
    mask = rng.random((2, length)) < 0.7
    mask[0, 0] = False
    segments = np.where(mask, np.cumsum(rng.random((2, length)) < 3 / length, axis=1), -1)
    arrays = q, k, jnp.where(mask[..., None, None], v, jnp.nan), g, beta
    options = {"initial_state": random_state(*sizes), "mask": mask, "segment_ids": segments}
    out, state = ops.gated_delta(*arrays, backend=backend, **options)
    expected = references.gated_delta(*arrays, **options)
    assert not np.asarray(out)[~mask].any()
    assert_close(out, expected[0], BAR[dtype])
    assert_close(state, expected[1], BAR[dtype], axis=HEAD)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_shared_keys_and_vmap(backend, dtype):
    q, k, v, g, beta = inputs(dtype, 2, 5, 1, 1, 8, 8)
    expected = references.gated_delta(q[:1], k[:1], v, g, beta)[0]
    shared = ops.gated_delta(q[:1], k[:1], v, g, beta, backend=backend)[0]
    mapped, _ = jax.vmap(functools.partial(ops.gated_delta, q[0], k[0], backend=backend))(
        v, g, beta
    )
    assert_close(shared, expected, BAR[dtype])
    assert_close(mapped, expected, BAR[dtype])


@pytest.mark.exhaustive_if_interpreted
def test_a_small_decay_after_large_ones_keeps_its_digits(backend):
    q, k, v, g, beta = inputs("float32", 1, 40, 1, 1, 8, 8)
    g[:, :30] = -100
    out, _ = ops.gated_delta(q, k, v, g, beta, backend=backend)
    assert_close(out, references.gated_delta(q, k, v, g, beta)[0], BAR["float32"])


def test_no_tokens_leave_the_state():
    sizes = (1, 0, 1, 1, 4, 4)
    arrays, start = inputs("float32", *sizes), random_state(*sizes)
    with jax.disable_jit():
        states, new_values, _ = ops.gated_delta_chunks(*arrays, initial_state=start)
    out, state = ops.gated_delta(*arrays, initial_state=start)
    assert out.shape == new_values.shape == (1, 0, 1, 4) and states.shape == (1, 0, 1, 4, 4)
    np.testing.assert_array_equal(state, random_state(*sizes))


def test_kernel_refuses_offsets_past_32_bits():
    tokens = jax.ShapeDtypeStruct((129, 4096, 32, 128), jnp.bfloat16)
    gates = jax.ShapeDtypeStruct((129, 4096, 32), jnp.float32)
    run = functools.partial(ops.gated_delta, backend="gpu")
    with pytest.raises(ValueError, match="32-bit offsets"):
        jax.eval_shape(run, tokens, tokens, tokens, gates, gates)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((1, 3, 2, 5))}, "q has shape"),
        ({"k": np.zeros((1, 4, 2, 4))}, "k has shape"),
        ({"v": np.zeros((1, 3, 3, 6))}, "3 heads must be a multiple"),
        ({"g": np.zeros((1, 3, 2))}, "g has shape"),
        ({"beta": np.zeros((1, 3, 4), int)}, "beta has dtype"),
        ({"initial_state": np.zeros((1, 4, 6, 4))}, r"initial_state .*\[B, Hv, K, V\]"),
        ({"mask": np.ones((1, 2), bool)}, "mask has shape"),
        ({"head_order": "mixed"}, "head_order='mixed'"),
        ({"chunk_size": 0}, "chunk_size=0"),
    ],
)
def test_errors_name_the_cause(change, message):
    arrays = dict(zip(["q", "k", "v", "g", "beta"], delta_inputs(0, 1, 3, 2, 4, 4, 6), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        ops.gated_delta(**arrays | change)
