"""Times the gradient of LoRA adapters on each mixer's output, with `remat`.

python -m benchmarks.training qwen3.5-9b
"""

import argparse
import time

import jax
import numpy as np
from flax import nnx

import gatework as gw
from benchmarks import wall
from benchmarks.models import add_model_arguments, build

RANK = 8


def gradient_of(model, tokens):
    """Gives a call with no arguments."""
    model = gw.lora.add(gw.replace(model, remat=True), rank=RANK, names="*.mixer.out")
    structure, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)

    @jax.jit
    @jax.grad
    def gradient(adapters, rest, tokens):
        return -gw.log_probs(nnx.merge(structure, adapters, rest), tokens).mean()

    return lambda: jax.block_until_ready(gradient(adapters, rest, tokens))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()
    model = build(arguments)
    gradient = gradient_of(model, wall.prompts(model.vocabulary, arguments.tokens))
    start = time.perf_counter()
    first = gradient()
    compiling, seconds = time.perf_counter() - start, wall.best_of_three(gradient)
    leaves = [jax.tree.leaves(each) for each in (first, gradient())]
    assert all(np.isfinite(x).all() for x in leaves[0]) and any(map(np.any, leaves[0]))
    same = all(map(np.array_equal, *leaves))
    print(f"LoRA gradient: {arguments.tokens / seconds:.0f} tokens/s", end="; ")
    print(f"{compiling - seconds:.0f} s to compile; {'the same' if same else 'other'} bits again")


if __name__ == "__main__":
    main()
