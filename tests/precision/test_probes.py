import contextlib

import jax
import numpy as np
import pytest

import gatework as gw
from tests.checkpoints import assert_logits, expected, model_of
from tests.models.test_sharding import mesh_of


@pytest.mark.exhaustive
@pytest.mark.parametrize("entered", [True, False])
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


@pytest.mark.exhaustive
def test_a_routing_is_patched_with_a_plain_pair():
    """With no weight on any expert, the block adds nothing."""
    patch = {"layers.0.routing": lambda routing: (routing.indices, 0 * routing.weights)}
    sites = gw.capture(model_of("granitemoe"), [[1, 2]], "*.ffn", patch=patch)[1]
    assert not np.any(sites["layers.0.ffn"]) and np.all(sites["layers.1.ffn"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: gw.capture((m, None), [[1]], "*"), "model is a tuple"),
        (lambda m: gw.log_probs((m, None), [[1]]), "model is a tuple"),
        (lambda m: gw.capture(m, "The sky", "*"), "tokens is text"),
        (lambda m: gw.capture(m, [[1]], None), "names=None must be globs"),
        (lambda m: gw.capture(m, [[1]], [], patch=abs), "patch must map globs to functions"),
        (lambda m: gw.capture(m, [[1]], [], patch={"embed": 0}), "globs to functions"),
        (lambda m: gw.capture(m, [[1]], [], patch={"embed": lambda x: None}), "gave None"),
        (
            lambda m: gw.capture(m, [[1]], [], patch={"*.routing": lambda r: r[1]}),
            "indices, weights",
        ),
        (lambda m: gw.Precision(sites=["embed"]), "must map globs to formats"),
        (lambda m: gw.Precision(sites={0: "mxfp4"}), "must map globs to formats"),
        (lambda m: gw.Precision(kv_cache=""), "not a signed float format"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model_of("granitemoe"))
