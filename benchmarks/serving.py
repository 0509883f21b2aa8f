"""Times users' own work: uneven prompts, many of them, chat turns, options and a loop in Python.

python -m benchmarks.serving qwen3.5-9b
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import gatework as gw
from benchmarks import wall
from benchmarks.models import add_model_arguments, build

LONG, ROWS, TURN = 8192, 128, 50


@functools.cache
def long_prompt_seconds(model):
    return wall.warm_seconds(wall.by_gatework(model), wall.prompts(model.vocabulary, LONG), 1)


@functools.cache
def step_seconds(model, batch=1):
    return wall.step_seconds(wall.by_gatework(model), wall.prompts(model.vocabulary, batch=batch))


def ragged(model):
    prompts, rate = wall.ragged(model.vocabulary, ROWS)[0], LONG / long_prompt_seconds(model)
    tokens = sum(map(len, prompts))
    own = tokens / wall.warm_seconds(wall.by_gatework(model), prompts, 1)
    print(f"{ROWS} ragged prompts, {tokens} tokens: {own:.0f} tokens/s", end=", ")
    print(f"{own / rate:.0%} of one prompt of {LONG} ({rate:.0f})")


def many(model):
    prompts, answers = wall.ragged(model.vocabulary, 1024)
    tokens, step = sum(map(len, prompts)), step_seconds(model, ROWS)
    ideal = tokens * long_prompt_seconds(model) / LONG + answers.sum() / ROWS * step
    options = {"max_new_tokens": answers, "batch_size": ROWS, "eos": (), "seed": 0}
    runs = []
    for _ in "compiling", "timed":
        start = time.perf_counter()
        runs.append(gw.generate_tokens(model, prompts, **options, **wall.SAMPLING))
        seconds = time.perf_counter() - start
    assert [*map(len, runs[0])] == answers.tolist() and runs[0] == runs[1]
    print(f"1024 ragged prompts, {tokens} tokens, and {answers.sum()} new: {seconds:.1f} s", end="")
    print(f", {seconds / ideal:.2f} of {ideal:.1f} s with full batches", end=" ")
    print(f"({1000 * step:.2f} ms a step)")


def turn(model):
    cache, rng = gw.PromptCache(max_bytes=2**33), np.random.default_rng(1)

    def first_token(prompt, cache):
        return gw.generate(model, None, prompt, max_new_tokens=1, cache=cache, **wall.SAMPLING)

    history = wall.prompts(model.vocabulary, LONG)[0].tolist()
    first_token(history, cache)
    turns = [history + rng.integers(model.vocabulary, size=TURN).tolist() for _ in range(4)]
    results = [[first_token(prompt, own) for prompt in turns][1:] for own in (cache, None)]
    assert all(result.cached_tokens >= LONG - 1 for result in results[0])
    cached, plain = (min(result.first_token_seconds for result in each) for each in results)
    print(f"a turn of {TURN} after {LONG}: first token in {1000 * cached:.0f} ms", end=", ")
    print(f"{cached / plain:.0%} of {1000 * plain:.0f} ms with no cache")


def options(model):
    def generate(prompts, count):
        extra = {"logprobs": 5, "repetition_penalty": 1.1, "eos": (), "seed": 0}
        results = gw.generate(model, None, prompts, max_new_tokens=count, **extra, **wall.SAMPLING)
        return [result.tokens for result in results]

    plain, own = step_seconds(model), wall.step_seconds(generate, wall.prompts(model.vocabulary))
    print(f"batch 1: {1 / plain:.1f} tokens/s; with logprobs=5 and a repetition penalty", end=" ")
    print(f"{1 / own:.1f}, {own / plain - 1:+.1%} a step")


def loop(model):
    extend = model.frozen_extend()

    def generate(prompts, count):
        tokens, cache, chosen = prompts[:, -1:], model.init_cache(1, 1024), []
        for _ in range(count):
            logits, cache = extend(tokens, cache, donate=True)
            chosen.append(tokens := jnp.argmax(logits, axis=-1))
        return np.concatenate(jax.device_get(chosen), axis=1)

    own = wall.step_seconds(generate, wall.prompts(model.vocabulary))
    share = step_seconds(model) / own
    print(f"a loop over extend: {1 / own:.1f} tokens/s, {share:.0%} of generate")


PARTS = {part.__name__: part for part in (options, loop, turn, ragged, many)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    model = build(arguments)
    for part in arguments.parts:
        PARTS[part](model)


if __name__ == "__main__":
    main()
