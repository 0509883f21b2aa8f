"""Wall times of `generate(prompts, new_tokens)`, for gatework and for transformers alike."""

import time

import numpy as np

SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
SHORT = 32
STEPS = 120  # a whole number of bursts, of any length


def prompts(vocabulary, length=SHORT, batch=1):
    return np.random.default_rng(0).integers(vocabulary, size=(batch, length))


def seconds(generate, prompts, new_tokens):
    start = time.perf_counter()
    assert np.shape(generate(prompts, new_tokens)) == (len(prompts), new_tokens)
    return time.perf_counter() - start


def warm_seconds(generate, prompts, new_tokens):
    """The best of three, after one that compiles."""
    generate(prompts, new_tokens)
    return min(seconds(generate, prompts, new_tokens) for _ in range(3))


def step_seconds(generate, prompts, steps=STEPS):
    many, few = (warm_seconds(generate, prompts, count) for count in (steps + 2, 2))
    return (many - few) / steps


def by_gatework(model):
    import gatework as gw

    return lambda prompts, count: gw.generate_tokens(
        model, prompts, max_new_tokens=count, eos=(), seed=0, **SAMPLING
    )


def by_transformers(model, **options):
    import torch

    def generate(prompts, count):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        ids = torch.tensor(prompts, device=model.device)
        tokens = model.generate(ids, do_sample=True, **lengths, **SAMPLING, **options)
        return tokens[:, ids.shape[1] :].tolist()

    return generate
