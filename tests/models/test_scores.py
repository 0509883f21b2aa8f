import jax
import numpy as np

from gatework.generation.scores import likeliest


def test_the_likeliest_tokens_are_those_of_a_stable_sort():
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((5, 4999), np.float32)
    logits[1] = rng.integers(300, size=4999)  # many ties
    logits[2, 4990:] += 9  # all in the last, short tile
    logits[3, 3:], logits[4] = -np.inf, 0
    best, tokens = jax.jit(likeliest, static_argnums=1)(logits, 16)
    np.testing.assert_array_equal(tokens, np.argsort(-logits, kind="stable")[:, :16])
    np.testing.assert_array_equal(best, -np.sort(-logits)[:, :16])
