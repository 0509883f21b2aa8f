import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from gatework.formats import Precision, round_to

FORMATS = [
    "bfloat16",
    "float16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e3m4",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
]


@functools.cache
def hard_values(mantissa_bits=10):
    """Every tie of every format with so many bits, the float32s beside each, and random bits."""
    ties = np.arange(2 ** (10 + mantissa_bits), dtype=np.uint32) << 22 - mantissa_bits
    noise = np.random.default_rng(0).integers(0, 2**32, 2**16, dtype=np.uint32)
    values = np.concatenate([ties, ties + 1, ties - 1, noise]).view(np.float32)
    return values[~np.isnan(values)]


def assert_same_bits(actual, expected):
    actual, known = np.asarray(actual), ~np.isnan(expected)
    assert np.isnan(actual[~known]).all()
    assert np.array_equal(actual[known].view(np.uint32), expected[known].view(np.uint32))


@pytest.mark.parametrize("format", FORMATS)
def test_equals_a_cast(format):
    x = hard_values(max(ml_dtypes.finfo(format).nmant, 7))
    with np.errstate(over="ignore", invalid="ignore"):
        cast = x.astype(format).astype(np.float32)
    both = jax.jit(lambda x: (round_to(x, format, overflow="ieee"), round_to(x, format)))(x)
    assert_same_bits(both[0], cast)
    finite, largest = np.isfinite(x), np.float32(ml_dtypes.finfo(format).max)
    saturated = np.where(np.isfinite(cast), cast, np.copysign(largest, x))
    assert_same_bits(np.asarray(both[1])[finite], saturated[finite])


@pytest.mark.exhaustive
def test_pairs_are_ieee_style():
    x = hard_values()
    for pair, name in [((5, 10), "float16"), ((4, 3), "float8_e4m3"), ((8, 7), "bfloat16")]:
        with np.errstate(over="ignore", invalid="ignore"):
            assert_same_bits(round_to(x, pair, overflow="ieee"), x.astype(name).astype(np.float32))
    assert_same_bits(round_to(x, (11, 52)), x)


def test_result_fits_the_input_dtype():
    assert round_to(jnp.float16(65504), "bfloat16") == 65280
    assert round_to(jnp.bfloat16(1e9), "float16") == 65280
    specials = round_to(jnp.array([np.inf, np.nan], "bfloat16"), "float16")
    assert specials.dtype == "bfloat16" and specials[0] == np.inf and np.isnan(specials[1])


@pytest.mark.parametrize(("value", "low", "high"), [(1.3, 1, 1.5), (-0.1, -0.5, 0), (4.5, 4, 6)])
def test_stochastic_rounding_is_unbiased(value, low, high):
    rounded = round_to(jnp.full(2**17, value), "float4_e2m1fn", key=jax.random.key(0))
    assert set(np.unique(rounded)) == {low, high}
    assert float(rounded.mean()) == pytest.approx(value, abs=0.01)


def test_gradient_is_one():
    assert jax.grad(lambda x: 3 * round_to(x, "float8_e5m2"))(1.3) == 3


@pytest.mark.parametrize("format", ["int8", "fp9", (1, 3), (4,), None, "float8_e8m0fnu"])
def test_unknown_formats_are_named(format):
    with pytest.raises(ValueError, match="format="):
        round_to(1.0, format)


def test_policy_is_checked():
    with pytest.raises(ValueError, match="rounding='twice'"):
        Precision(rounding="twice")
    with pytest.raises(ValueError, match="format='fp9'"):
        Precision(sites={"*": "fp9"})
