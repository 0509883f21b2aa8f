import jax
import numpy as np
import pytest

import gatework as gw
from gatework.quantizing.gptq import gptq
from gatework.quantizing.hessians import Hessian, Hessians
from gatework.quantizing.rows import rows_of
from gatework.transforms.schemes import matrices
from tests.models.conftest import drawn, tiny

pytestmark = pytest.mark.filterwarnings("ignore:quantize. the group size")

# A few ids, so that the inputs of a model with random weights have a pattern to learn.
ROWS, HELD_OUT = np.split(np.random.default_rng(0).integers(12, size=(24, 16)), [20])
SOME = {"*.down": "q4_1"}  # each shape of weight compiles a program


def correlated(width, tokens=4096):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((width, width)) * 0.95 ** np.arange(width)[:, None]
    return (rng.standard_normal((tokens, width)) @ mixing).astype(np.float32)


def hessian_of(*inputs):
    return Hessian(np.stack([x.T @ x for x in inputs]), np.array([len(x) for x in inputs], "i"))


def layout(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def kl(model, small):
    wanted, found = (np.asarray(jax.nn.log_softmax(m(HELD_OUT))) for m in (model, small))
    return (np.exp(wanted) * (wanted - found)).sum(axis=-1).mean()


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


@pytest.mark.parametrize("format", ["affine3", *slow("q4_0", "q4_k", "fp8", "mxfp4", "nvfp4")])
def test_gptq_halves_the_error_of_a_product_on_new_inputs(format):
    seen, new = np.split(correlated(256), 2)
    weight = np.random.default_rng(1).standard_normal((24, 256), np.float32)
    nearest = gw.quantize(weight, format)
    result, kept = gptq(weight, nearest, hessian_of(seen), looked_up=False)
    ours, theirs = (np.square(new @ (q.dequantize() - weight).T).sum() for q in (result, nearest))
    assert ours < theirs / 2 and not kept.any() and layout(result) == layout(nearest)


@pytest.mark.exhaustive
def test_experts_with_no_inputs_or_zeros_keep_nearest_and_one_token_is_enough():
    x = correlated(64)
    weight = np.random.default_rng(1).standard_normal((4, 8, 64), np.float32)
    weight[:, 0] = 0
    nearest = gw.quantize(weight, "affine4")
    result, kept = gptq(weight, nearest, hessian_of(x, x[:0], 0 * x, x[:1]), looked_up=False)
    assert kept.tolist() == [False, True, True, False]
    values = np.asarray(result.dequantize())
    np.testing.assert_array_equal(values[1:3], nearest.dequantize()[1:3])
    assert np.abs(values - weight).max() < 1 and not values[:, 0].any()


@pytest.mark.exhaustive
def test_hessians_are_those_of_the_captured_inputs_without_padding():
    model, rows = drawn(tiny("granitemoe", num_hidden_layers=1)), [ROWS[0], ROWS[1, :5]]
    paths = [path for path, _ in matrices(model)]
    found = dict(Hessians("test", model, rows_of("test", model, rows, None, 0), paths))
    assert sorted(found) == sorted(set(paths) - {"embed.weight"})
    real = np.arange(16) < np.array([[16], [5]])
    sites = gw.capture(model, ROWS[:2], ["*.input", "*.routing"])[1]
    sites = jax.tree.map(lambda x: np.asarray(x)[real], sites)
    x = sites["head.input"]
    np.testing.assert_allclose(found["head.weight"].total[0], x.T @ x, atol=1e-3)
    routing, down = sites["layers.0.routing"], found["layers.0.ffn.experts.down"]
    pairs = sites["layers.0.ffn.experts.down.input"] * routing.weights[..., None]
    for expert, (total, tokens) in enumerate(zip(*down, strict=True)):
        x = pairs[routing.indices == expert]
        np.testing.assert_allclose(total, x.T @ x, atol=1e-4)
        assert tokens == len(x)


@pytest.fixture(scope="module")
def tied():
    return drawn(tiny("llama", num_hidden_layers=1, tie_word_embeddings=True))


def test_calibration_gives_an_ordinary_model_that_is_closer(tied):
    small, nearest = gw.quantize(tied, SOME, calibration=ROWS), gw.quantize(tied, SOME)
    assert layout(small) == layout(nearest)
    assert kl(tied, small) < 0.7 * kl(tied, nearest)
    again = gw.quantize(small, SOME, calibration=ROWS)
    assert all(map(np.array_equal, jax.tree.leaves(again), jax.tree.leaves(small)))


@pytest.mark.exhaustive
def test_unreached_experts_are_counted_in_one_warning():
    model = drawn(tiny("granitemoe", num_hidden_layers=1))
    ffn = model.layers[0].ffn
    missed, every = 2 * (ffn.experts.count - ffn.k), 2 * ffn.experts.count
    with pytest.warns(match=f"reached {missed} of the experts' {every} matrices") as seen:
        gw.quantize(model, {"*.experts.*": "q4_0"}, calibration=[[5]])
    assert len(seen) == 1 and seen[0].filename == __file__


@pytest.mark.exhaustive
def test_a_model_samples_its_own_calibration(tied):
    first, same, other = (rows_of("test", tied, "self", 40, seed).tokens for seed in (0, 0, 1))
    assert first.size == 40 and (first == same).all() and (first != other).any()


def test_nan_activations_are_refused(tied):
    broken = gw.replace(tied)
    broken.embed.weight.set_value(tied.embed.weight[...] * np.nan)
    with pytest.raises(FloatingPointError, match=r"layers\.0\.ffn\.down\.input holds NaN"):
        gw.quantize(broken, SOME, calibration=ROWS)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": "some text"}, TypeError, "calibration is a str; pass 'self'"),
        ({"calibration": [1, 2, 3]}, TypeError, "row 0 of calibration"),
        ({"calibration": [[1.0, np.nan]]}, TypeError, "row 0 of calibration is float64"),
        ({"calibration": [[]]}, ValueError, "calibration has no tokens"),
        ({"calibration": [[10**6]]}, ValueError, "calibration"),
        ({"calibration": ROWS, "calibration_tokens": 9}, ValueError, "is for calibration='self'"),
        ({"calibration": ROWS, "method": "nearest"}, ValueError, "uses no calibration"),
        ({"calibration": ROWS, "method": "awq"}, ValueError, "method='awq'"),
        ({"method": "gptq"}, ValueError, "method='gptq' needs calibration"),
        ({"calibration": ROWS, "epochs": 2}, ValueError, "epochs is for"),
        ({"calibration": ROWS[:1], "method": "distill"}, ValueError, "holds a row out"),
    ],
)
def test_bad_options(tied, options, error, message):
    with pytest.raises(error, match=message):
        gw.quantize(tied, "affine4", **options)


@pytest.mark.exhaustive
def test_distillation_changes_only_scales_and_biases_and_comes_closer(tied):
    first = gw.quantize(tied, SOME, calibration=ROWS)
    small = gw.quantize(tied, SOME, calibration=ROWS, method="distill", epochs=3)
    assert layout(small) == layout(first) and kl(tied, small) < kl(tied, first)
    ours, theirs = (m.layers[0].ffn.down.weight.get_value() for m in (small, first))
    np.testing.assert_array_equal(ours.codes, theirs.codes)


def test_distillation_refuses_scales_that_cannot_be_trained(tied):
    with pytest.raises(ValueError, match=r"cannot train the scales of mxfp4\. Use method='gptq'"):
        gw.quantize(tied, "mxfp4", calibration="self", method="distill")
