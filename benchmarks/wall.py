"""Wall times of `generate(prompts, new_tokens)`, for gatework and for transformers alike."""

import time
import timeit

import numpy as np

SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
SHORT = 32
STEPS = 120  # a whole number of bursts, for every preset


def prompts(vocabulary, length=SHORT, batch=1):
    return np.random.default_rng(0).integers(vocabulary, size=(batch, length))


def ragged(vocabulary, count):
    """Prompts of ordinary, uneven lengths, and the length of each one's answer."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(5, 1, count), 8, 1900).astype(int)
    answers = np.maximum(rng.lognormal(5, 0.8, count), 1).astype(int)
    return [rng.integers(vocabulary, size=length) for length in lengths], answers


def best_of_three(call):
    """Seconds, after one call that compiles."""
    call()
    return min(timeit.repeat(call, number=1, repeat=3))


def seconds(generate, prompts, new_tokens):
    start = time.perf_counter()
    assert np.shape(generate(prompts, new_tokens)) == (len(prompts), new_tokens)
    return time.perf_counter() - start


def warm_seconds(generate, prompts, new_tokens):
    return best_of_three(lambda: seconds(generate, prompts, new_tokens))


def step_seconds(generate, prompts, steps=STEPS):
    many, few = (warm_seconds(generate, prompts, count) for count in (steps + 2, 2))
    return (many - few) / steps


def by_gatework(model, **options):
    import gatework as gw

    return lambda prompts, count: gw.generate_tokens(
        model, prompts, max_new_tokens=count, eos=(), seed=0, **SAMPLING, **options
    )


def by_transformers(model, **options):
    import torch

    def generate(prompts, count):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        ids = torch.tensor(prompts, device=model.device)
        tokens = model.generate(ids, do_sample=True, **lengths, **SAMPLING, **options)
        return tokens[:, ids.shape[1] :].tolist()

    return generate
