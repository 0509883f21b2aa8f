import functools

import numpy as np
import pytest
from flax import nnx

import gatework as gw
from gatework.precision import audit
from tests.checkpoints import expected, model_of
from tests.conftest import ON_GPU, kernels_runnable
from tests.precision import measures

NOISE = 1e-4


def first_layers(name, count, **policy):
    """A shorter model, since an audit compiles it up to ten times."""
    model = gw.replace(model_of(name))
    del model.layers[count:]
    return gw.replace(model, precision=gw.Precision(**policy))


@pytest.mark.exhaustive
def test_a_scale_shared_between_tokens_is_traced_to_its_site():
    """NVFP4 scales by the largest value in the call, so one row or token depends on the others.

    A policy gives each token its own scale, so the fault is planted as a module.
    """
    model = first_layers("llama", 2)
    mixer, shared = model.layers[1].mixer, functools.partial(gw.formats.round_to, format="nvfp4")
    mixer.out = nnx.Sequential(mixer.out, shared)
    tokens = expected("llama")[0][:, :4]
    report = audit(model, tokens, tolerance=NOISE)
    checks = {row.check: row for row in report.checks}
    assert checks["repeat"].identical and not report.identical
    assert checks["repeat"].first_site is checks["prefill"].first_site is None
    assert checks["batch"].first_site == checks["decode"].first_site == "layers.1.mixer"
    assert ON_GPU or ("backend" not in checks and "every op runs on 'xla'" in report.skipped)

    alone = np.concatenate([model(row[None]) for row in tokens])
    together = np.asarray(model(np.concatenate([(tokens[-1:] + 1) % model.vocabulary, tokens])))[1:]
    assert checks["batch"].max_difference == np.abs(together - alone).max() > 0
    assert checks["batch"].kl == pytest.approx(measures.kl(alone, together).mean(), rel=1e-2)
    measures.assert_displays(report, "layers.1.mixer")


@pytest.mark.exhaustive
def test_a_coarse_state_parts_decoding_from_prefill():
    model = first_layers("qwen3_5", 1, state="float8_e5m2")
    report = audit(model, expected("qwen3_5")[0][:1, :3], tolerance=NOISE)
    parted = {row.check: row.first_site for row in report.checks if row.first_site}
    assert parted == {"decode": "layers.0.mixer"}
    measures.assert_displays(report, "layers.0.mixer")


@pytest.mark.exhaustive
def test_a_kernel_is_set_against_plain_jax():
    model = gw.replace(first_layers("granitemoe", 1), backend="gpu")
    with kernels_runnable():
        report = audit(model, [[3]], tolerance=NOISE)
    assert report.skipped is None and report.checks[-1].check == "backend"
    assert not any(report.checks.first_site) and report.checks.max_difference.max() < NOISE
