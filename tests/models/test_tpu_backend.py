"""Whole models on the TPU kernels, which are interpreted where there is no TPU."""

import numpy as np
import pytest

import gatework as gw
from tests.checkpoints import assert_logits, expected, model_of
from tests.conftest import kernels_runnable
from tests.models.conftest import tiny

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe"])
def test_prefill_and_decode_match_transformers(name):
    model, (tokens, logits) = gw.replace(model_of(name), backend="tpu"), expected(name)
    cache = model.init_cache(1, 8)
    calls = gw.explain(model.extend, tokens[:1, :6], cache)
    plain = "linear", "delta_inputs"  # a dense product and the convolution need no TPU kernel
    assert {call.backend for call in calls if call.op not in plain} == {"tpu"}
    with kernels_runnable("tpu"):
        first, cache = model.extend(tokens[:1, :6], cache)
        second, _ = model.extend(tokens[:1, 6:7], cache)
        assert_logits(np.concatenate([first, second], axis=1), logits[:1, :7])


def test_a_quantized_model_samples_the_tokens_of_plain_jax():
    plain = gw.from_config(
        tiny("granitemoe", num_hidden_layers=1), dtype="float32", quantize="affine4", backend="xla"
    )
    model = gw.replace(plain, backend="tpu")
    assert {call.backend for call in gw.explain(model, np.zeros((1, 2), int))} == {"tpu"}
    settings = {"max_new_tokens": 3, "temperature": 0.8, "top_p": 0.9, "seed": 0, "eos": ()}
    with kernels_runnable("tpu"):
        tokens = gw.generate_tokens(model, [[1, 2, 3]], **settings)
    assert tokens == gw.generate_tokens(plain, [[1, 2, 3]], **settings)
