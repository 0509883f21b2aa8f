"""Calibration text that a model writes itself."""

import numpy as np
from jaxtyping import Int32

from gatework.generation import generate_tokens
from gatework.layers import Decoder
from gatework.models.config import Config
from gatework.transforms.replace import replace

_ROW_LENGTH = 256


def sampled_rows(model: Decoder, tokens: int, seed: int) -> Int32[np.ndarray, "rows length"]:
    """At least `tokens` tokens, drawn at temperature 1 with no cut and no penalty.

    Each row starts from a random token, so that the rows differ in subject. Every second row has
    the model's BOS before that, since some tokenizers add it and others do not.
    """
    length = min(_ROW_LENGTH, model.context, tokens)
    firsts = np.random.default_rng(seed).integers(model.vocabulary, size=-(-tokens // length))
    bos = model.generation_config.get("bos_token_id", model.config.get("bos_token_id"))
    opening = [bos] if bos in range(model.vocabulary) else []
    prompts = [[*opening * (row % 2), int(first)] for row, first in enumerate(firsts)]
    plain = replace(model)
    plain.generation_config = Config({})
    limits = [length - len(prompt) for prompt in prompts]
    rest = generate_tokens(plain, prompts, eos=(), max_new_tokens=limits, temperature=1, seed=seed)
    return np.array([prompt + new for prompt, new in zip(prompts, rest, strict=True)], np.int32)
