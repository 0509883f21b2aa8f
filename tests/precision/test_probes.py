import contextlib

import jax
import pytest

import gatework as gw
from tests.checkpoints import assert_logits, expected, model_of
from tests.models.test_sharding import mesh_of


@pytest.mark.parametrize("entered", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_sharded_model_is_probed_under_any_mesh_of_the_callers(entered):
    mesh, (tokens, logits) = mesh_of(data=2, model=2), (x[:, :6] for x in expected("llama"))
    model, site = gw.replace(model_of("llama"), mesh=mesh), "layers.0.residual"
    with jax.set_mesh(mesh) if entered else contextlib.nullcontext():
        rows, reversed_rows = (
            jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
            for x in (tokens, tokens[::-1])
        )
        whole, sites = gw.capture(model, rows, site)
        patch = {site: lambda x: sites[site] + 0 * x}
        patched = gw.capture(model, reversed_rows, [], patch=patch)[0]
        scores = gw.log_probs(model, rows)
        if entered:
            whole, scores = whole + 0 * rows[..., None], scores + 0 * rows[:, 1:]
    assert_logits(whole, logits)
    assert_logits(patched, logits)
    assert_logits(scores, gw.log_probs(model_of("llama"), tokens))
