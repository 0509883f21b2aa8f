import numpy as np
import pytest

from gatework.precision import delta_inputs, drift
from tests import references
from tests.precision import measures


@pytest.mark.exhaustive
def test_drift_equals_a_recurrence_that_casts_its_state():
    inputs = references.delta_inputs(0, 2, 20, 2, 4, 8, 16)
    report = drift(inputs, formats=["float32", "float16"], chunk_sizes=[1, 10])
    assert (
        len(report.final) == 6 and report.final.error[report.final.format == "float32"].max() < 1e-6
    )
    exact = references.gated_delta(*inputs)[1]
    for row in report.final[
        (report.final.format == "float16") & (report.final.rounding == "nearest")
    ]:
        state = None
        for start in range(0, 20, row.chunk_size):
            chunk = (x[:, start : start + row.chunk_size] for x in inputs)
            state = references.gated_delta(*chunk, state)[1].astype(np.float16)
        error = measures.mean_error(exact.reshape(8, -1), state.reshape(8, -1))
        assert row.error == pytest.approx(error, rel=0.02)
    assert sorted(set(report.errors.length[report.errors.chunk_size == 1])) == [1, 2, 4, 8, 16, 20]
    measures.assert_displays(report, "stochastic")


@pytest.mark.exhaustive
def test_nearest_rounding_loses_a_slow_decay_and_stochastic_keeps_it():
    """Each token takes 2**-10 off the state, which is under half a place of bfloat16."""
    q, k, v, g, beta = delta_inputs(513, size=16)
    g[:], beta[:, 1:] = -(2.0**-10), 0
    nearest, stochastic = drift((q, k, v, g, beta), formats=["bfloat16"], chunk_sizes=[1]).final
    assert nearest.error == pytest.approx(np.exp(0.5) - 1, abs=0.005)
    assert stochastic.rounding == "stochastic" and stochastic.error < 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: drift(delta_inputs(4)[:4]), r"\(q, k, v, g, beta\)"),
        (lambda: drift(delta_inputs(4), formats="bfloat16"), "must be lists"),
        (lambda: drift(delta_inputs(4), formats=["fp9"]), "format='fp9'"),
        (lambda: drift(delta_inputs(4), chunk_sizes=[0]), "chunk_sizes=0"),
        (lambda: delta_inputs(half_life=0), "half_life=0"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
