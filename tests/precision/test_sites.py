"""Inner sites: their values, their names, and patches at them."""

import fnmatch

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

import gatework as gw
from gatework.formats import Scaled
from gatework.layers.sites import matching, site_names
from gatework.transforms.schemes import matrices
from tests import references
from tests.checkpoints import FIXTURES, assert_logits, expected, model_of
from tests.conftest import counting_compiles
from tests.precision.measures import further
from tests.references import f64

INNER = [f"*.{word}" for word in ("input", "queries", "keys", "values", "heads", "pattern")]
MASK = np.ones((2, 15), bool)
MASK[0, [0, 4, 5]] = MASK[1, 12:] = False


def by_transformers(what, name):
    with np.load(FIXTURES / "rounded.npz") as saved:
        return saved[f"{what} {name}"]


def padded(tokens):
    rows = np.zeros(MASK.shape, int)
    rows[MASK] = tokens[:, :12].ravel()
    return rows


def unpadded(x):
    return f64(x)[MASK].reshape(2, 12, *x.shape[2:])


@pytest.mark.parametrize("name", ["llama", further("qwen3_5")])
@pytest.mark.parametrize("what", ["w8a8", "int4_cache"])
def test_rounding_equals_that_of_hooks_in_transformers(what, name):
    int8 = Scaled("int8")
    policy = {
        "w8a8": gw.Precision(weights={"layers.*": int8}, sites={"layers.*.input": int8}),
        "int4_cache": gw.Precision(kv_cache=Scaled("int4", symmetric=False)),
    }[what]
    tokens, unrounded = (x[:, :12] for x in expected(name))
    logits = by_transformers(what, name)
    assert np.abs(logits - unrounded).max() > 0.02
    assert_logits(gw.replace(model_of(name), precision=policy)(tokens), logits)


@pytest.mark.parametrize("name", ["llama", *map(further, ("qwen3_5", "gemma4_moe"))])
def test_patterns_equal_those_of_transformers_with_padding_anywhere(name):
    model, (tokens, logits) = model_of(name), expected(name)
    out, sites = gw.capture(model, padded(tokens), ["*", *INNER], mask=MASK)
    assert_logits(unpadded(out), logits[:, :12])
    assert list(sites) == [site for site in site_names(model) if site in sites]
    found = [f64(x) for site, x in sites.items() if site.endswith("pattern")]
    for pattern, wanted in zip(found, by_transformers("patterns", name), strict=True):
        for row, real in enumerate(MASK):
            np.testing.assert_allclose(pattern[row][:, real][..., real], wanted[row], atol=1e-5)
            assert not pattern[row][:, real][..., ~real].any()

    site = next(s for s in sites if s.endswith("pattern")).removesuffix("pattern")
    q, k, v, heads = (unpadded(sites[site + s]) for s in ("queries", "keys", "values", "heads"))
    mixer = model.layers[int(site.split(".")[1])].mixer
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    pattern = by_transformers("patterns", name)[0]
    np.testing.assert_allclose(heads, np.einsum("bhts,bshd->bthd", pattern, v), atol=1e-5)
    scores = np.where(pattern > 0, np.exp(mixer.scale * np.einsum("bthd,bshd->bhts", q, k)), 0)
    np.testing.assert_allclose(scores / scores.sum(-1, keepdims=True), pattern, atol=1e-5)


@pytest.mark.exhaustive
def test_the_delta_rule_and_the_experts_compute_with_what_their_sites_show():
    model, (tokens, logits) = model_of("qwen3_5_moe"), expected("qwen3_5_moe")
    names = ["*", *INNER, "*.decay", "*.beta", "*.state"]
    out, sites = gw.capture(model, padded(tokens), names, mask=MASK)
    assert_logits(unpadded(out), logits[:, :12])
    assert list(sites) == site_names(model)
    words = "queries", "keys", "values", "decay", "beta", "heads"
    *inputs, heads = (unpadded(sites[f"layers.0.mixer.{word}"]) for word in words)
    wanted, state = references.gated_delta(*inputs)[:2]
    np.testing.assert_allclose(heads, wanted, atol=1e-5)
    np.testing.assert_allclose(sites["layers.0.mixer.state"], state, atol=1e-5)

    chosen = np.asarray(sites["layers.0.routing"].indices)
    weight = f64(model.layers[0].ffn.experts.gate_up[...])[chosen]
    x = f64(sites["layers.0.ffn.experts.gate_up.input"])
    gate, up = np.split(np.einsum("btkoi,bti->btko", weight, x), 2, axis=-1)
    inner = gate * references.sigmoid(gate) * up
    np.testing.assert_allclose(sites["layers.0.ffn.experts.down.input"], inner, atol=1e-5)
    assert_logits(f64(sites["head.input"]) @ f64(model.head.weight[...]).T, out)


