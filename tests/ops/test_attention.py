import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework.ops.attention import attention
from tests import references
from tests.conftest import further, kernels_runnable


@pytest.fixture(params=["auto", "tpu"])
def backend(request):
    """cuDNN has no interpreter. On a Hopper GPU, "auto" takes it for the bfloat16 cases."""
    with kernels_runnable(request.param):
        yield request.param


@pytest.mark.parametrize(("dtype", "bar"), [("float32", 2e-6), ("bfloat16", 5e-3)])
@pytest.mark.parametrize(
    ("length", "keys", "offsets", "window"),
    [
        further(301, 301, None, None),
        further(301, 301, None, 40),
        further(1, 300, [0, 257], None),
        further(37, 300, [0, 263], None),
        (37, 77, [3, 40], 40),
    ],
)
def test_matches_float64(backend, dtype, bar, length, keys, offsets, window):
    rng = np.random.default_rng(0)
    q = jnp.asarray(rng.standard_normal((2, length, 6, 32)), dtype)
    k, v = jnp.asarray(rng.standard_normal((2, 2, keys, 2, 32)), dtype)
    starts = offsets and jnp.array(offsets)
    out = attention(q, k, v, starts, scale=0.3, window=window, backend=backend)
    expected = references.attention(q, k, v, offsets or 0, 0.3, window)
    assert references.relative_error(out, expected) < bar


@pytest.mark.parametrize(("offsets", "window"), [([0, 1000], None), ([700, 1000], 130)])
@pytest.mark.exhaustive
def test_several_blocks_of_queries_and_keys(backend, offsets, window):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, 100, 3, 256), np.float32)
    k, v = rng.standard_normal((2, 2, 1100, 1, 256), np.float32)
    out = attention(q, k, v, jnp.array(offsets), scale=0.06, window=window, backend=backend)
    expected = references.attention(q, k, v, offsets, 0.06, window)
    assert references.relative_error(out, expected) < 2e-6


@pytest.mark.parametrize("length", [2, further(300)])
def test_gradients_match_differences(backend, length):
    rng = np.random.default_rng(1)
    arrays, directions = rng.standard_normal((2, 3, 1, length, 2, 8))
    run = functools.partial(attention, offsets=None, scale=2.0, backend=backend)
    gradients = jax.grad(lambda qkv: run(*qkv).sum())(jnp.asarray(arrays))
    ends = [references.attention(*(arrays + h * directions), 0, 2.0).sum() for h in (1e-6, -1e-6)]
    slope = (np.asarray(gradients) * directions).sum()
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-3)


@pytest.mark.parametrize("size", [64, 512])
def test_a_long_prompt_holds_no_square_matrix(size):
    length = 32768
    x = jax.ShapeDtypeStruct((1, length, 1, size), jnp.bfloat16)
    program = (
        jax.jit(functools.partial(attention, offsets=None, scale=1.0)).lower(x, x, x).compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < length**2 / 3
