"""A patch is an argument of the compiled program: never stale, and a new value compiles nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import gatework as gw
from gatework.formats.fingerprints import Keyed
from tests.checkpoints import assert_logits, expected, model_of
from tests.conftest import counting_compiles

TOKENS = expected("llama")[0][:, :6]
factor = 1.0


def add(vector, x):
    return x + vector


@pytest.mark.exhaustive
def test_a_sweep_over_layers_and_values_compiles_once():
    model, vectors = model_of("llama"), np.random.default_rng(0).normal(size=(2, 32)).astype("f4")
    clean = gw.capture(model, TOKENS, "*.residual")[1]
    for patch_of in lambda site, v: Partial(add, v), lambda site, v: np.asarray(clean[site]) + v:
        for layer, vector in enumerate(vectors):
            site = f"layers.{layer}.residual"
            with counting_compiles() as compiles:
                _, got = gw.capture(
                    model, TOKENS, "*.residual", patch={site: patch_of(site, vector)}
                )
            assert layer == 0 or not compiles
            assert_logits(got[site], np.asarray(clean[site]) + vector)
        assert_logits(got["layers.0.residual"], clean["layers.0.residual"])


@pytest.mark.exhaustive
def test_a_function_that_reads_a_changing_value_is_never_stale():
    model, scale = model_of("llama"), np.ones(1, "f4")
    patch = {"logits": Partial(lambda x: x * scale)}
    first = np.asarray(gw.capture(model, TOKENS, [], patch=patch)[0])
    scale[0] = 2
    np.testing.assert_array_equal(gw.capture(model, TOKENS, [], patch=patch)[0], 2 * first)


def test_a_functions_key_follows_all_that_it_reads(monkeypatch):
    def keys():
        def helper(x):
            return x * factor

        functions = [
            lambda x: jnp.tanh(x) * number,
            lambda x: x + device_array,
            lambda x: x + host_array,
            lambda x: helper(x),
            lambda x, default=number: x * default,
        ]
        return [Keyed.of(function) for function in functions]

    number, device_array, host_array = 1, jnp.ones(1), np.ones(1)
    before = keys()
    assert keys() == before
    number, device_array, host_array[0] = 2, jnp.ones(1), 2
    monkeypatch.setitem(globals(), "factor", 2.0)
    assert all(old != new for old, new in zip(before, keys(), strict=True))

    table, generator = {"scale": 1}, np.random.default_rng(0)
    for function in lambda x: x * table["scale"], lambda x: x + np.random.rand(), generator.normal:
        assert Keyed.of(function) != Keyed.of(function)
    assert Keyed.of(jax.nn.relu) == Keyed.of(jax.nn.relu) != Keyed.of(jnp.zeros_like)
