import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gfloat import formats

from gatework.formats import round_to
from tests.precision.measures import further

MX = {
    "mxfp4": formats.format_info_mxfp4_e2m1,
    "mxfp6": formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": formats.format_info_mxfp6_e3m2,
    "mxfp8": formats.format_info_mxfp8_e4m3,
}


def by_gfloat(x, format):
    blocks = np.split(np.asarray(x, np.float64), range(32, len(x), 32))
    return np.concatenate(
        [gfloat.quantize_block(MX[format], block, gfloat.compute_scale_amax) for block in blocks]
    )


@pytest.mark.parametrize("dtype", ["float32", further("bfloat16"), further("float16")])
@pytest.mark.parametrize("format", MX)
def test_mx_formats_equal_gfloat(format, dtype):
    """From subnormal blocks to the largest, with ties, a block of zeros and a short block."""
    rng, info = np.random.default_rng(0), jnp.finfo(dtype)
    exponents = [*range(info.minexp - 8, info.minexp + 12), *range(-3, 4), info.maxexp - 1]
    ties = rng.integers(-63, 64, (len(exponents), 32)) / 32
    spread = rng.uniform(-1.99, 1.99, ties.shape) * 2.0 ** -rng.integers(0, 20, ties.shape)
    x = np.hstack([ties, spread, 0 * ties, ties[:, :7]]) * 2.0 ** np.array(exponents)[:, None]
    x = x.astype(dtype)
    rounded = round_to(x, format)
    assert rounded.dtype == dtype
    expected = [by_gfloat(row, format) for row in x]
    np.testing.assert_array_equal(np.asarray(rounded).astype(np.float64), expected)


def cast_by_gfloat(x, name):
    info = formats.format_info_ocp_e2m1 if "e2m1" in name else formats.format_info_ocp_e4m3
    return gfloat.round_ndarray(info, x, sat=True)


def cast_by_ml_dtypes(x, name):
    largest = float(jnp.finfo(name).max)
    return np.clip(x, -largest, largest).astype(name).astype(np.float64)


@pytest.mark.parametrize("cast", [cast_by_gfloat, cast_by_ml_dtypes])
def test_nvfp4_follows_its_two_level_recipe(cast):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((96, 16)) * np.geomspace(1e-7, 3, 96)[:, None]).astype(np.float32)
    peaks = np.abs(x).max(axis=1, keepdims=True).astype(np.float64)
    unit = peaks.max() / (6 * 448)
    scales = cast(peaks / 6 / unit, "float8_e4m3fn") * unit
    assert (scales == 0).any()
    expected = cast(x / np.where(scales > 0, scales, np.inf), "float4_e2m1fn") * scales
    rounded = round_to(x.reshape(2, 12, 64), "nvfp4")
    np.testing.assert_allclose(rounded.reshape(x.shape), expected, rtol=3e-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_special_values_stay_in_their_block(format):
    x = np.full((4, 16), 3.0, np.float32)
    x[0, 0], x[1, 0], x[2] = np.nan, np.inf, 0
    rounded = np.asarray(round_to(x, format))
    assert np.isnan(rounded[:2]).all()
    np.testing.assert_allclose(rounded[2:], x[2:], rtol=3e-7)
    assert not round_to(0 * x[2:], format).any()
    assert round_to(jnp.zeros((2, 0)), format).shape == (2, 0)
    assert jax.grad(lambda x: 3 * round_to(x, format))(1.3) == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_stochastic_blocks_are_unbiased(format):
    x = jnp.full((2**12, 16), 1.3).at[:, 0].set(6)
    rounded = np.asarray(round_to(x, format, key=jax.random.key(0)))[:, 1:]
    np.testing.assert_allclose(np.unique(rounded), [1, 1.5], rtol=3e-7)
    assert rounded.mean() == pytest.approx(1.3, abs=0.005)


def test_block_formats_refuse_to_overflow():
    with pytest.raises(ValueError, match="'mxfp8' always saturates"):
        round_to(1.0, "mxfp8", overflow="ieee")
