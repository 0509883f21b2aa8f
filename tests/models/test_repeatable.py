"""The same call on the same GPU gives the same tokens. One changed bit soon changes a draw."""

import jax
import numpy as np
import pytest

import gatework as gw

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")

# Deep enough to hold each kind of layer.
DEPTHS = {"qwen3.5-9b": 8, "qwen3.5-35b-a3b": 4, "gemma-4-26b-a4b": 6, "lfm2-8b-a1b": 7}


@pytest.mark.parametrize("quantize", [None, "affine4"])
@pytest.mark.parametrize("preset", DEPTHS)
def test_three_runs_give_the_same_tokens(preset, quantize):
    config = gw.models.PRESETS[preset] | {"num_hidden_layers": DEPTHS[preset]}
    model = gw.from_config(config, quantize=quantize)
    for batch in 1, 128:
        prompts = np.random.default_rng(0).integers(model.vocabulary, size=(batch, 32))
        # A random model with a tied head would otherwise repeat its last token for ever.
        options = {"max_new_tokens": 200, "eos": (), "temperature": 8.0, "top_k": 50, "seed": 0}
        first, *later = (gw.generate_tokens(model, prompts, **options) for _ in range(3))
        assert len(first[0]) == 200 and len(set(first[0])) > 100
        assert later == [first, first]
