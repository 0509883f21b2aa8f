import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gatework as gw
from gatework.layers import decoder
from gatework.layers.run import Run
from gatework.precision import Table, compare
from gatework.precision.distances import kl_divergence
from tests.checkpoints import expected, model_of
from tests.models.test_sharding import mesh_of
from tests.precision import measures
from tests.precision.measures import further
from tests.references import f64, sigmoid

TOKENS = expected("granitemoe")[0][:, :24]


def rounded_at(model, site, format="float8_e5m2"):
    return gw.replace(model, precision=gw.Precision(sites={site: format}))


@pytest.mark.parametrize(
    ("name", "decode"),
    [
        ("llama", False),
        further("granitemoe", False),
        further("gemma4_e_multimodal", True),
        further("gemma4_moe", False),
    ],
)
def test_a_model_equals_itself_and_transformers(name, decode):
    model, (tokens, logits) = model_of(name), (x[:, :24] for x in expected(name))
    report = compare(model, model, tokens, decode=decode)
    assert (report.kl, report.top1_agreement, report.perplexity_change) == (0, 1, 0)
    assert report.first_site is report.worst_site is None and not report.expert_flips
    assert not report.sites.added.any() and not report.sites.accumulated.any()
    assert not report.layers.added.any()
    assert report.perplexity == pytest.approx(measures.perplexity(logits, tokens), rel=1e-5)
    assert (report.positions.top1 == logits.argmax(axis=-1).ravel()).all()


@pytest.mark.parametrize(
    ("site", "format"),
    [
        further("embed", "mxfp8"),
        further("layers.0.residual", "bfloat16"),
        further("layers.1.mixer", "mxfp4"),
        further("layers.1.routing", "float16"),
        further("layers.0.ffn", "nvfp4"),
        further("logits", "float8_e4m3fn"),
    ],
)
def test_a_coarse_site_is_named_and_no_other(site, format):
    model = model_of("granitemoe")
    report = compare(model, rounded_at(model, site, format), TOKENS)
    assert report.first_site == report.worst_site == site
    assert report.sites.site[report.sites.added != 0].tolist() == [site]
    assert report.sites.site[report.sites.accumulated != 0][0] == site
    assert report.kl > 0


@pytest.mark.exhaustive
def test_figures_equal_float64_on_the_whole_models(monkeypatch):
    monkeypatch.setattr("gatework.transforms.walk._LOGITS_AT_ONCE", 16 * 67)
    model = model_of("granitemoe")
    coarse = gw.precision.round_weights(model, "mxfp4", "layers.*")
    report = compare(model, coarse, TOKENS)
    (logits, truth), (changed, sites) = (gw.capture(m, TOKENS, "*") for m in (model, coarse))

    logits, changed = f64(logits), f64(changed)
    kl = measures.kl(logits, changed)
    np.testing.assert_allclose(report.positions.kl, kl.ravel(), rtol=1e-3)
    assert report.kl == pytest.approx(kl.mean(), rel=1e-4)
    assert report.top1_agreement == np.mean(np.argmax(logits, -1) == np.argmax(changed, -1)) < 1
    before, after = (measures.perplexity(x, TOKENS) for x in (logits, changed))
    assert report.perplexity_change == pytest.approx(after - before, abs=1e-3)

    def by_expert(value):
        if not isinstance(value, gw.ops.Routing):
            return value
        return (
            (np.eye(model.layers[0].ffn.experts.count)[value.indices].T * value.weights.T).sum(1).T
        )

    errors = [measures.mean_error(by_expert(truth[n]), by_expert(sites[n])) for n in truth]
    assert report.sites.site.tolist() == list(truth)
    np.testing.assert_allclose(report.sites.accumulated, errors, rtol=1e-4)
    patch = {"layers.0.residual": lambda _: truth["layers.0.residual"]}
    fed = gw.capture(coarse, TOKENS, "layers.1.*", patch=patch)[1]
    for site, added in ("residual", report.layers[1].added), ("mixer", report.sites[5].added):
        error = measures.mean_error(truth[f"layers.1.{site}"], fed[f"layers.1.{site}"])
        assert added == pytest.approx(error, rel=1e-4)

    flips = set()
    for layer, (row, position) in ((n, place) for n in (0, 1) for place in np.ndindex(2, 24)):
        old, new = (
            set(np.asarray(x[f"layers.{layer}.routing"][0])[row, position]) for x in (truth, sites)
        )
        flips |= {(layer, row, position, expert) for expert in old - new}
    assert flips == {flip[:4] for flip in report.expert_flips} != set()
    assert report.flipped == pytest.approx(len({flip[:3] for flip in flips}) / (2 * TOKENS.size))
    assert (report.expert_flips.margin >= 0).all() and (report.expert_flips.model_margin >= 0).all()
    assert report.flips_by_margin.flipped[:5].sum() > report.flips_by_margin.flipped[5:].sum()
    measures.assert_displays(report, "layers.0.mixer")


