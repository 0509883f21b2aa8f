"""`ranges`, and inner sites in `compare`, `sensitivity` and `drift`."""

import jax.numpy as jnp
import numpy as np
import pytest

import gatework as gw
from gatework.formats import Scaled
from gatework.precision import compare, delta_inputs, drift, ranges, sensitivity
from tests.checkpoints import expected, model_of
from tests.models.conftest import drawn
from tests.precision import measures, rounding
from tests.references import f64

TOKENS = expected("llama")[0][:, :8]


@pytest.fixture(scope="module")
def spiked():
    """One channel of the last product's input is thousands of times the others."""
    model = drawn(gw.models.PRESETS["tiny-llama"] | {"num_hidden_layers": 1})
    weight = model.layers[0].ffn.gate_up.weight
    values = np.array(weight[...])
    values[len(values) // 2 + 5] *= 10_000
    weight.set_value(jnp.asarray(values))
    return model


def test_ranges_equal_numpy_on_the_captured_values(spiked):
    site, mask = "layers.0.ffn.down.input", np.arange(8) < np.array([[8], [5]])
    report = ranges(spiked, TOKENS, {site: "float4_e2m1fn"}, names=[site, "*.keys"], mask=mask)
    x = f64(gw.capture(spiked, TOKENS, site)[1][site])[mask]
    keys, row = report.sites
    peaks = np.abs(x).max(axis=0)
    wanted = x.min(), x.max(), peaks.max(), 5, np.median(peaks)
    np.testing.assert_allclose(row[1:6], wanted, rtol=1e-4)
    assert row.saturated == np.mean(np.abs(x) > 7) > 0
    assert row.flushed == np.mean(rounding.to_float(x, "float4_e2m1fn") == 0) > 0
    assert np.isnan(keys.saturated) and report.largest_site == site
    found = report.outliers.channel[report.outliers.site == site]
    assert found[0] == 5 and set(found) == set(np.flatnonzero(peaks > 6 * np.median(peaks)))
    fixed = report.calibrated(Scaled("int8", "tensor"), "*.input")
    assert fixed == {site: Scaled("int8", "tensor", bounds=(row.least, row.greatest))}
    with pytest.raises(ValueError, match="No other has a fixed scale"):
        report.calibrated(Scaled("int8"))
    assert site in str(report) and report.to_dict()["sites"]["saturated"][0] is None


@pytest.mark.exhaustive
def test_compare_names_the_site_that_saturates_and_calibration_cures_it(spiked):
    site = "layers.0.ffn.down.input"
    measured = ranges(spiked, TOKENS, "float8_e4m3fn")
    measures.assert_displays(measured, site)
    fp8 = gw.Precision(sites={"*.input": "float8_e4m3fn"}, kv_cache="float8_e4m3fn")
    report = compare(spiked, gw.replace(spiked, precision=fp8), TOKENS)
    assert report.saturated_site == report.worst_site == site
    (row,), (seen,) = report.saturation, measured.sites[measured.sites.site == site]
    assert row == pytest.approx((site, seen.saturated, seen.largest, 448)) and "448" in str(report)
    inputs = [s for s in measured.sites.site if s.endswith("input")]
    assert report.sites.site[report.sites.added != 0].tolist() == inputs
    measures.assert_displays(report, site)

    fixed = gw.Precision(sites=measured.calibrated(Scaled("float8_e4m3fn", "tensor"), site))
    cured = compare(spiked, gw.replace(spiked, precision=fixed), TOKENS)
    assert cured.saturated_site is None and cured.kl < report.kl


@pytest.mark.exhaustive
def test_keys_that_later_layers_share_cost_what_their_policy_does():
    sizes = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    model = drawn(gw.models.PRESETS["tiny-gemma4"] | sizes | {"enable_moe_block": False})
    tokens, logits, site, format = TOKENS, model(TOKENS), "layers.0.mixer.keys", Scaled("int3")
    coarse = gw.replace(model, precision=gw.Precision(sites={site: format}))
    scan = sensitivity(model, tokens, format, of="sites", names=site)
    assert scan.ranking.kl[0] == pytest.approx(measures.kl(logits, coarse(tokens)).mean(), rel=1e-2)
    measures.assert_displays(scan, "int3")


@pytest.mark.exhaustive
def test_a_state_is_compared_and_scanned_in_decoding():
    model, site = gw.replace(model_of("qwen3_5")), "layers.0.mixer.state"
    del model.layers[1:]
    coarse = gw.replace(model, precision=gw.Precision(sites={site: "float8_e5m2"}))
    report = compare(model, coarse, TOKENS, decode=True)
    assert report.sites.site[report.sites.added != 0].tolist() == [site]
    with pytest.raises(ValueError, match="pass decode=True"):
        sensitivity(model, TOKENS, "float8_e5m2", of="sites", names=site)
    scan = sensitivity(model, TOKENS, "float8_e5m2", of="sites", names=site, decode=True)
    assert scan.ranking.kl[0] == pytest.approx(report.kl, rel=1e-2) and report.kl > 1e-5


@pytest.mark.exhaustive
def test_drift_takes_scaled_formats_and_functions():
    def halves(x):
        return x.astype("float16")

    formats = [halves, "float16", Scaled("int8")]
    final = drift(delta_inputs(4, size=8), formats=formats, chunk_sizes=[1]).final
    assert final.format.tolist() == ["halves", *["float16"] * 2, *["Scaled('int8', 'row')"] * 2]
    assert (
        final.error[0] == pytest.approx(final.error[1], rel=0.01)
        and final.error[1] < final.error[3]
    )
