"""Decoding speed of the two trained models on a CPU.

python -m benchmarks.cpu gatework
python -m benchmarks.cpu transformers  # in an environment with PyTorch
"""

import argparse
import time

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, DECODED = list(range(100, 132)), 64
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}


def speed(generate):
    """Tokens a second after the first, from the best of three."""

    def seconds(count):
        start = time.perf_counter()
        assert len(generate(count)) == count
        return time.perf_counter() - start

    few, many = (min(seconds(count) for _ in range(3)) for count in (1, DECODED + 1))
    return DECODED / (many - few)


def gatework(name, format):
    import gatework as gw

    model, _ = gw.load(name, quantize=None if format == "bfloat16" else format)
    return lambda n: gw.generate_tokens(model, [PROMPT], max_new_tokens=n, eos=(), **SAMPLING)[0]


def transformers(name, format):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=format)

    def generate(count):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        tokens = model.generate(torch.tensor([PROMPT]), do_sample=True, **lengths, **SAMPLING)
        return tokens[0, len(PROMPT) :]

    return generate


if __name__ == "__main__":
    libraries = {"gatework": gatework, "transformers": transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=libraries)
    parser.add_argument("formats", nargs="*", default=["bfloat16"], help="also q8_0, affine4")
    arguments = parser.parse_args()
    for name in MODELS:
        for format in arguments.formats:
            generate = libraries[arguments.library](name, format)
            print(f"{name}, {format}: {speed(generate):.1f} tokens/s", flush=True)
