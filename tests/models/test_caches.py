"""Every kind of cache takes rows, puts them in, and goes back, as transformers' logits show."""

import jax
import numpy as np
import pytest

from gatework.layers import caches
from tests.checkpoints import NAMES, assert_logits, expected, model_of, quick_for

PIECE = 6  # past Gemma's window of 4
every_model = pytest.mark.parametrize("name", quick_for(NAMES, "qwen3_5"))


@jax.jit
def feed(model, cache, tokens, counts):
    x, cache = model.advance(tokens, counts, cache)
    return model.logits(x), cache


def continued(name, cache, rows, counts, wrong_from=PIECE):
    """Feeds these rows of the fixture their next tokens, and checks the right ones' logits."""
    (tokens, logits), counts = expected(name), np.int32(counts)
    places = np.asarray(cache.lengths)[:, None] + np.arange(PIECE)
    right = np.arange(PIECE) < np.minimum(counts, wrong_from)[:, None]
    piece = np.where(right, tokens[np.c_[rows], places], 1)
    out, cache = feed(model_of(name), cache, piece, counts)
    assert_logits(np.asarray(out)[right], logits[np.c_[rows], places][right])
    return cache


@every_model
def test_rows_are_taken_put_and_rewound(name):
    def start(max_length):
        return jax.jit(lambda m: caches.with_spare(m.init_cache(2, max_length), 3))(model_of(name))

    cache = continued(name, start(40), [0, 1], [6, 2])
    swapped = continued(name, jax.jit(caches.take_rows)(cache, np.int32([1, 0])), [1, 0], [5, 6])
    # The second row's place is past the last, so it is dropped.
    cache = jax.jit(caches.put_rows)(cache, np.int32([0, 2]), swapped)
    assert cache.lengths.tolist() == [7, 2]
    for counts, right in ([6, 3], [3, 2]), ([3, 5], [0, 5]):
        cache = continued(name, cache, [1, 1], counts, wrong_from=right)
        cache = jax.jit(caches.rewind)(cache, np.int32(counts) - np.int32(right))
    assert continued(name, cache, [1, 1], [6, 6]).lengths.tolist() == [16, 15]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma4", "lfm2", "qwen3_5"])
def test_a_row_from_a_shorter_cache_goes_on_in_a_longer_one(name):
    model = model_of(name)
    short = continued(name, model.init_cache(1, 3), [1], [3])
    cache = continued(name, model.init_cache(2, 40), [0, 0], [6, 6])
    continued(name, caches.put_rows(cache, np.int32([1]), short), [0, 1], [6, 6])
