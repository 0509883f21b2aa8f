"""Decoding speed of the two trained models on a CPU.

python -m benchmarks.cpu gatework
python -m benchmarks.cpu transformers  # in an environment with PyTorch
"""

import argparse

from benchmarks import wall

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARY, DECODED = 49152, 60


def gatework(name, format):
    import gatework as gw

    return wall.by_gatework(gw.load(name, quantize=None if format == "bfloat16" else format)[0])


def transformers(name, format):
    from transformers import AutoModelForCausalLM

    return wall.by_transformers(AutoModelForCausalLM.from_pretrained(name, dtype=format))


if __name__ == "__main__":
    libraries = {"gatework": gatework, "transformers": transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=libraries)
    parser.add_argument("formats", nargs="*", default=["bfloat16"], help="also q8_0, affine4")
    parser.add_argument("--rows", type=int, nargs="+", default=[1], help="sizes of batch")
    arguments = parser.parse_args()
    for name in MODELS:
        for format in arguments.formats:
            generate = libraries[arguments.library](name, format)
            for rows in arguments.rows:
                step = wall.step_seconds(generate, wall.prompts(VOCABULARY, batch=rows), DECODED)
                print(f"{name}, {format}, batch {rows}: {rows / step:.1f} tokens/s", flush=True)
