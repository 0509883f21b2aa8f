import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework.ops.attention import attention
from tests import references


@pytest.mark.parametrize(("dtype", "bar"), [("float32", 2e-6), ("bfloat16", 5e-3)])
@pytest.mark.parametrize(
    ("length", "keys", "offsets", "window"),
    [
        (301, 301, None, None),
        (301, 301, None, 40),
        (1, 300, [0, 257], None),
        (37, 300, [0, 263], None),
        (37, 77, [3, 40], 40),
    ],
)
def test_matches_float64(dtype, bar, length, keys, offsets, window):
    """On a Hopper GPU the bfloat16 cases go through cuDNN."""
    rng = np.random.default_rng(0)
    q = jnp.asarray(rng.standard_normal((2, length, 6, 32)), dtype)
    k, v = jnp.asarray(rng.standard_normal((2, 2, keys, 2, 32)), dtype)
    out = attention(q, k, v, offsets and jnp.array(offsets), scale=0.3, window=window)
    expected = references.attention(q, k, v, offsets or 0, 0.3, window)
    assert references.relative_error(out, expected) < bar


@pytest.mark.parametrize("length", [2, 300])
def test_gradients_match_differences(length):
    rng = np.random.default_rng(1)
    arrays, directions = rng.standard_normal((2, 3, 1, length, 2, 8))
    gradients = jax.grad(lambda qkv: attention(*qkv, None, scale=2.0).sum())(jnp.asarray(arrays))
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
