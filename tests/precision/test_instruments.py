"""Perplexity, the logit lens, embeddings as input, float64, and how a cache prints."""

import jax
import numpy as np
import pytest

import gatework as gw
from tests.checkpoints import assert_logits, expected, model_of
from tests.models.test_sharding import mesh_of
from tests.precision import measures
from tests.references import f64

TOKENS, LOGITS = (x[:, :12] for x in expected("llama"))


def test_perplexity_scores_each_token_once():
    model, row = model_of("llama"), TOKENS[0]
    first = gw.perplexity(model, row[:6])
    assert first == pytest.approx(measures.perplexity(LOGITS[:1, :6], TOKENS[:1, :6]), rel=1e-5)

    def score(start, token):
        return np.asarray(gw.log_probs(model, [row[start : start + 6]]))[0, token - start - 1]

    starts = [0] * 5 + [4] * 4 + [6] * 2  # of the window that scores each of tokens 1 to 11
    scores = [score(start, token) for token, start in enumerate(starts, 1)]
    strided = gw.perplexity(model, TOKENS[:1], window=6, stride=4)
    assert strided == pytest.approx(np.exp(-np.mean(scores)), rel=1e-5)


@pytest.mark.exhaustive
def test_embeddings_stand_for_tokens_and_the_lens_gives_the_logits():
    model = model_of("granitemoe")
    tokens, logits = (x[:, :6] for x in expected("granitemoe"))
    embeddings = 3 * np.asarray(model.embed.weight[...])[tokens]  # its embedding_multiplier
    mask = np.arange(7) > np.zeros((2, 1))
    padded = np.pad(embeddings, ((0, 0), (1, 0), (0, 0)), constant_values=np.nan)
    assert_logits(model.extend(padded, model.init_cache(2, 8), mask=mask)[0][:, 1:], logits)
    last = np.asarray(gw.capture(model, embeddings, "layers.1.residual")[1]["layers.1.residual"])
    assert_logits(model.logits(last[0, 3]), logits[0, 3])
    mesh = mesh_of(data=2, model=2)
    split = gw.replace(model, mesh=mesh)
    with jax.set_mesh(mesh):
        assert_logits(jax.jit(lambda m, x: 1 * m.logits(x))(split, last), logits)


@pytest.mark.exhaustive
def test_float64_has_no_step_in_float32():
    """Decoding and one pass order their sums differently, so any such step would part them."""
    tokens, logits = (x[:1, :5] for x in expected("qwen3_5_moe"))
    with jax.enable_x64(True):
        model = gw.replace(model_of("qwen3_5_moe"), dtype="float64")

        @jax.jit
        def run(model):
            def step(cache, token):
                return model.extend(token[None, None], cache, check=False)[::-1]

            return model(tokens), jax.lax.scan(step, model.init_cache(1, 8), tokens[0])[1]

        whole, steps = map(np.asarray, run(jax.device_get(model)))
        nudged = jax.tree.map(lambda w: f64(w) * (1 + 1e-11), model)
        moved = np.abs(np.asarray(run(nudged)[0]) - whole).max()
    assert whole.dtype == np.float64 and 1e-12 < moved < 1e-8
    assert_logits(whole, logits)
    np.testing.assert_allclose(steps[:, 0, 0], whole[0], atol=1e-12, rtol=0)
    with pytest.raises(ValueError, match="enable_x64"):
        model(tokens)


def test_a_cache_prints_in_a_few_lines():
    cache = jax.eval_shape(lambda model: model.init_cache(2, 1000), model_of("lfm2"))
    cache = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), cache)
    assert repr(cache).splitlines() == [
        "Cache: lengths [0, 0] of 1000, 0.26 MB",
        "  2 x ConvCache: float32[2, 2, 32]",
        "  1 x KVCache: float32[2, 1000, 2, 8], float32[2, 1000, 2, 8]",
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: gw.perplexity(m, TOKENS), "pass one row"),
        (lambda m: gw.perplexity(m, [1]), "two or more ids"),
        (lambda m: gw.perplexity(m, [1, 2], window=4, stride=4), "least overlap is stride=3"),
        (lambda m: gw.perplexity(m, [1, 2], window=10**6), "past the model's context"),
        (lambda m: m(np.zeros((1, 2, 5), "f4")), r"embeddings \[B, T, 32\]"),
        (lambda m: gw.log_probs(m, np.zeros((1, 2, 32), "f4")), "pass integers"),
        (lambda m: m.logits(np.zeros(5, "f4")), r"\[\.\.\., hidden\]"),
        (lambda m: gw.replace(m, dtype="float64"), "enable_x64"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model_of("llama"))
