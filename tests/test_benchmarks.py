"""The benchmark's forms and checks, at small sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import ours, timing
from benchmarks.workloads import Delta, DeltaGradient, DeltaLayer, Grouped, Linear, Route, Sample
from tests.conftest import further


@pytest.mark.parametrize(
    "work",
    [
        further(Delta(1, 1)),
        further(DeltaLayer(1)),
        further(Grouped(1, (3, 16, 64))),
        further(Route(3)),
        further(Sample(1, 50)),
        further(Linear("q8_0", 2, 128, 16)),
        further(Linear("affine4", 2, 128, 16)),
        further(Grouped(20, (3, 16, 64))),
    ],
    ids=str,
)
def test_right_results_pass_and_wrong_ones_do_not(backend, work, monkeypatch):
    monkeypatch.setattr(Linear, "copies", 1)
    monkeypatch.setattr(ours, "timed", lambda call, *arguments: (jax.jit(call)(*arguments), 1.0))
    inputs = work.inputs()
    if not (measured := ours.FORMS[type(work)](work, backend, *jax.device_put(inputs))):
        pytest.skip("there is no such form")
    results = [np.asarray(x) for x in measured[0]]
    assert work.error(inputs, results) <= work.tolerance
    assert work.error(inputs, [x // 2 for x in results]) > work.tolerance


@pytest.mark.exhaustive
def test_a_wrong_gradient_does_not_pass(monkeypatch):
    monkeypatch.setattr(ours, "timed", lambda call, *arguments: (call(*arguments), 1.0))
    work = DeltaGradient(1, 9)
    inputs = work.inputs()
    results = [np.asarray(x) for x in ours.delta_gradient(work, "xla", *inputs)[0]]
    assert work.error(inputs, results) <= work.tolerance
    assert work.error(inputs, [*results[:5], -results[5], *results[6:]]) > work.tolerance


def test_the_timing_loop_runs_every_turn():
    """If XLA ran the function once, no number of turns would take long enough."""
    x = jnp.ones((128, 128))
    results, time = timing.in_a_loop(jnp.matmul, x, x)
    assert results[0, 0] == 128 and time > 0.2  # a core does not do 2e13 operations a second
