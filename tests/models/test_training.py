import jax
import numpy as np
import pytest
from flax import nnx

import gatework as gw
from examples import lora
from gatework.formats.sizes import bytes_of
from gatework.layers.weights import named_weights
from tests.checkpoints import expected, model_of
from tests.models.conftest import drawn, tiny
from tests.models.test_sharding import mesh_of
from tests.references import worst_error


def loss(model, tokens):
    return -gw.log_probs(model, tokens).mean()


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {},
        lambda: {"remat": True, "mesh": mesh_of(data=2, model=2, expert=2)},
    ],
    ids=["plain", "remat on a mesh"],
)
@pytest.mark.exhaustive
def test_gradients_match_transformers(settings):
    model = gw.replace(model_of("qwen3_5_moe"), **settings())
    gradients = jax.jit(jax.grad(loss))(model, expected("qwen3_5_moe")[0])
    reference = dict(named_weights(model_of("qwen3_5_moe_gradients")))
    for path, gradient in named_weights(gradients):
        exact = np.asarray(reference.pop(path)[...])
        assert np.linalg.norm(gradient[...] - exact) < 1e-4 * np.linalg.norm(exact), path
        assert worst_error(gradient[...], exact) < 3e-4, path  # each row of a matrix
    assert not reference


@pytest.mark.exhaustive
def test_remat_keeps_one_array_for_each_layer():
    model, tokens = drawn(tiny("qwen3.5-moe"), "bfloat16"), np.zeros((1, 2048), np.int32)

    def kept_bytes(model):
        pullback = jax.eval_shape(lambda m: jax.vjp(lambda m: loss(m, tokens), m)[1], model)
        return bytes_of(pullback)

    assert kept_bytes(gw.replace(model, remat=True)) < kept_bytes(model) / 10


@pytest.mark.filterwarnings("ignore:quantize. the group size")
@pytest.mark.exhaustive
def test_adapters_train_around_quantized_weights_and_are_saved(tmp_path):
    model = gw.from_config("tiny-granitemoe", quantize="affine4")
    tokens = np.arange(24).reshape(2, 12)
    mask, before = tokens >= 0, jax.tree.leaves(model)
    model = gw.replace(gw.lora.add(model, rank=4, names="*.mixer.out", dropout=0.1), remat=True)
    losses = lora.train(model, tokens, mask, steps=30, learning_rate=3e-2)
    assert losses[-1] < losses[0] - 0.1
    gw.save(tmp_path / "tuned", model)
    model.eval()
    loaded, _ = gw.load(tmp_path / "tuned")
    np.testing.assert_array_equal(loaded(tokens), model(tokens))
    frozen = jax.tree.leaves(nnx.state(loaded, nnx.Not((nnx.LoRAParam, nnx.RngState))))
    assert sorted(np.asarray(x).tobytes() for x in frozen) == sorted(
        np.asarray(x).tobytes() for x in before
    )


@pytest.mark.trained
@pytest.mark.parametrize("quantize", [None, "affine4"])
def test_the_examples_loss_falls_on_a_trained_model(tmp_path, quantize):
    losses = lora.main(str(tmp_path / "tuned"), quantize=quantize, steps=8)
    assert losses[-1] < losses[-2] < losses[0] / 2
