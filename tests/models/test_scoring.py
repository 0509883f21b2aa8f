"""However pairs are scheduled, each gets the score that the forward pass gives it alone."""

import jax
import numpy as np
import pytest

import gatework as gw
from gatework.generation import sizing
from gatework.generation.prompts import encode_pair
from tests.checkpoints import assert_logits, expected, model_of, quick_for
from tests.conftest import counting_compiles
from tests.models.conftest import BOS, drawn, tiny
from tests.models.test_scheduler import SMALL_SHAPES, uneven
from tests.models.test_sharding import mesh_of


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    for name, value in SMALL_SHAPES.items():
        monkeypatch.setattr(sizing, name, value)


def assert_scores(scores, contexts, continuations, logits):
    logits = np.float64(logits)
    exact = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    for score, context, ids, row in zip(scores, contexts, continuations, exact, strict=True):
        own = row[len(context) - 1 :][: len(ids)]
        assert_logits(score.logprob / len(ids), own[np.arange(len(ids)), ids].mean())
        assert score.is_greedy == (own.argmax(axis=-1) == ids).all()


def padded(contexts, continuations):
    rows = [context + ids for context, ids in zip(contexts, continuations, strict=True)]
    return np.array([row + [0] * (96 - len(row)) for row in rows])


@pytest.mark.parametrize("name", quick_for(["gemma4", "lfm2", "qwen3_5"], "lfm2"))
def test_scores_are_those_of_transformers(name):
    tokens, logits = expected(name)
    cuts = [(0, 1, 2), (1, 1, 20), (0, 9, 17), (1, 16, 17), (0, 3, 11), (1, 8, 9), (0, 9, 17)]
    pairs = [(row, tokens[row, :start], tokens[row, start:end]) for row, start, end in cuts]
    best = logits.argmax(axis=-1)
    # These share the prefill of other pairs. The last is greedy at its end alone.
    pairs += [
        (1, tokens[1, :16], best[1, 15:16]),
        (0, tokens[0, :9], [*tokens[0, 9:16], best[0, 15]]),
    ]
    rows, contexts, continuations = zip(*pairs, strict=True)
    scores = gw.score(model_of(name), None, contexts, continuations)
    assert_scores(scores, contexts, continuations, logits[list(rows)])
    assert scores[-2].is_greedy and not scores[-1].is_greedy


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:quantize. the group size")
def test_quantized_on_a_mesh():
    whole = gw.quantize(drawn(tiny("llama", num_hidden_layers=1)), "q8_0")
    pairs = uneven(256), uneven(256, (40, 1, 3, 26, 1, 9, 2, 60, 5))
    scores = gw.score(gw.replace(whole, mesh=mesh_of(data=2, model=2)), None, *pairs)
    assert_scores(scores, *pairs, whole(padded(*pairs)))


@pytest.mark.exhaustive
def test_a_patch_and_many_pairs_in_few_programs(model):
    patch = {"layers.0.ffn": jax.numpy.negative, "logits": jax.numpy.abs}
    for seed in 0, 1:
        lengths = np.random.default_rng(seed).integers(1, 48, size=(2, 300))
        pairs = uneven(256, lengths[0]), uneven(255, lengths[1])
        with counting_compiles() as compiles:
            scores = gw.score(model, None, *pairs, patch=patch)
    assert not compiles
    assert_scores(scores, *pairs, gw.capture(model, padded(*pairs), [], patch=patch)[0])


@pytest.mark.parametrize(
    ("context", "continuation", "own", "rest"),
    [
        ("a \n", "b", b"a", b" \nb"),
        ("<s>a", "b", b"a", b"b"),
        ("", "<s>b", b"", b"b"),
        (" ", "b", b"", b" b"),
        ("a ", [98], b"a ", b"b"),
        ([BOS, 97], " b", b"a", b" b"),
        ([{"role": "user", "content": "a"}], "b", b"a>", b"b"),
    ],
)
def test_where_a_pair_is_cut(tokenizer, context, continuation, own, rest):
    assert encode_pair("score", tokenizer, context, continuation, {}) == ([BOS, *own], [*rest])


def test_a_single_context_or_continuation_serves_all(model, tokenizer):
    both = gw.score(model, tokenizer, ["a", "a"], ["b", "c"])
    assert gw.score(model, tokenizer, "a", ["b", "c"]) == both and both[0] != both[1]
    assert gw.score(model, tokenizer, ["a", "a"], "c") == [both[1]] * 2
    assert gw.score(model, None, [BOS, 97], [98]) == both[0]
    assert gw.score(model, None, [], []) == []
    damaged = jax.tree.map(lambda x: jax.device_put(np.full_like(x, np.nan)), model)
    with pytest.raises(FloatingPointError, match="pair 0 hold NaN"):
        gw.score(damaged, tokenizer, "a", "b")


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [
        (["a", "b"], ["c"], "2 contexts and 1 continuations"),
        ("a", ["b", ""], "continuation of pair 1 has no token"),
        ("a", [None], "a continuation is a string or a list of ids"),
        ("a", [[1], [258]], "pair 1's token"),
        ([1] * 2**17, [1, 2], "past the model's context"),
    ],
)
def test_errors_name_the_cause(model, tokenizer, contexts, continuations, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gw.score(model, tokenizer, contexts, continuations)
