import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework.ops.prepare_attention import Settings, prepare_attention
from tests import references
from tests.conftest import further, in_all_versions, kernels_runnable
from tests.references import attention_inputs, f64

SLOTS, POSITIONS = 5, np.int32([3, 250_001, 0])


@pytest.fixture(params=["xla", "gpu"])
def backend(request):
    with kernels_runnable(request.param):
        yield request.param


def settings_of(heads, gated, norm, value_eps, pairs, wraps=True):
    """An angle is exact in float32, since a frequency has few bits."""
    frequencies = tuple((1 + n % 7) / 2 ** (n // 7) for n in range(pairs))
    norms = norm, norm and (2 * norm[0], 0.5)
    return Settings(heads, gated, *norms, value_eps, frequencies, 1.25, wraps)


def arguments(settings, dtype, batch, key_heads, projected_heads, size):
    rng = np.random.default_rng(0)
    shapes = (batch, 1, projected_heads, size), *[(batch, SLOTS, key_heads, size)] * 2, size, size
    *arrays, q_weight, k_weight = (jnp.asarray(rng.standard_normal(s), dtype) for s in shapes)
    weights = settings.q_norm and q_weight, settings.k_norm and k_weight
    return *arrays, POSITIONS[:batch], weights


@pytest.mark.parametrize(
    ("settings", "dtype", "sizes"),
    [
        in_all_versions(settings_of(2, True, (0.1, 1.0), None, 32), "float32", (2, 1, 6, 96)),
        further(settings_of(16, True, (1e-6, 1.0), None, 32), "bfloat16", (1, 4, 40, 256)),
        further(settings_of(3, False, None, None, 32, wraps=False), "float16", (3, 3, 9, 64)),
        further(settings_of(4, False, (0.1, 0.0), 0.3, 256), "bfloat16", (2, 2, 6, 512)),
        further(settings_of(1, False, None, None, 0), "float32", (1, 1, 3, 32)),
    ],
)
def test_matches_float64(backend, settings, dtype, sizes):
    arrays = arguments(settings, dtype, *sizes)
    call = jax.jit(functools.partial(prepare_attention, settings, backend=backend))
    kept, results = f64(arrays[1]), call(*arrays)
    for actual, expected, again in zip(
        results, attention_inputs(settings, *arrays), call(*arrays), strict=True
    ):
        assert actual.dtype == dtype
        references.assert_close(actual, expected, 1e-6 + float(jnp.finfo(dtype).eps))
        np.testing.assert_array_equal(f64(actual), f64(again))
    np.testing.assert_array_equal(f64(arrays[1]), kept)
    changed = (f64(results[1]) != kept).any(axis=(2, 3))
    slots = arrays[3] % SLOTS if settings.wraps else arrays[3]
    np.testing.assert_array_equal(changed, np.arange(SLOTS) == slots[:, None])


def test_the_kernel_rounds_only_its_results():
    settings = settings_of(2, False, (1e-6, 0.0), None, 64)
    arrays = arguments(settings, "bfloat16", 1, 1, 4, 128)
    with kernels_runnable("gpu"):
        q = f64(jax.jit(functools.partial(prepare_attention, settings, backend="gpu"))(*arrays)[0])
    assert np.mean(q == f64(attention_inputs(settings, *arrays)[0].astype(jnp.bfloat16))) > 0.99


@pytest.mark.exhaustive
def test_gradients_under_vmap(backend):
    settings = settings_of(1, False, (0.1, 1.0), 0.1, 32)
    *floats, positions, weights = arguments(settings, "float32", 2, 1, 3, 64)

    def loss(*arrays):
        call = jax.vmap(lambda *own: prepare_attention(settings, *own, arrays[3:], backend=backend))
        rows = jax.tree.map(lambda x: x[:, None], (*arrays[:3], positions))
        return sum(jnp.sin(x).sum() for x in call(*rows))

    def exact_loss(*arrays):
        results = attention_inputs(settings, *arrays[:3], positions, arrays[3:])
        return sum(np.sin(x).sum() for x in results)

    arrays = *floats, *weights
    references.assert_gradients(jax.jit(jax.grad(loss, range(5)))(*arrays), exact_loss, arrays)