@pytest.mark.parametrize(
    "name", ["lfm2", *(further(n) for n in ("gemma4_e_multimodal", "granitemoe"))]
)
def test_every_matrix_has_an_input_and_released_globs_match_what_they_did(name):
    model = model_of(name)
    sites = jax.eval_shape(lambda: gw.capture(model, [[1]], "*.input")[1])
    widths = {path.removesuffix(".weight"): w.shape[-1] for path, w in matrices(model)}
    widths = {path: n for path, n in widths.items() if "embed" not in path} | {"head": 32}
    assert {site.removesuffix(".input"): x.shape[-1] for site, x in sites.items()} == widths

    released = ["embed"]
    for n, layer in enumerate(model.layers):
        kinds = "mixer", *["routing"] * hasattr(layer.ffn, "experts"), "ffn", "residual"
        released += [f"layers.{n}.{kind}" for kind in kinds]
    for glob in "*", "layers.0.*", "*.mixer*", "*ffn*", "*s", "*[nd]", "layers.?.*e*":
        assert list(matching("test", model, glob)) == fnmatch.filter([*released, "logits"], glob)


def scale_heads(factors, heads):
    return heads * factors[:, None]


def test_a_head_is_ablated_in_any_layer_with_one_program():
    model, tokens = model_of("llama"), expected("llama")[0][:, :6]
    for layer, head in (0, 1), (1, 2):
        factors = np.float32(np.arange(4) != head)
        patch = {f"layers.{layer}.mixer.heads": Partial(scale_heads, factors)}
        with counting_compiles() as compiles:
            scores = gw.log_probs(model, tokens, patch=patch)
        assert layer == 0 or not compiles
        cut = gw.replace(model)
        weight = cut.layers[layer].mixer.out.weight
        weight.set_value(jax.device_put(np.asarray(weight[...]) * np.repeat(factors, 8)))
        assert_logits(scores, gw.log_probs(cut, tokens))


@pytest.mark.exhaustive
def test_extend_and_log_probs_take_the_patches_of_capture():
    model, tokens = model_of("llama"), padded(expected("llama")[0])
    shift = np.random.default_rng(0).normal(size=(*MASK.shape, 32)).astype("f4")
    patch = {"layers.0.mixer.pattern": lambda p: p * p, "*.qkv.input": lambda x: x + shift}
    patch |= {"head.input": lambda x: x - shift}
    logits = unpadded(gw.capture(model, tokens, [], patch=patch, mask=MASK)[0])
    extended = model.extend(tokens, model.init_cache(2, 15), mask=MASK, patch=patch)[0]
    assert_logits(unpadded(extended), logits)
    scores = np.pad(gw.log_probs(model, tokens, mask=MASK, patch=patch), ((0, 0), (1, 0)))
    wanted = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    ids = expected("llama")[0][:, 1:12, None]
    assert_logits(unpadded(scores)[:, 1:], np.take_along_axis(wanted[:, :-1], ids, -1)[..., 0])


@pytest.mark.exhaustive
def test_a_patched_state_is_what_the_cache_holds_for_rows_that_took_a_token():
    model = gw.replace(model_of("qwen3_5"))
    del model.layers[1:]
    patch = {"layers.0.mixer.state": np.float32(0.5)}
    options = {"mask": [[True], [False]], "patch": patch, "donate": True}
    state = np.asarray(
        model.extend([[1], [1]], model.init_cache(2, 2), **options)[1].layers[0].state
    )
    assert (state[0] == 0.5).all() and not state[1].any()


@pytest.mark.trained
def test_a_sweep_of_patches_over_all_layers_of_smollm2_compiles_once():
    model, tokenizer = gw.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    clean, corrupt = (
        np.array([tokenizer.encode(f"The capital of {place} is")]) for place in ("France", "Italy")
    )
    values = gw.capture(model, clean, "*.residual")[1]
    at_the_place, answers = (clean != corrupt)[..., None], []

    def restore(saved, x):
        return jax.numpy.where(at_the_place, saved, x)

    with counting_compiles() as compiles:
        for site, saved in values.items():
            logits = gw.capture(model, corrupt, [], patch={site: Partial(restore, saved)})[0]
            answers.append(np.asarray(logits)[0, -1])
    assert len(compiles) == 1 and len(answers) == 30
    paris, rome = (tokenizer.encode(f" {city}")[0] for city in ("Paris", "Rome"))
    assert answers[0][paris] > answers[0][rome] and answers[-1][paris] < answers[-1][rome]