@pytest.mark.parametrize("name", [further("granitemoe"), further("lfm2_moe")])
def test_a_nudged_router_is_named_with_the_margin_of_each_flip(name):
    model, tokens = model_of(name), expected(name)[0][:, :24]
    nudged, last = gw.replace(model), len(model.layers) - 1
    nudged.layers[last].ffn.router.weight[...] *= jnp.linspace(0.3, 1.7, 32)
    report = compare(model, nudged, tokens)
    assert report.sites.site[report.sites.added != 0].tolist() == [report.first_site]
    assert report.first_site == f"layers.{last}.routing"

    layer, flips = model.layers[last], report.expert_flips
    assert set(flips.layer) == {last}
    sites = gw.capture(model, tokens, "*")[1]
    mixed = layer.branch_scale * f64(sites[f"layers.{last}.mixer"])
    x = (f64(sites[f"layers.{last - 1}.residual"]) + mixed)[flips.row, flips.position]
    x *= f64(layer.ffn_norm.weight[...]) / np.sqrt(
        (x * x).mean(-1, keepdims=True) + layer.ffn_norm.eps
    )
    for source, margins in (model, flips.margin), (nudged, -flips.model_margin):
        merits = x @ f64(source.layers[last].ffn.router.weight[...]).T
        if name == "lfm2_moe":
            merits = sigmoid(merits) + f64(layer.ffn.selection_bias[...])
        each = np.arange(len(flips))
        leads = merits[each, flips.dropped] - merits[each, flips.gained]
        np.testing.assert_allclose(margins, leads, atol=1e-5)


@pytest.mark.exhaustive
def test_a_coarse_state_shows_only_in_decoding_and_padding_is_left_out():
    model, (tokens, logits) = model_of("qwen3_5"), (x[:, :8] for x in expected("qwen3_5"))
    coarse = gw.replace(model, precision=gw.Precision(state="float8_e5m2"))
    mask = np.array([[0, 1, 1, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0, 0, 1, 0]], bool)
    padded = np.full(mask.shape, -1)
    padded[mask] = [*tokens[0], *tokens[1, :4]]
    report = compare(model, coarse, padded, mask=mask, decode=True)
    assert report.sites.site[report.sites.added != 0].tolist() == ["layers.0.mixer"]
    assert np.array_equal([report.positions.row, report.positions.position], np.nonzero(mask))

    cache, steps = coarse.init_cache(2, 8), []
    for t in range(8):
        step, cache = coarse.extend(tokens[:, t : t + 1], cache)
        steps.append(step)
    kl = measures.kl(logits, np.concatenate(steps, axis=1))
    np.testing.assert_allclose(report.positions.kl, [*kl[0], *kl[1, :4]], rtol=1e-2, atol=1e-9)
    scores = np.take_along_axis(measures.log_softmax(logits)[:, :-1], tokens[:, 1:, None], -1)
    scores = [0, *scores[0, :, 0], 0, *scores[1, :3, 0]]
    np.testing.assert_allclose(report.positions.reference_log_prob, scores, atol=1e-4)
    assert report.reference_perplexity == pytest.approx(np.exp(-sum(scores) / 10), rel=1e-4)


@pytest.mark.exhaustive
def test_nan_is_a_fault():
    model = model_of("granitemoe")
    broken = gw.replace(model)
    broken.layers[1].mixer.out.weight[...] *= jnp.nan
    report = compare(model, broken, TOKENS)
    assert report.first_site == report.worst_site == "layers.1.mixer"
    assert np.isnan(report.kl) and report.top1_agreement == 0
    assert report.to_dict()["kl"] is None
    measures.assert_displays(report, "layers.1.mixer")


