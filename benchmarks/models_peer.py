"""Times transformers on a GPU, with the dimensions of Qwen3.5-9B and random bfloat16 weights.

python -m benchmarks.models_peer prefill
python -m benchmarks.models_peer decode
python -m benchmarks.models_peer ragged
"""

import argparse
import importlib.metadata
import sys

import numpy as np
import torch

from benchmarks import wall


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["decode", "prefill", "ragged"])
    parser.add_argument("--without-fla", action="store_true")
    parser.add_argument("--layers", type=int, default=32)
    arguments = parser.parse_args()
    if arguments.without_fla:
        sys.modules["fla"] = None  # transformers then uses its own code
    from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

    config = Qwen3_5TextConfig(num_hidden_layers=arguments.layers)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    torch.cuda.synchronize()
    packages = ["transformers", "torch", *["fla-core"] * (not arguments.without_fla)]
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    if "decode" in arguments.parts:
        # A static cache makes `generate` compile its steps, from the second token on.
        generate = wall.by_transformers(model, cache_implementation="static", max_cache_len=256)
        short = wall.prompts(config.vocab_size)
        print(f"first two tokens, with compiling: {wall.seconds(generate, short, 2):.1f} s")
        print(f"decode: {1 / wall.step_seconds(generate, short):.1f} tokens/s")
    if "prefill" in arguments.parts:
        long = wall.prompts(config.vocab_size, 8192)
        seconds = wall.warm_seconds(wall.by_transformers(model), long, 1)
        print(f"first token after 8192: {1000 * seconds:.0f} ms")
    if "ragged" in arguments.parts:
        ragged(model, config.vocab_size)


def ragged(model, vocabulary, batch=64):
    """One batch of `benchmarks.serving`'s 1024 prompts, padded on the left.

    It is those with the most alike answers, of about the median length, so no row waits long.
    """
    prompts, answers = wall.ragged(vocabulary, 1024)
    middle = np.argsort(answers, kind="stable")[512 - batch // 2 :][:batch]
    prompts, answers = [prompts[n] for n in middle], answers[middle]
    longest = max(map(len, prompts))
    ids = np.array([np.pad(row + 1, (longest - len(row), 0)) for row in prompts])
    generate = wall.by_transformers(model, attention_mask=torch.tensor(ids > 0).long().cuda())
    generate(ids := np.maximum(ids - 1, 0), steps := int(answers.max()))  # each length is planned
    seconds = wall.seconds(generate, ids, steps)
    tokens = sum(map(len, prompts))
    print(f"{batch} ragged prompts of {tokens} tokens, and {answers.sum()} new", end="")
    print(f": {seconds:.1f} s, {answers.sum() / seconds:.0f} new tokens/s")


if __name__ == "__main__":
    main()
