"""Checks a model's kernels against plain JAX on the same weights."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import gatework as gw
from benchmarks import wall
from gatework.generation import sampling
from gatework.generation.options import Settings
from gatework.generation.programs import programs_for
from gatework.layers.calls import COMPILER_OPTIONS

CHECKED, CHECKED_STEPS = 512, 64


def backends(model):
    """What `gw.explain` says of the two programs that generation runs."""
    weights, structure = jax.tree.flatten(model)
    programs, cache = programs_for(structure), model.init_cache(1, 1024)
    ids = np.zeros((1, 64), np.int32)
    draws = sampling.resolve(Settings("benchmark", model, 1, wall.SAMPLING))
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


def report(model):
    tokens, plain = wall.prompts(model.vocabulary, CHECKED)[0], gw.replace(model, backend="xla")
    phases = tokens[None], tokens[:CHECKED_STEPS, None]
    checks = [(variant, pieces) for pieces in phases for variant in (model, plain)]
    with ThreadPoolExecutor(len(checks)) as pool:
        programs = list(pool.map(lambda check: compile_extend(check[0], check[1].shape[1]), checks))
    logits = [
        logits_in_pieces(m, f, pieces) for (m, pieces), f in zip(checks, programs, strict=True)
    ]
    print(f"backends: {backends(model)}")
    print(f"prefill against backend='xla': {agreement(*logits[:2])}")
    print(f"decode against backend='xla': {agreement(*logits[2:])}")
    print(f"for scale, xla's decode against its own prefill: {agreement(logits[3], logits[1])}")
