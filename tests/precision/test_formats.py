"""Scaled formats, tables, functions and packed formats, as `round_to` takes them."""

import statistics

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gatework as gw
from gatework.formats import Scaled, round_to
from tests.precision import rounding
from tests.precision.measures import further
from tests.references import f64


def hard_rows():
    """Random rows of many sizes; then ties, zeros, a constant, one sign, and one outlier."""
    rng = np.random.default_rng(0)
    random = rng.standard_normal((9, 70)) * np.geomspace(1e-9, 1e9, 9)[:, None]
    ties = [np.clip(np.arange(70) / 2 - 7, -top, top) * 0.25 for top in (6, 7)]
    ties.append(np.append(np.arange(69) - 34.5, 127))
    edges = np.zeros(70), np.full(70, -3.0), rng.uniform(5, 6, 70), np.append(random[4, 1:], 1e4)
    return np.vstack([random, *ties, *edges]).astype(np.float32)


@pytest.mark.parametrize(
    ("element", "block", "options"),
    [
        ("int8", "row", {}),
        ("int4", 32, {"symmetric": False}),
        ("float8_e4m3fn", (3, 32), {}),
        ("nf4", 64, {}),
        further("int4", "row", {"scale": "float16"}),
        further("int2", "tensor", {}),
        further("int8", "row", {"symmetric": False}),
        further("float4_e2m1fn", 16, {"scale": "float8_e4m3fn"}),
        further((-2.0, -0.5, 0.25, 1.0), "row", {}),
    ],
)
def test_scaled_formats_equal_their_definition(element, block, options):
    x = hard_rows()
    expected = rounding.scaled(x, element, block, **options)
    np.testing.assert_array_equal(round_to(x, Scaled(element, block, **options)), expected)


def test_nf4_has_the_published_values_which_are_normal_quantiles():
    quantile, top = statistics.NormalDist().inv_cdf, 0.9677083
    halves = [[quantile(p) for p in np.linspace(top, 0.5, n)[:-1]] for n in (8, 9)]
    derived = np.sort([*-np.array(halves[0]), 0, *halves[1]]) / quantile(top)
    np.testing.assert_allclose(rounding.NF4, derived, atol=1e-6)
    x = np.linspace(-1, 1, hard_rows().size, dtype=np.float32).reshape(-1, 70)
    x[:, 0] = x[:, 64] = 1
    assert np.unique(round_to(x, Scaled("nf4", 64))).tolist() == rounding.NF4


def test_a_table_takes_the_nearest_value_and_fixed_bounds_saturate():
    x = np.float32([-np.inf, -9, -1.5, -0.5, 0.2, 1.5, 2.5, 3.6, np.inf, np.nan])
    table, fixed = (3, -2, 0, -1), Scaled("int3", "tensor", bounds=(-1, 3))
    got = jax.jit(lambda x: (round_to(x, table), round_to(x, fixed)))(x)
    np.testing.assert_array_equal(got[0], [-2, -2, -2, 0, 0, 0, 3, 3, 3, np.nan])
    np.testing.assert_array_equal(got[1], [-3, -3, -2, 0, 0, 2, 2, 3, 3, np.nan])


def test_packed_formats_give_the_values_of_gguf_and_of_quantize():
    x, q8_0 = hard_rows()[3:7, :64], gguf.GGMLQuantizationType.Q8_0

    @jax.jit
    def run(x):
        packed = gw.quantize(x, "affine4", group_size=32).dequantize()
        return round_to(x, "q8_0"), round_to(x, ("affine4", 32)), packed

    as_q8_0, as_affine, packed = run(x)
    np.testing.assert_array_equal(as_q8_0, gguf.dequantize(gguf.quantize(x, q8_0), q8_0))
    np.testing.assert_allclose(as_affine, packed, rtol=1e-6, atol=1e-7 * np.abs(x[0]).max())


def test_a_function_is_a_format_whose_gradient_is_one():
    def loss(x, step):
        return 3 * round_to(x, lambda y: jnp.floor(y / step) * step)

    assert jax.jit(jax.value_and_grad(loss))(1.3, 0.5) == (3, 3)
    with pytest.raises(ValueError, match=r"must give an array of shape \(2,\)"):
        jax.eval_shape(lambda: round_to(jnp.ones(2), jnp.sum))
    with pytest.raises(ValueError, match="Give the function a `key`"):
        jax.eval_shape(lambda: round_to(1.0, jnp.floor, key=jax.random.key(0)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("format", "low", "high"),
    [
        (Scaled("int3"), 0, 2),
        (Scaled("int2", symmetric=False), 0, 2),
        (Scaled((0.0, 0.125, 0.5, 1.0)), 0.75, 3),
        ("affine2", 0, 2),
    ],
)
def test_stochastic_rounding_is_unbiased_and_special_values_stay_in_their_block(format, low, high):
    x = np.full((2**11, 32), 1.3, np.float32)
    x[:, :2], x[0, 5], x[1, 5] = (6, 0), np.nan, -np.inf
    rounded = np.asarray(round_to(x, format, key=jax.random.key(0)))
    assert np.isnan(rounded[:2]).all()
    np.testing.assert_allclose(np.unique(rounded[2:, 2:]), [low, high], atol=1e-6)
    assert rounded[2:, 2:].mean() == pytest.approx(1.3, abs=0.015)


@pytest.mark.exhaustive
def test_scaled_formats_take_any_shape_and_stay_within_the_dtype():
    x = np.float16([[-65504, 100, 65504]])

    @jax.jit
    def run(x):
        asymmetric, tiles = Scaled("int2", symmetric=False), Scaled("int8", (4, 2))
        powers = Scaled("int4", scale="float8_e8m0fnu")
        pairs = (x, asymmetric), (x[0, 1], tiles), (x[:, :0], tiles), (x / 100, powers)
        return [round_to(*pair) for pair in pairs]

    wide, scalar, empty, by_powers = run(x)
    assert wide.dtype == x.dtype and np.isfinite(wide).all()
    assert scalar == 100 and empty.shape == (1, 0)
    np.testing.assert_array_equal(f64(by_powers), [[-448, 0, 448]])  # 655 / 7 is nearest to 64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scaled("int9"), "element='int9'"),
        (lambda: Scaled((1.0, np.nan, 2.0)), "element="),
        (lambda: Scaled("bfloat16"), "range of float32"),
        (lambda: Scaled("int8", 0), "block=0"),
        (lambda: Scaled("int8", "channel"), "block='channel'"),
        (lambda: Scaled("nf4", symmetric=False), "needs an integer element"),
        (lambda: Scaled("int8", scale="int8"), "scale='int8'"),
        (lambda: Scaled("int8", bounds=(0, 1)), "block='tensor'"),
        (lambda: Scaled("int8", "tensor", bounds=(1, 0)), r"\(least, greatest\)"),
        (lambda: round_to(1.0, ("affine4", 48)), "group size"),
        (lambda: round_to(1.0, Scaled("int8"), overflow="ieee"), "always saturates"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
