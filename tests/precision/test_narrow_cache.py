"""A narrow cache takes the memory of its format, and holds the values of the simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gatework as gw
from gatework.formats import Scaled
from gatework.formats.rounding import round_rows
from gatework.formats.sizes import bytes_of
from gatework.formats.stored import can_store, store, values_of
from gatework.layers.caches import put_rows, take_rows
from gatework.layers.pages import in_pages, with_table
from tests.models.conftest import drawn, tiny
from tests.models.test_sharding import mesh_of

FP8, INT4 = "float8_e4m3fn", Scaled("int4", 16, symmetric=False, scale="float16")
BYTES_OF_75 = {
    FP8: 75,
    INT4: 38 + 5 * 6,
    "nvfp4": 38 + 5 * 2 + 4,
    "q8_0": 75 + 3 * 2,
    "float8_e5m2": 75,
    "mxfp4": 38 + 3 * 2,
    "mxfp6": 75 + 3 * 2,
    "mxfp8": 75 + 3 * 2,
    "q4_1": 38 + 3 * 4,
    Scaled("int8"): 75 + 4,
    Scaled("int3", "tensor", bounds=(-2, 2)): 38 + 4,
    Scaled(FP8, (1, 8)): 75 + 10 * 4,
    Scaled("float4_e2m1fn"): 38 + 4,
    Scaled("nf4", 64): 38 + 2 * 4,
}
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("format", "dtype", "seed"),
    [
        *((format, "bfloat16", None) for format in list(BYTES_OF_75)[:3]),
        *(pytest.param(f, "float32", 0, marks=exhaustive) for f in BYTES_OF_75),
        *(pytest.param(f, "float16", None, marks=exhaustive) for f in list(BYTES_OF_75)[3:]),
    ],
    ids=str,
)
def test_codes_hold_the_rounded_values(format, dtype, seed):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((8, 75)) * 10.0 ** rng.integers(-3, 3, (8, 1))
    x[0], x[1], x[2, 40] = 0, 3, np.nan

    @jax.jit
    def both(x, key):
        stored = store(x, format, key)
        return stored, values_of(stored), round_rows(x, format, 1, key)

    stored, values, rounded = both(
        jnp.asarray(x, dtype), seed if seed is None else jax.random.key(seed)
    )
    assert can_store(format, dtype) and bytes_of(stored) == 8 * BYTES_OF_75[format]
    assert values.dtype == dtype and np.isnan(values[2, 40])
    np.testing.assert_array_equal(*(np.delete(np.float32(y), 2, 0) for y in (values, rounded)))


@pytest.mark.parametrize("format", ["float4_e2m1fn", "float16", (4, 2), "q4_k", (-1.0, 1.0), abs])
def test_other_formats_are_only_simulated(format):
    assert not can_store(format, "bfloat16")


def with_policy(family, mesh=None, **policy):
    return gw.replace(drawn(tiny(family)), precision=gw.Precision(**policy), mesh=mesh)


def logits_through(model, cache):
    tokens, logits = np.arange(24).reshape(2, 12), []
    for piece in tokens[:, :11], tokens[:, 11:]:
        own, cache = model.extend(piece, cache, mask=piece != 13)
        logits.append(own[:, -1])
    return np.array(logits), cache


@pytest.mark.parametrize(
    ("family", "policy", "ways"),
    [
        pytest.param("gemma4", {"kv_cache": INT4, "seed": 0}, {}, marks=exhaustive),
        pytest.param("qwen3.5", {"kv_cache": FP8, "state": "bfloat16"}, {}, marks=exhaustive),
        pytest.param("llama", {"kv_cache": "q8_0"}, {"data": 2, "model": 2}, marks=exhaustive),
    ],
)
def test_logits_are_those_of_the_simulation(family, policy, ways):
    model = with_policy(family, mesh_of(**ways) if ways else None, **policy)
    (ours, narrow), (simulated, wide) = (
        logits_through(model, model.init_cache(2, 16, narrow=narrow)) for narrow in (True, False)
    )
    np.testing.assert_allclose(ours, simulated, atol=1e-5)
    for small, large in zip(narrow.layers, wide.layers, strict=True):
        assert large is None or bytes_of(small) < 0.75 * bytes_of(large)


@exhaustive
def test_rows_go_into_pages_and_come_back():
    model, rows = with_policy("llama", kv_cache=INT4), np.arange(2)
    _, whole = logits_through(model, model.init_cache(2, 64, narrow=True))
    pool = with_table(in_pages(model.init_cache(2, 64, narrow=True), 4), jnp.array([[3], [1]]))
    step = jax.jit(lambda cache: model.advance(jnp.array([[4], [5]]), None, cache))
    (ours, paged), (theirs, whole) = step(put_rows(pool, rows, whole)), step(whole)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    np.testing.assert_array_equal(
        *(x.layers[0].keys.codes for x in (take_rows(paged, rows), whole))
    )


def test_generation_stores_its_cache_narrow():
    model = drawn(tiny("llama", num_hidden_layers=1))
    model, shelf = gw.replace(model, precision=gw.Precision(kv_cache=FP8)), gw.PromptCache()
    [tokens] = gw.generate_tokens(model, [[1, 2, 3]], max_new_tokens=5, eos=(), cache=shelf)
    assert np.argmax(model([[1, 2, 3, *tokens]])[0, 2:-1], axis=-1).tolist() == tokens
    assert shelf.nbytes < 0.3 * bytes_of(model.init_cache(1, 64))


@pytest.mark.parametrize(
    ("family", "policy", "site"),
    [("llama", {"kv_cache": FP8}, "*.keys"), ("qwen3.5", {"state": "float16"}, "*.state")],
)
def test_what_a_narrow_cache_cannot_do_is_refused(family, policy, site):
    model, tokens = with_policy(family, **policy), np.ones((1, 2), int)
    cache = model.init_cache(1, 4, narrow=True)
    with pytest.raises(ValueError, match=r"could not hold a patch of layers\.0\.mixer"):
        model.extend(tokens, cache, patch={site: lambda x: x / 3})
    with pytest.raises(ValueError, match="No gradient passes"):
        jax.grad(lambda model: model.extend(tokens, cache)[0].sum())(model)
    with pytest.raises(TypeError, match="must come from init_cache"):
        gw.replace(model, precision=gw.Precision()).extend(tokens, cache)


@exhaustive
@pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_it_lowers_for_accelerators(backend, platform):
    model = drawn(tiny("llama", num_hidden_layers=1), "bfloat16")
    model = gw.replace(model, backend=backend, precision=gw.Precision(kv_cache=INT4))
    step = jax.jit(lambda model, cache: model.advance(jnp.ones((1, 1), int), None, cache))
    traced = step.trace(model, model.init_cache(1, 128, narrow=True))
    assert "xui8>" in traced.lower(lowering_platforms=(platform,)).as_text()
