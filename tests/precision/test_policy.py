"""A policy cannot change, and no token's rounding depends on a later token or another row."""

import copy
import dataclasses
import pickle

import jax
import numpy as np
import pytest

import gatework as gw
from tests.checkpoints import expected, model_of


def test_a_policy_cannot_change():
    pair, sites = [5, 2], {"embed": "bfloat16"}
    policy = gw.Precision(state=pair, sites=sites | {"logits": pair})
    pair[1], sites["embed"] = 10, "float16"
    assert policy == gw.Precision(state=(5, 2), sites={"embed": "bfloat16", "logits": (5, 2)})
    for change in (
        lambda sites: sites.__setitem__("embed", "float16"),
        lambda sites: sites.update(embed="float16"),
        lambda sites: sites.pop("embed"),
        lambda sites: sites.clear(),
    ):
        with pytest.raises(TypeError, match="cannot change"):
            change(policy.sites)
    assert copy.deepcopy(policy) == pickle.loads(pickle.dumps(policy)) == policy
    assert dataclasses.asdict(policy)["sites"] == policy.sites
    assert dataclasses.replace(policy, sites=policy.sites | {"*": "mxfp4"}).sites["*"] == "mxfp4"


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen3_5", "nvfp4"),
        pytest.param("qwen3_5_moe", "nvfp4", marks=pytest.mark.exhaustive),
        pytest.param("gemma4_moe", "nvfp4", marks=pytest.mark.exhaustive),
        pytest.param("lfm2_moe", "mxfp4", marks=pytest.mark.exhaustive),
    ],
)
def test_rounding_is_causal_and_each_row_is_alone(name, format):
    policy = gw.Precision(state=format, kv_cache=format, router=format, sites={"*": format})
    model, tokens = gw.replace(model_of(name), precision=policy), expected(name)[0][:, :16]

    def logits(tokens):
        first, cache = model.extend(tokens[:, :8], model.init_cache(2, 16))
        return np.concatenate([first, model.extend(tokens[:, 8:], cache)[0]], axis=1)

    changed = tokens.copy()
    changed[0, 10:], changed[1] = 1, 2
    before, after = logits(tokens), logits(changed)
    np.testing.assert_array_equal(before[0, :10], after[0, :10])
    assert (before[0, 10:] != after[0, 10:]).any()


def test_a_row_past_the_context_is_nan_under_a_traced_mask():
    model, (tokens, logits) = gw.replace(model_of("llama")), expected("llama")
    model.context, mask = 4, np.arange(6) < np.array([[4], [5]])

    @jax.jit
    def run(mask):
        return model(tokens[:, :6], mask=mask), gw.log_probs(model, tokens[:, :6], mask=mask)

    out, scores = map(np.asarray, run(mask))
    np.testing.assert_allclose(out[0, :4], logits[0, :4], atol=1e-4)
    assert np.isnan(out[1]).all() and np.isnan(scores[1, :4]).all() and np.isfinite(scores[0]).all()