@pytest.mark.parametrize("size", [1e-5, 1e-2, 100])
def test_kl_is_accurate_from_tiny_to_huge(size):
    logits, noise = np.random.default_rng(0).standard_normal((2, 4, 1000), np.float32)
    changed = logits + np.float32(size) * noise
    np.testing.assert_allclose(
        kl_divergence(logits, changed), measures.kl(logits, changed), rtol=0.02
    )


@pytest.mark.exhaustive
def test_the_default_policy_compiles_to_the_program_of_a_model_with_none(monkeypatch):
    model = model_of("qwen3_5_moe")
    monkeypatch.setattr(decoder, "_traced_once", decoder._run_layer)  # or it would hide a change

    def program(**policy):
        def extend(model, tokens):
            x, cache = model.advance(tokens, None, model.init_cache(1, 8))
            return model.logits(x), cache

        changed = gw.replace(model, precision=gw.Precision(**policy), backend="xla")
        return jax.jit(extend).lower(changed, np.zeros((1, 4), np.int32)).as_text()

    coarse = dict.fromkeys(("state", "kv_cache", "router"), "float16") | {"sites": {"*": "mxfp8"}}
    coarse |= {"weights": {"*": "bfloat16"}}
    default = program()
    assert program(**coarse) != default
    # With every hook taken out of the layers, no policy can have any effect.
    monkeypatch.setattr(Run, "site", lambda run, name, value, *_: value)
    monkeypatch.setattr(Run, "rounded", lambda run, name, value, *_: value)
    monkeypatch.setattr(Run, "at", lambda run, path: run.placement)
    assert program(**coarse) == default


@pytest.mark.exhaustive
def test_a_sharded_model_is_compared_and_scanned_as_a_whole_one():
    whole, mesh = model_of("granitemoe"), mesh_of(data=2, expert=2)
    split = gw.replace(whole, mesh=mesh)
    with jax.set_mesh(mesh):
        tokens = jax.device_put(TOKENS, jax.P("data"))
        report = compare(whole, gw.precision.round_weights(split, "mxfp4", "layers.1.*"), tokens)
        scan = gw.precision.sensitivity(split, tokens, "mxfp4", names="layers.1.*")
    wanted = compare(whole, gw.precision.round_weights(whole, "mxfp4", "layers.1.*"), TOKENS)
    np.testing.assert_allclose(report.sites.added, wanted.sites.added, atol=1e-5)
    assert report.kl == pytest.approx(wanted.kl, rel=1e-3)
    costs = gw.precision.sensitivity(whole, TOKENS, "mxfp4", names="layers.1.*").ranking.kl
    np.testing.assert_allclose(scan.ranking.kl, costs, rtol=1e-3)


@pytest.mark.exhaustive
def test_a_sharded_model_decodes_and_is_audited():
    whole, tokens = model_of("qwen3_5"), expected("qwen3_5")[0][:, :4]
    split = gw.replace(whole, mesh=mesh_of(data=2, model=2))
    assert compare(whole, split, tokens, decode=True).sites.accumulated.max() < 1e-4
    assert gw.precision.audit(split, tokens).checks.max_difference.max() < 1e-4


@pytest.mark.exhaustive
def test_margins_are_those_that_decided_in_16_bits():
    """Gemma rounds its router's logits, so a margin taken before that could be negative."""
    model, tokens = model_of("gemma4_moe"), expected("gemma4_moe")[0]
    flips = compare(model, gw.replace(model, dtype="bfloat16"), tokens).expert_flips
    assert flips and (flips.margin >= 0).all() and (flips.model_margin >= 0).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "llama"}, "differ in experts"),
        ({"model": None}, r"model is a tuple; pass a model"),
        ({"tokens": [1, 2]}, r"expected \[B, T\]"),
        ({"mask": [[False, False]]}, "mask is false everywhere"),
    ],
)
def test_errors_name_the_cause(arguments, message):
    arguments = {"model": "granitemoe", "tokens": [[1, 2]]} | arguments
    arguments["model"] = model_of(arguments["model"]) if arguments["model"] else ()
    with pytest.raises((TypeError, ValueError), match=message):
        compare(model_of("granitemoe"), **arguments)


def test_tables_index_shorten_and_escape():
    table = Table(name=["<b>"] * 100, value=np.arange(100) / 4)
    assert table[-1] == ("<b>", 24.75) and len(table[table["value"] < 1]) == 4
    assert "88 more rows" in repr(table) and "&lt;b&gt;" in table._repr_html_()
    with pytest.raises(AttributeError, match="only name, value"):
        _ = table.kl
