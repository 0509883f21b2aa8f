"""What calibration gains on held-out text: `python -m benchmarks.calibration smollm2`."""

import argparse
import contextlib
import functools
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import gatework as gw
from benchmarks import wall
from benchmarks.precision import GRANITE, SMOLLM2, tokens_of
from gatework import precision
from gatework.precision.distances import kl_divergence
from gatework.quantizing.calibrate import calibrate
from gatework.quantizing.distill import distill
from gatework.quantizing.hessians import Hessians
from gatework.quantizing.rows import rows_of
from gatework.transforms.filling import Filling

HELD_OUT_TOKENS, ROW = 2048, 512


@contextlib.contextmanager
def timed(step):
    start, cpu = time.perf_counter(), time.process_time()
    yield
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    print(f"{step}: {seconds:.0f} s, {cpu:.0f} CPU seconds", flush=True)


def judge_for(model, tokenizer):
    """Gives a function that prints a model's KL on the held-out text, and returns it."""
    tokens = tokens_of(tokenizer, "held_out.txt", HELD_OUT_TOKENS)
    wanted = np.split(np.asarray(model(tokens))[0], 16)

    def judge(name, small, nearest=None):
        found = np.split(np.asarray(small(tokens))[0], len(wanted))
        kl = np.mean([np.asarray(kl_divergence(*x)) for x in zip(wanted, found, strict=True)])
        share = f", {kl / nearest:.3f} of nearest's" if nearest else ""
        print(f"{name}: {precision.nbytes(small):,} bytes, KL {kl:.4f}{share}", flush=True)
        return kl

    return judge


def smollm2(tokens):
    """The steps of `gw.quantize(calibration="self")`, each run once for all four results."""
    model, tokenizer = gw.load(SMOLLM2)
    judge = judge_for(model, tokenizer)
    fillings = {name: Filling(gw.replace(model), None, name) for name in ("affine4", "affine3")}
    nearest = {name: judge(f"{name}, nearest", gw.quantize(model, name)) for name in fillings}
    with timed(f"sampling {tokens} tokens"):
        rows = rows_of("benchmark", model, "self", tokens, seed=0)
    with timed("GPTQ for both formats"):
        hessians = Hessians("benchmark", model, rows, fillings["affine4"].schemes)
        calibrate(hessians, *fillings.values())
    for name, filling in fillings.items():
        judge(f"{name}, GPTQ", filling.model, nearest[name])
    for name, filling in fillings.items():
        with timed(f"distilling {name}"):
            distill(filling, filling.schemes, model, rows, hessians.final_stream(), 1, seed=0)
        judge(f"{name}, distilled", filling.model, nearest[name])


def mlx(tokens, python):
    """The peer gets the rows that `smollm2` samples, and the same judge."""
    model, tokenizer = gw.load(SMOLLM2)
    judge, rows = judge_for(model, tokenizer), rows_of("benchmark", model, "self", tokens, seed=0)
    nearest = judge("affine4, nearest", gw.quantize(model, "affine4"))
    with tempfile.TemporaryDirectory() as folder:
        source, ids, result = (f"{folder}/{name}" for name in ("source", "rows.npy", "result"))
        gw.save(source, model, tokenizer, format="safetensors")
        np.save(ids, rows.tokens)
        start, peer = time.perf_counter(), Path(__file__).with_name("calibration_peer.py")
        subprocess.run([python, "-P", peer, source, ids, result], check=True)
        print(f"mlx-lm's GPTQ: {time.perf_counter() - start:.0f} s")
        judge("affine4, mlx-lm's GPTQ", gw.load(result)[0], nearest)


def granite(tokens):
    model, tokenizer = gw.load(GRANITE)
    judge, rows = judge_for(model, tokenizer), tokens_of(tokenizer, "calibration.txt", tokens)
    nearest = judge("affine4, nearest", gw.quantize(model, "affine4"))
    with timed(f"GPTQ on {len(rows[0])} tokens"):
        small = jax.block_until_ready(gw.quantize(model, "affine4", calibration=rows))
    judge("affine4, GPTQ", small, nearest)


def plan(tokens):
    """At the size of `affine3`, where a plan without calibration loses."""
    model, tokenizer = gw.load(SMOLLM2)
    judge, rows = judge_for(model, tokenizer), tokens_of(tokenizer, "calibration.txt", tokens)
    with timed(f"GPTQ on {len(rows[0])} tokens"):
        uniform = gw.quantize(model, "affine3", calibration=rows)
    judge("affine3, GPTQ", uniform)
    with timed("scanning"):
        scan = precision.sensitivity(model, [rows[0][:256]], "affine4")
    with timed("planning"):
        chosen = precision.plan(model, scan, precision.nbytes(uniform), calibration=rows)
    print(chosen, flush=True)
    judge("its plan, GPTQ", gw.quantize(model, chosen, calibration=rows))


def large(tokens):
    """For a GPU. The weights and the tokens are random, so the KL is only a check."""
    model = jax.block_until_ready(gw.from_config("qwen3.5-9b", dtype="bfloat16"))
    held_out, *rows = wall.prompts(model.vocabulary, ROW, tokens // ROW + 1)
    with timed(f"GPTQ on {tokens} tokens, with compiling, on {jax.devices()[0].device_kind}"):
        small = jax.block_until_ready(gw.quantize(model, "affine4", calibration=rows))
    wanted = model(held_out[None])
    for name, each in ("GPTQ", small), ("nearest", gw.quantize(model, "affine4")):
        print(f"affine4, {name}: KL {kl_divergence(wanted, each(held_out[None])).mean():.4f}")


if __name__ == "__main__":
    usual_tokens = {"smollm2": 16384, "mlx": 16384, "granite": 2048, "plan": 2048, "large": 65536}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=usual_tokens)
    parser.add_argument("--tokens", type=int, help="of calibration")
    parser.add_argument("--python", default="python", help="one that has mlx-lm")
    options = parser.parse_args()
    peer = functools.partial(mlx, python=options.python)
    measures = {"smollm2": smollm2, "mlx": peer, "granite": granite, "plan": plan, "large": large}
    measures[options.what](options.tokens or usual_tokens[options.what])
