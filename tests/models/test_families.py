"""The rules that every family keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gatework as gw
from tests.checkpoints import NAMES, assert_logits, expected, model_of, quick_for
from tests.conftest import in_all_versions
from tests.ops import combination
from tests.references import relative_error, worst_error

# The fixture that is left out has the layers of `qwen3_5_moe`, under other names.
MODELS = [name for name in NAMES if name != "qwen3_5_moe_multimodal"]
ONE_OF_EACH_FAMILY = "llama", "qwen3", "granitemoe", "qwen3_5", "gemma4_moe", "lfm2"
# For the worst token and the worst head in bfloat16, where random weights magnify rounding.
BARS = {"gemma4_e_multimodal": (0.35, 1.0), "qwen3_5_moe": (0.25, 0.25)}


def every_model(*quick):
    return pytest.mark.parametrize("name", quick_for(MODELS, *quick))


@pytest.mark.parametrize(
    "name", [in_all_versions(n) if n in ONE_OF_EACH_FAMILY else combination(n) for n in NAMES]
)
def test_float32_logits_match_transformers_under_jit(name):
    tokens, logits = expected(name)
    assert_logits(jax.jit(lambda model, tokens: model(tokens))(model_of(name), tokens), logits)


@every_model("lfm2")
def test_pieces_equal_one_pass(name):
    model, (tokens, logits) = model_of(name), expected(name)
    cache, start = model.init_cache(2, tokens.shape[1]), 0
    for size in 1, 1, 22, 1, 22, 22, 1, 1, 1:
        piece, cache = model.extend(tokens[:, start : start + size], cache)
        assert_logits(piece, logits[:, start : start + size])
        start += size
    assert cache.lengths.tolist() == [72, 72]


@every_model("gemma4")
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


class Heads(nnx.Module):
    """Keeps what a mixer's output projection is given, by head. It can spoil one token's."""

    def __init__(self, mixer, spoiled):
        self.out, self.seen, self.spoiled = mixer.out, nnx.Intermediate(None), spoiled
        self.size = getattr(mixer, "head_size", None) or getattr(mixer, "values", [8])[-1]

    def __call__(self, x):
        heads = x.reshape(*x.shape[:2], -1, self.size)
        heads = heads.at[1, 40, 1].multiply(-1) if self.spoiled else heads
        self.seen.set_value(heads)
        return self.out(heads.reshape(x.shape))


def with_heads(name, dtype, routings=None, spoiled=False):
    """Logits, routings and each layer's heads."""
    model = gw.replace(model_of(name), dtype=dtype)
    for layer in model.layers:
        layer.mixer.out = Heads(layer.mixer, spoiled and layer is model.layers[-1])
    # In a random model rounding sends a few tokens to other experts, and so far away.
    patch = {site: lambda _, chosen=chosen: chosen for site, chosen in (routings or {}).items()}
    logits, sites = gw.capture(model, expected(name)[0], "*", patch=patch)
    routings = {site: value for site, value in sites.items() if site.endswith("routing")}
    return logits, routings, [layer.mixer.out.seen.get_value() for layer in model.layers]


@functools.cache
def in_float32(name):
    """Routings and heads, of a run that gives transformers' logits."""
    logits, *rest = with_heads(name, "float32")
    assert_logits(logits, expected(name)[1])
    return rest


def check_bfloat16(name, spoiled=False):
    routings, exact = in_float32(name)
    logits, _, heads = with_heads(name, "bfloat16", routings, spoiled)
    token_bar, head_bar = BARS.get(name, (0.1, 0.25))
    assert max(map(worst_error, heads, exact)) < head_bar, "a head"
    assert worst_error(logits, expected(name)[1]) < token_bar, "a token"
    return logits


@every_model()
def test_bfloat16_is_close_to_float32_in_every_token_and_head(name):
    (tokens, logits), actual = expected(name), check_bfloat16(name)
    if in_float32(name)[0]:  # with its own choice of experts, most tokens are still close
        actual = gw.replace(model_of(name), dtype="bfloat16")(tokens)
    assert actual.dtype == jnp.float32
    errors = np.linalg.norm(actual - logits, axis=-1) / np.linalg.norm(logits, axis=-1)
    assert 0 < np.median(errors) < 0.08


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_a_fault_in_one_head_of_one_token_is_seen(name):
    with pytest.raises(AssertionError, match="a head"):
        check_bfloat16(name, spoiled=True)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_logits(with_heads(name, "float32", spoiled=True)[0], expected(name)[1])


@every_model("llama")
def test_gradient_predicts_a_small_step(name):
    model, tokens = model_of(name), expected(name)[0][:1, :12]
    loss = jax.jit(jax.value_and_grad(lambda model: -gw.log_probs(model, tokens).mean()))
    gradient = jax.tree.map(np.asarray, loss(model)[1])
    assert all(leaf.any() for leaf in jax.tree.leaves(nnx.state(gradient, nnx.Param)))
    size = sum((leaf**2).sum() for leaf in jax.tree.leaves(gradient))

    def after(step):
        return loss(jax.tree.map(lambda w, g: np.asarray(w) + step / size * g, model, gradient))[0]

    assert relative_error(after(1e-3) - after(-1e-3), 2e-3) < 0.005
