import gfloat
import jax.numpy as jnp
import numpy as np
import pytest
from gfloat import formats

from gatework.precision import sweep, ulp
from tests.precision import measures
from tests.precision.measures import further

INFO = {
    "bfloat16": formats.format_info_bfloat16,
    "float16": formats.format_info_binary16,
    "float8_e4m3fn": formats.format_info_ocp_e4m3,
    "float8_e5m2": formats.format_info_ocp_e5m2,
}


@pytest.mark.parametrize("dtype", INFO)
def test_ulp_counts_the_steps_between_neighbours(dtype):
    """Every pair of neighbours, subnormals included, as gfloat decodes them."""
    values = gfloat.decode_ndarray(INFO[dtype], np.arange(2 ** (INFO[dtype].k - 1)))
    values = values[np.isfinite(values)]
    low, high = values[:-1], values[1:]
    for sign in 1, -1:
        exact = sign * (low + 0.25 * (high - low))
        assert (ulp((sign * low).astype(dtype), exact) == 0.25).all()
        assert (ulp((sign * high).astype(dtype), exact) == 0.75).all()


def test_ulp_of_special_values():
    actual = np.array([np.inf, np.inf, np.inf, np.nan, np.nan, 1, 1, 65504], np.float16)
    exact = [np.inf, 1e6, 1, np.nan, 1, np.nan, np.inf, 65504 + 64]
    assert ulp(actual, exact).tolist() == [0, 0, np.inf, 0, np.inf, np.inf, np.inf, 2]
    assert ulp(jnp.float32(1), 1 + 2.0**-24) == 0.5
    with pytest.raises(TypeError, match="actual has dtype int"):
        ulp(1, 1.0)


@pytest.mark.parametrize(
    ("dtype", "count"),
    [further("bfloat16", 65280), further("float16", 63488), ("float8_e4m3fn", 254)],
)
def test_sweep_finds_one_planted_error(dtype, count):
    def faulty(x):
        return jnp.where(x == 1.5, x + 3 * float(jnp.finfo(dtype).eps), x)

    report = sweep(faulty, dtype, exact=lambda x: x)
    assert (report.worst, report.worst_input, len(report.inputs)) == (3, 1.5, count)
    assert report.mean == 3 / count and report.correctly_rounded == (count - 1) / count
    measures.assert_displays(report, dtype)


def test_sweep_runs_the_function_itself_in_float64():
    report = sweep(jnp.exp, "float16", within=(1, 2))
    np.testing.assert_allclose(report.inputs.exact, np.exp(1 + np.arange(1025) / 1024), rtol=1e-14)
    assert 0.49 < report.worst < 0.51 and report.mean == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sweep(jnp.exp, "float32"), "too many values"),
        (lambda: sweep(jnp.sum), "must be elementwise"),
        (lambda: sweep(lambda x: x.astype("float32")), "Pass exact="),
        (lambda: sweep(jnp.exp, within=(2, 1)), "holds no bfloat16"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
