"""The rules that every family keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gatework as gw
from tests.checkpoints import NAMES, assert_logits, expected, model_of
from tests.references import relative_error

every_fixture = pytest.mark.parametrize("name", NAMES)
# This one has the layers of `qwen3_5_moe`, under other names.
every_model = pytest.mark.parametrize("name", [n for n in NAMES if n != "qwen3_5_moe_multimodal"])


@every_fixture
def test_float32_logits_match_transformers_under_jit(name):
    tokens, logits = expected(name)
    assert_logits(jax.jit(lambda model, tokens: model(tokens))(model_of(name), tokens), logits)


@every_model
def test_pieces_equal_one_pass(name):
    model, (tokens, logits) = model_of(name), expected(name)
    cache, start = model.init_cache(2, tokens.shape[1]), 0
    for size in 1, 1, 22, 1, 22, 22, 1, 1, 1:
        piece, cache = model.extend(tokens[:, start : start + size], cache)
        assert_logits(piece, logits[:, start : start + size])
        start += size
    assert cache.lengths.tolist() == [72, 72]


@every_model
def test_a_padded_batch_equals_each_prompt_alone(name):
    """Padding on the left, on the right, in holes, and over a row's whole piece."""
    model, (tokens, logits) = model_of(name), expected(name)
    mask = np.random.default_rng(0).random((2, 64)) < 0.6
    mask[0, :19], mask[1, 30:48], mask[1, -3:] = False, False, False
    padded = np.full(mask.shape, -100)
    padded[mask] = np.concatenate(
        [row[:count] for row, count in zip(tokens, mask.sum(1), strict=True)]
    )
    cache, pieces = model.init_cache(2, mask.sum(1).max()), []
    for piece in np.split(np.arange(64), 4):
        out, cache = model.extend(padded[:, piece], cache, mask=mask[:, piece])
        pieces.append(out)
    for row, out in enumerate(np.concatenate(pieces, axis=1)):
        assert_logits(out[mask[row]], logits[row, : mask[row].sum()])


@every_model
def test_bfloat16_is_close_to_float32(name):
    tokens, logits = expected(name)
    actual = gw.replace(model_of(name), dtype="bfloat16")(tokens)
    assert actual.dtype == jnp.float32
    # The median position: in a random model a few tokens change expert and land far away.
    errors = np.linalg.norm(actual - logits, axis=-1) / np.linalg.norm(logits, axis=-1)
    assert 0 < np.median(errors) < 0.08


@every_model
def test_gradient_predicts_a_small_step(name):
    model, tokens = model_of(name), expected(name)[0][:1, :12]
    loss = jax.jit(jax.value_and_grad(lambda model: -gw.log_probs(model, tokens).mean()))
    gradient = jax.tree.map(np.asarray, loss(model)[1])
    assert all(leaf.any() for leaf in jax.tree.leaves(nnx.state(gradient, nnx.Param)))
    size = sum((leaf**2).sum() for leaf in jax.tree.leaves(gradient))

    def after(step):
        return loss(jax.tree.map(lambda w, g: np.asarray(w) + step / size * g, model, gradient))[0]

    assert relative_error(after(1e-3) - after(-1e-3), 2e-3) < 0.005
