"""Times generation, and checks the kernels against plain JAX on the same weights.

python -m benchmarks.models qwen3.5-9b

Compiled programs are kept on disk only if JAX_COMPILATION_CACHE_DIR is set.
"""

import argparse
import os

import jax
import jax.numpy as jnp

import gatework as gw
from benchmarks import agreement, wall
from benchmarks.timing import timed
from gatework.formats.sizes import bytes_of
from gatework.generation.bursts import active_bytes
from gatework.generation.sizing import capacity_for

PARTS = "first", "decode", "prefill", "batch", "long", "draft", "agreement"
LONG_CONTEXT = 32768


def read_bandwidth():
    """Bytes in a second."""
    data = jnp.arange(2**28, dtype=jnp.int32)
    return 1e6 * data.nbytes / timed(jnp.sum, data)[1]


def memory(model, batch, length):
    capacity = capacity_for(batch, length, model.context)
    cache = bytes_of(jax.eval_shape(lambda m: m.init_cache(batch, capacity, narrow=True), model))
    held = f"weights {bytes_of(model) / 1e9:.2f} GB, cache {cache / 1e9:.2f} GB"
    if not (statistics := jax.devices()[0].memory_stats()):
        return held
    peak = statistics["peak_bytes_in_use"]
    return f"{held}, peak so far {peak / 1e9:.2f} GB ({peak / (bytes_of(model) + cache):.3f}x)"


def checking_seconds(model, prompts):
    """Of a step with a draft. Random weights accept none, so each step gives one token."""

    def generate(prompts, count):
        options = {"max_new_tokens": count, "eos": (), "seed": 0, "draft": "lookup"}
        [result] = gw.generate(model, None, prompts, **options, **wall.SAMPLING)
        assert not result.accepted_share
        return [result.tokens]

    return wall.step_seconds(generate, prompts)


def add_model_arguments(parser):
    parser.add_argument("model", help="a preset, a Hub id or a folder")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--quantize", help="a format, such as q8_0 or affine4")
    parser.add_argument("--layers", type=int, help="keeps only a preset's first layers")
    parser.add_argument("--kv-cache", help="a format for keys and values, such as float8_e4m3fn")
    parser.add_argument("--fp8-inputs", action="store_true", help="with a scale for each token")
    parser.add_argument("--invariant", action="store_true", help="Precision(invariant=True)")


def build(arguments):
    jax.config.update("jax_enable_compilation_cache", "JAX_COMPILATION_CACHE_DIR" in os.environ)
    sites = {"layers.*.input": gw.formats.Scaled("float8_e4m3fn")} if arguments.fp8_inputs else {}
    policy = gw.Precision(kv_cache=arguments.kv_cache, invariant=arguments.invariant, sites=sites)
    options = {"dtype": arguments.dtype, "quantize": arguments.quantize}
    options |= {"precision": policy} if policy != gw.Precision() else {}
    if arguments.model in gw.models.PRESETS:
        depth = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
        model = gw.from_config(gw.models.PRESETS[arguments.model] | depth, **options)
    else:
        model = gw.load(arguments.model, **options)[0]
    print(f"{arguments.model}, {arguments.quantize or model.dtype}, {jax.devices()[0].device_kind}")
    return jax.block_until_ready(model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=set(PARTS) - {"batch", "long", "draft"}
    )
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    arguments = parser.parse_args()
    model = build(arguments)
    generate, short = wall.by_gatework(model), wall.prompts(model.vocabulary)
    if "first" in arguments.parts:
        print(f"first two tokens, with compiling: {wall.seconds(generate, short, 2):.1f} s")
    if "decode" in arguments.parts:
        step = wall.step_seconds(generate, short)
        print(f"decode: {1 / step:.1f} tokens/s; {memory(model, 1, 256)}")
    if "prefill" in arguments.parts:
        length = arguments.prompt_tokens
        seconds = wall.warm_seconds(generate, wall.prompts(model.vocabulary, length), 1)
        print(
            f"first token after {length}: {1000 * seconds:.0f} ms; {memory(model, 1, length + 1)}"
        )
    scaled = {"batch": (arguments.batch, wall.SHORT), "long": (1, LONG_CONTEXT)}
    for part, (batch, length) in scaled.items():
        if part in arguments.parts:
            at_once = wall.by_gatework(model, batch_size=batch)  # even where memory is short
            seconds = wall.step_seconds(at_once, wall.prompts(model.vocabulary, length, batch))
            held = memory(model, batch, length + wall.STEPS + 2)
            print(f"decode at batch {batch}, after {length}: {1000 * seconds:.2f} ms; {held}")
    if "draft" in arguments.parts:
        checking, plain = checking_seconds(model, short), wall.step_seconds(generate, short)
        print(f"checking 4 drafted tokens: {1000 * checking:.2f} ms, {checking / plain:.3f} steps")
    if "agreement" in arguments.parts:
        agreement.report(model)
    if "decode" in arguments.parts:  # last, because the profiler may slow what follows it
        read, bandwidth = active_bytes(model), read_bandwidth()
        print(f"decode reads {read / 1e9:.2f} GB: {read / step / bandwidth:.0%}", end=" ")
        print(f"of the read bandwidth, {bandwidth / 1e12:.2f} TB/s")


if __name__ == "__main__":
    main()
