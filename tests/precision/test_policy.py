"""A policy cannot change, and no token's rounding depends on a later token or another row."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gatework as gw
from gatework.formats import Scaled
from gatework.layers.pages import in_pages, with_table
from gatework.layers.run import Run
from gatework.layers.sites import site_names
from gatework.precision import round_weights
from tests.checkpoints import assert_logits, expected, model_of
from tests.models.conftest import drawn
from tests.models.test_sharding import mesh_of
from tests.precision import rounding
from tests.references import f64


def centred(x, key=None):
    """Given a whole array, this would mix its tokens."""
    return jnp.round(8 * (x - x.mean())) / 8 + x.mean()


# One of each kind that a model accepts.
FORMATS = [
    "nvfp4",
    Scaled("int4", symmetric=False),
    centred,
    ("affine4", 32),
    Scaled("float8_e4m3fn", (1, 8)),
    Scaled("int8", "tensor", bounds=(-9, 9)),
    Scaled((-1.0, -0.25, 0.25, 1.0)),
    "mxfp6",
    "q8_0",
    "float8_e4m3fn",
    Scaled("nf4", 8),
    (-4.0, -1.0, -0.25, 0.125, 1.0, 4.0),
]
step = 0.5


def tiny(preset, **sizes):
    return drawn(gw.models.PRESETS[preset] | sizes)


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
        pytest.param("qwen3_5", "nvfp4", marks=pytest.mark.exhaustive),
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


@pytest.mark.exhaustive
def test_a_row_past_the_context_is_nan_under_a_traced_mask():
    model, (tokens, logits) = gw.replace(model_of("llama")), expected("llama")
    model.context, mask = 4, np.arange(6) < np.array([[4], [5]])

    @jax.jit
    def run(mask):
        return model(tokens[:, :6], mask=mask), gw.log_probs(model, tokens[:, :6], mask=mask)

    out, scores = map(np.asarray, run(mask))
    np.testing.assert_allclose(out[0, :4], logits[0, :4], atol=1e-4)
    assert np.isnan(out[1]).all() and np.isnan(scores[1, :4]).all() and np.isfinite(scores[0]).all()


@pytest.mark.parametrize("seed", [None, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_no_format_lets_a_token_depend_on_a_later_one_or_on_another_row(seed):
    run, rng = Run(4, None, None, gw.Precision(seed=seed), "auto"), np.random.default_rng(0)
    rounded = jax.jit(lambda x: jnp.stack([run.rounded("site", x, f) for f in FORMATS]))
    for row, token in rng.integers(0, 3, (16, 2)):
        x, other = rng.standard_normal((2, 3, 4, 40), np.float32)
        other *= 10.0 ** rng.integers(-3, 9)
        other[row, -1, 0] = rng.choice([np.nan, np.inf, 0])
        place = rng.integers(3)
        other[place, : token + 1] = x[row, : token + 1]
        before, after = np.asarray(rounded(x))[:, row], np.asarray(rounded(other))[:, place]
        np.testing.assert_array_equal(before[:, : token + 1], after[:, : token + 1])
        assert (before != x[row]).any(axis=(1, 2)).all()


@pytest.mark.exhaustive
def test_with_every_format_somewhere_a_model_is_causal_and_each_row_is_alone():
    model, rng = tiny("tiny-granitemoe", num_hidden_layers=1), np.random.default_rng(0)
    places = site_names(model)
    sites = {site: FORMATS[n % len(FORMATS)] for n, site in enumerate(places)}
    sites["*.pattern"] = FORMATS[6]  # it has no zero, so it would give weight to later keys
    policy = gw.Precision(sites=sites, accumulator=(centred, 48), router=centred)
    model = gw.replace(model, precision=policy)
    for token in 1, 3, 6:
        tokens, other = rng.integers(0, 256, (2, 3, 8))
        other[2, :token] = tokens[0, :token]
        before, after = np.asarray(model(tokens))[0], np.asarray(model(other))[2]
        np.testing.assert_array_equal(before[:token], after[:token])
        assert np.isfinite(before).all() and (before[token:] != after[token:]).any()


def coarse(seed=None):
    """Each kind of rounding once, and at a site of each layout."""
    int4 = Scaled("int4")
    return gw.Precision(
        kv_cache=Scaled("int4", symmetric=False),
        sites=dict.fromkeys(["*.experts.down.input", "*.pattern"], int4),
        weights={"*.gate_up": Scaled("int4", "tensor")},
        seed=seed,
    )


@pytest.mark.exhaustive
def test_a_seeded_policy_gives_the_same_in_packed_prefill_in_pages_and_on_a_mesh():
    whole = gw.quantize(tiny("tiny-granitemoe", num_hidden_layers=1), {"*.gate_up": "q8_0"})
    whole, counts = gw.replace(whole, precision=coarse(seed=3)), np.int32([3, 6, 1, 2])
    tokens = np.random.default_rng(0).integers(0, 256, (4, 7), np.int32)
    model = gw.replace(whole, mesh=mesh_of(data=2, expert=2))

    @jax.jit
    def served(model):
        cache = with_table(in_pages(model.init_cache(4, 64), 4), np.int32([[1], [0], [3], [2]]))
        cache = model.advance(tokens[:, :6], counts, cache, packed=2)[1]
        return model.logits(model.advance(tokens[np.arange(4), counts, None], None, cache)[0])

    assert_logits(served(model)[:, 0], np.asarray(whole(tokens))[np.arange(4), counts])


@pytest.mark.exhaustive
def test_a_policy_lowers_for_accelerators():
    policy = dataclasses.replace(coarse(seed=0), accumulator=("bfloat16", 32))
    model = gw.replace(tiny("tiny-gemma4", num_hidden_layers=1, layer_types=["full_attention"]))
    traced = jax.jit(lambda m: m([[1, 2]])).trace(gw.replace(model, precision=policy))
    assert "round_nearest_even" in traced.lower(lowering_platforms=("tpu", "cuda")).as_text()


def test_a_seed_gives_each_position_and_site_its_own_unbiased_noise():
    def rounded(seed, site, offset=0):
        run = Run(64, jnp.array([offset]), None, gw.Precision(seed=seed), "auto")
        return run.rounded(site, jnp.full((1, 64, 64), 0.25), (0.0, 1.0))[0]

    first, later, *others = jax.device_get(
        jax.jit(lambda: (rounded(0, "a"), rounded(0, "a", 5), rounded(1, "a"), rounded(0, "b")))()
    )
    assert first.mean() == pytest.approx(0.25, abs=0.03) and len(np.unique(first, axis=0)) == 64
    np.testing.assert_array_equal(first[5:], later[:-5])
    assert all((first != other).mean() > 0.3 for other in others)


def test_the_accumulator_equals_a_running_sum_that_is_cast():
    model = tiny("tiny-llama", num_hidden_layers=1)
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-99, 99, (n, 64)).astype("f4") / 8 for n in (3, 64))  # exact sums
    layer = model.layers[0].mixer.out
    layer.weight.set_value(jax.device_put(weight))
    run = Run(3, None, None, gw.Precision(accumulator=("bfloat16", 24)), "auto")
    total = np.zeros((3, 64))
    for start in 0, 24, 48:
        total += f64(x[:, start : start + 24]) @ f64(weight[:, start : start + 24]).T
        total = f64(total.astype(jnp.bfloat16))
    np.testing.assert_array_equal(jax.jit(lambda x: run.project("out", layer, x))(x), total)


@pytest.mark.exhaustive
def test_the_accumulator_reaches_the_experts_and_the_head():
    policy = gw.Precision(accumulator=("float16", 16))
    model = gw.replace(tiny("tiny-granitemoe", num_hidden_layers=1), precision=policy)
    logits, sites = gw.capture(model, [[1, 2, 3]], ["*.down.input", "*.routing", "*.ffn"])
    (chosen, weights), inner = sites["layers.0.routing"], sites["layers.0.ffn.experts.down.input"]
    terms = (
        f64(model.layers[0].ffn.experts.down[...])[np.asarray(chosen)] * f64(inner)[..., None, :]
    )
    total = 0
    for start in range(0, terms.shape[-1], 16):
        total = f64((total + terms[..., start : start + 16].sum(axis=-1)).astype(np.float16))
    errors = np.abs((total * f64(weights)[..., None]).sum(axis=2) - f64(sites["layers.0.ffn"]))
    assert np.quantile(errors, 0.95) < 1e-6  # a float32 sum can land across a tie
    np.testing.assert_array_equal(logits, np.asarray(logits).astype(np.float16))


@pytest.mark.exhaustive
def test_a_model_trains_through_rounded_weights_and_activations():
    """The gradient for a weight is that for its rounded value, through a wrapper too."""
    model, tokens = tiny("tiny-llama", num_hidden_layers=1), np.arange(12).reshape(2, 6)
    formats = {"*.mixer.*": Scaled("int4"), "*.down": "affine4", "head": None}
    sites = {"*.down.input": Scaled("int8")}
    frozen = gw.replace(round_weights(model, formats), precision=gw.Precision(sites=sites))
    qkv = np.asarray(model.layers[0].mixer.qkv.weight[...])
    np.testing.assert_array_equal(
        frozen.layers[0].mixer.qkv.weight[...], rounding.scaled(qkv, "int4")
    )
    assert frozen.head.weight.get_value() is model.head.weight.get_value()

    model.layers[0].mixer.out = nnx.Sequential(model.layers[0].mixer.out)
    model = gw.replace(model, precision=gw.Precision(weights=formats, sites=sites))
    gradient = jax.jit(jax.value_and_grad(lambda model: -gw.log_probs(model, tokens).mean()))
    found, wanted = (jax.tree.leaves(gradient(each)) for each in (model, frozen))
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    stepped = jax.tree.map(lambda w, g: w - 0.5 * np.asarray(g), model, gradient(model)[1])
    assert gradient(stepped)[0] < found[0] - 0.5


def test_a_policy_is_saved_with_its_model_but_a_function_is_refused(tmp_path):
    policy = gw.Precision(
        kv_cache=Scaled((-1, 0, 0.5), 8, scale=jnp.float16),
        sites={"*.input": Scaled("int8", "tensor", bounds=(-0.1, 3)), "head.input": None},
        weights={"*": ("affine4", 32), "*.qkv": Scaled("float8_e4m3fn", (16, 16))},
        accumulator=((5, 10), 8),
        seed=7,
    )
    model = tiny("tiny-llama", num_hidden_layers=1)
    gw.save(tmp_path, gw.replace(model, precision=policy))
    assert gw.load(tmp_path)[0].precision == policy
    with pytest.raises(TypeError, match=r"precision\.sites has the function centred"):
        gw.save(tmp_path, gw.replace(model, precision=gw.Precision(sites={"embed": centred})))


@pytest.mark.parametrize(("format", "seed"), [("mxfp8", None), ("bfloat16", 0)])
def test_a_ring_refuses_to_round_its_pattern_by_the_order_of_its_slots(format, seed):
    policy = gw.Precision(sites={"layers.0.*.pattern": format}, seed=seed)
    model = gw.replace(model_of("gemma4"), precision=policy)
    with pytest.raises(ValueError, match="no fixed order"):
        jax.eval_shape(lambda: model.extend([[1]], model.init_cache(1, 8)))


def test_a_function_in_a_policy_is_never_stale(monkeypatch):
    def to_step(x):
        return jnp.round(x / step) * step

    old = gw.Precision(kv_cache=to_step)
    assert old == gw.Precision(kv_cache=to_step) == dataclasses.replace(old)
    monkeypatch.setitem(globals(), "step", 2.0)
    assert old != gw.Precision(kv_cache=to_step)
    with pytest.raises(ValueError, match="has changed since its Precision was made"):
        jax.eval_shape(lambda: gw.formats.round_to(1.0, old.kv_cache))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"kv_cache": Scaled("int8", "tensor")}, "kv_cache: .* later tokens"),
        ({"accumulator": (Scaled("int8", "tensor"), 4)}, "accumulator: .* later tokens"),
        ({"sites": {"*": Scaled("int8", (2, 2))}}, "span several tokens"),
        ({"sites": {"*.mixer.*": "mxfp4"}}, "must spell its last word"),
        ({"weights": {"head": "mxfp4"}}, "'head' matches no matrix"),
        ({"accumulator": (5, 10)}, r"must be \(format, every\)"),
        ({"seed": 0.5}, "seed=0.5"),
        ({"seed": 0, "router": jnp.floor}, "must take a `key`"),
        ({"weights": {"*.qkv": "mxfp4"}}, "cannot reach mixer.qkv"),
    ],
)
def test_errors_name_the_cause(policy, message):
    model = gw.replace(model_of("llama"))
    model.layers[0].mixer.qkv = nnx.Sequential()
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: gw.replace(model, precision=gw.Precision(**policy))([[1]]))
