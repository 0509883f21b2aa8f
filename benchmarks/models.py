"""Times generation, and checks the kernels against plain JAX on the same weights.

python -m benchmarks.models qwen3.5-9b
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import gatework as gw
from gatework.generation import sampling
from gatework.generation.programs import COMPILER_OPTIONS, programs_for

SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 0}
SHORT, DECODED, CHECKED, CHECKED_STEPS = 32, 128, 512, 64


def seconds(model, prompt, new_tokens):
    start = time.perf_counter()
    gw.generate_tokens(model, [prompt], max_new_tokens=new_tokens, eos=(), **SAMPLING)
    return time.perf_counter() - start


def warm_speeds(model, tokens):
    """Wall time through `generate_tokens`, best of three."""
    few, many, prefill = (
        min(seconds(model, prompt, count) for _ in range(3))
        for prompt, count in ((tokens[:SHORT], 1), (tokens[:SHORT], DECODED + 1), (tokens, 1))
    )
    decode = DECODED / (many - few)
    return f"decode {decode:.1f} tokens/s; first token after {len(tokens)}: {1000 * prefill:.0f} ms"


def backends(model):
    """What `gw.explain` says of the two programs that generation runs."""
    weights, structure = jax.tree.flatten(model)
    programs, cache = programs_for(structure), model.init_cache(1, 1024)
    ids, draws = np.zeros((1, 64), np.int32), sampling.resolve("benchmark", model, 1, SAMPLING)
    calls = gw.explain(programs.prefill.__wrapped__, weights, cache, ids, ids[:, 0])
    calls += gw.explain(programs.decode.__wrapped__, weights, cache, ids[:, 0], *draws)
    return " ".join(sorted({f"{call.op}:{call.backend}" for call in calls}))


def compile_extend(model, length):
    extend = jax.jit(lambda model, tokens, cache: model.extend(tokens, cache, check=False))
    cache = jax.eval_shape(lambda: model.init_cache(1, 1024))
    lowered = extend.lower(model, np.zeros((1, length), np.int32), cache)
    return lowered.compile(compiler_options=COMPILER_OPTIONS)


def logits_in_pieces(model, extend, pieces):
    cache, results = model.init_cache(1, 1024), []
    for piece in pieces:
        logits, cache = extend(model, piece[None].astype(np.int32), cache)
        results.append(np.asarray(logits)[0])
    return np.concatenate(results)


def agreement(*logits):
    actual, reference = (np.asarray(jax.nn.log_softmax(x[: len(logits[0])])) for x in logits)
    divergence = (np.exp(reference) * (reference - actual)).sum(axis=-1, dtype=np.float64)
    same = np.mean(actual.argmax(axis=-1) == reference.argmax(axis=-1))
    return f"mean KL {divergence.mean():.1e}, same best token {same:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a preset, a Hub id or a folder")
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--layers", type=int, help="keeps only a preset's first layers")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    name = arguments.model
    if name in gw.models.PRESETS:
        depth = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
        model = gw.from_config(gw.models.PRESETS[name] | depth, dtype=arguments.dtype)
    else:
        model, _ = gw.load(name, dtype=arguments.dtype)
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=arguments.prompt_tokens)
    print(f"{name}, {model.dtype}, on {jax.devices()[0].device_kind}")
    jax.block_until_ready(model)
    print(f"first token, with compiling: {seconds(model, tokens[:SHORT], 1):.1f} s")

    plain = gw.replace(model, backend="xla")
    phases = tokens[None, :CHECKED], tokens[:CHECKED_STEPS, None]
    checks = [(variant, pieces) for pieces in phases for variant in (model, plain)]
    with ThreadPoolExecutor(5) as pool:  # all compile, and one alone runs on the device
        warm_up = pool.submit(seconds, model, tokens, 1)
        programs = list(pool.map(lambda check: compile_extend(check[0], check[1].shape[1]), checks))
    logits = [
        logits_in_pieces(m, f, pieces) for (m, pieces), f in zip(checks, programs, strict=True)
    ]
    print(f"backends: {backends(model)}")
    print(f"prefill against backend='xla': {agreement(*logits[:2])}")
    print(f"decode against backend='xla': {agreement(*logits[2:])}")
    print(f"for scale, xla's decode against its own prefill: {agreement(logits[3], logits[1])}")
    warm_up.result()
    print(warm_speeds(model, tokens))


if __name__ == "__main__":
    main()
