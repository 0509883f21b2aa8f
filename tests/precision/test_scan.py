import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import gatework as gw
from gatework.formats import Scaled
from gatework.precision import Table, nbytes, plan, round_weights, sensitivity
from tests.checkpoints import expected, model_of
from tests.precision import measures

TOKENS, LOGITS = (x[:, :24] for x in expected("granitemoe"))
TEXT = Path(__file__).parents[2] / "notebooks" / "text"
AFFINE3 = "affine3", 32

pytestmark = pytest.mark.filterwarnings("ignore:quantize. the group size")


@pytest.fixture
def compiles():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.exhaustive
def test_each_weight_costs_what_quantizing_it_alone_does():
    model = model_of("granitemoe")
    scan = sensitivity(model, TOKENS, AFFINE3)
    assert (np.diff(scan.ranking.kl) <= 0).all()
    costs = dict(list(scan.ranking))
    for path in "embed.weight", "layers.1.ffn.experts.gate_up", "head.weight":
        changed = round_weights(model, AFFINE3, path)(TOKENS)
        assert costs[path] == pytest.approx(measures.kl(LOGITS, changed).mean(), rel=1e-3)
    path = "layers.0.mixer.qkv.weight"
    small = gw.quantize(model, {path: AFFINE3})
    assert costs[path] == pytest.approx(measures.kl(LOGITS, small(TOKENS)).mean(), rel=1e-3)
    np.testing.assert_allclose(model(TOKENS), LOGITS, atol=1e-4)
    measures.assert_displays(scan, path)


@pytest.mark.exhaustive
def test_the_one_weight_that_a_format_cannot_hold_ranks_first():
    model = model_of("granitemoe")
    planted = round_weights(model, "mxfp4")
    planted.layers[1].mixer.out.weight[...] = model.layers[1].mixer.out.weight[...]
    ranking = sensitivity(planted, TOKENS, "mxfp4").ranking
    assert ranking[0].name == "layers.1.mixer.out.weight" and ranking[0].kl > 0
    assert len(ranking) == 12 and not ranking.kl[1:].any()


@pytest.mark.exhaustive
def test_each_site_costs_what_its_policy_does():
    model = model_of("granitemoe")
    costs = dict(list(sensitivity(model, TOKENS, "float8_e5m2", of="sites").ranking))
    assert len(costs) == 10
    for site in "embed", "layers.0.routing", "layers.1.mixer", "layers.0.residual", "logits":

        def lowered(x):
            return x.astype("float8_e5m2") if x.dtype == np.float32 else x

        patch = {site: lambda value: jax.tree.map(lowered, value)}
        changed = gw.capture(model, TOKENS, [], patch=patch)[0]
        assert costs[site] == pytest.approx(measures.kl(LOGITS, changed).mean(), rel=1e-2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("of", ["weights", "sites"])
def test_further_trials_compile_nothing(of, compiles):
    model = model_of("granitemoe")
    sensitivity(model, TOKENS, "float8_e3m4", of=of, names=["layers.1.*"])
    assert compiles
    compiles.clear()
    assert len(sensitivity(model, TOKENS, "float8_e3m4", of=of, names="layers.*").ranking) >= 8
    assert not compiles


@pytest.mark.exhaustive
def test_a_plan_fits_its_budget_and_beats_one_format():
    model, formats = model_of("granitemoe"), ["affine2", "affine3", "affine6"]
    uniform = gw.quantize(model, {"*": AFFINE3})
    chosen = plan(model, sensitivity(model, TOKENS, AFFINE3), nbytes(uniform), formats=formats)
    mixed = gw.quantize(model, chosen)
    assert nbytes(mixed) == chosen.nbytes <= nbytes(uniform)
    assert chosen["layers.0.ffn.router.weight"] in (("affine6", 32), None)
    kl, uniform_kl = (measures.kl(LOGITS, m(TOKENS)).mean() for m in (mixed, uniform))
    assert kl < uniform_kl and 0.5 < chosen.predicted_kl / kl < 2
    measures.assert_displays(chosen, "affine6")


@pytest.mark.exhaustive
def test_a_plan_with_calibration_is_tried_against_one_format():
    model, names, formats = model_of("granitemoe"), "*.mixer.out", ["affine2", AFFINE3, "affine4"]
    uniform = gw.quantize(model, {names: AFFINE3}, calibration=TOKENS)
    scan = sensitivity(model, TOKENS, AFFINE3, names=names)
    # It says that one weight does all the harm, so the other would be cut to 2 bits.
    wrong = dataclasses.replace(scan, ranking=Table(name=scan.ranking.name[::-1], kl=[1, 0]))
    assert ("affine2", 32) in plan(model, wrong, nbytes(uniform), formats=formats).values()
    chosen = plan(model, wrong, nbytes(uniform), formats=formats, calibration=TOKENS)
    assert set(chosen.values()) == {AFFINE3} and chosen.nbytes == nbytes(uniform)
    kl = measures.kl(LOGITS, uniform(TOKENS)).mean()
    assert chosen.kl == chosen.uniform_kl == pytest.approx(kl, rel=1e-3)


@pytest.mark.exhaustive
def test_a_plan_leaves_alone_what_it_can_afford_or_has_not_scanned():
    model = model_of("granitemoe")
    scan = sensitivity(model, TOKENS, AFFINE3, names="head")
    assert dict(plan(model, scan, nbytes(model), formats=[AFFINE3])) == {"head.weight": None}
    assert dict(plan(model, scan, nbytes(model) - 0.5, formats=[AFFINE3])) == {
        "head.weight": AFFINE3
    }
    with pytest.raises(ValueError, match=r"max_bytes=1000 is below \d+"):
        plan(model, scan, 1000, formats=[AFFINE3])
    with pytest.raises(ValueError, match="float32 leaves unchanged"):
        plan(model, sensitivity(model, TOKENS, "float32", names="head"), 10**6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: sensitivity(m, TOKENS, "int4"), r"use gw.formats.Scaled\(.int4.\)"),
        (lambda m: sensitivity(m, TOKENS, "fp9", of="sites"), "not a signed float format"),
        (lambda m: sensitivity(m, TOKENS, Scaled("int8", "tensor"), of="sites"), "later tokens"),
        (lambda m: round_weights(m, {"qkv": "mxfp4"}), "'qkv' matches no matrix"),
        (lambda m: sensitivity(m, TOKENS, "mxfp4", of="layers"), "of='layers'"),
        (lambda m: sensitivity(m, TOKENS, "mxfp4", names="qkv"), "names='qkv' matches nothing"),
        (lambda m: round_weights(gw.quantize(m, {"head": AFFINE3}), "mxfp4"), "quantized already"),
        (lambda m: plan(m, {}, 1), "must come from sensitivity"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model_of("granitemoe"))


@pytest.mark.trained
def test_a_plan_beats_uniform_quantization_of_smollm2_on_held_out_text():
    model, tokenizer = gw.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    calibration, held_out = (
        np.array([tokenizer.encode((TEXT / name).read_text())[:length]])
        for name, length in (("calibration.txt", 48), ("held_out.txt", 192))
    )
    uniform = gw.quantize(model, "affine4")
    scan = sensitivity(model, calibration, "affine4")
    mixed = gw.quantize(model, plan(model, scan, nbytes(uniform)))
    assert nbytes(mixed) <= nbytes(uniform)
    logits = model(held_out)
    mixed_kl, uniform_kl = (measures.kl(logits, m(held_out)).mean() for m in (mixed, uniform))
    assert mixed_kl < uniform_kl
