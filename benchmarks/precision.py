"""Figures in the docs: `python -m benchmarks.precision plan`, `perplexity` or `memory`."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

import gatework as gw
from gatework import precision

TEXT = Path(__file__).parents[1] / "notebooks" / "text"
SMOLLM2, GRANITE = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)


def tokens_of(tokenizer, name, length):
    return [tokenizer.encode((TEXT / name).read_text(encoding="utf-8"))[:length]]


def plan():
    """Plans made on one text, against uniform formats of at least their size on another."""
    model, tokenizer = gw.load(SMOLLM2)
    scan = precision.sensitivity(model, tokens_of(tokenizer, "calibration.txt", 256), "affine4")
    held_out = tokens_of(tokenizer, "held_out.txt", 2048)
    for format in "affine3", "affine4", "affine5":
        uniform = gw.quantize(model, format)
        mixed = gw.quantize(model, precision.plan(model, scan, precision.nbytes(uniform)))
        for name, small in (format, uniform), ("its plan", mixed):
            report = precision.compare(model, small, held_out)
            print(
                f"{name}: {precision.nbytes(small):,} bytes, KL {report.kl:.4f}, top-1 "
                f"{report.top1_agreement:.1%}, perplexity {report.perplexity:.2f} "
                f"from {report.reference_perplexity:.2f}",
                flush=True,
            )


def perplexity():
    for name in SMOLLM2, GRANITE:
        for format in None, "q8_0", "affine4":
            model, tokenizer = gw.load(name, quantize=format)
            scores = gw.log_probs(model, tokens_of(tokenizer, "held_out.txt", 2048))
            size, value = precision.nbytes(model) / 1e6, np.exp(-np.mean(scores))
            print(f"{name}, {format or model.dtype}: {size:.0f} MB, {value:.2f}", flush=True)


def memory():
    """The process's peak resident memory, as Linux counts it, after each step."""

    def note(step):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{step}: peak {peak:.2f} GiB, {time.process_time():.0f} CPU seconds", flush=True)

    model, tokenizer = gw.load(GRANITE)
    note("loaded")
    small = gw.quantize(model, "affine4")
    note("quantized")
    report = precision.compare(model, small, tokens_of(tokenizer, "held_out.txt", 2048))
    note(f"compared over {len(report.positions)} tokens")
    print(report)


if __name__ == "__main__":
    measurements = {"plan": plan, "perplexity": perplexity, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measurements)
    measurements[parser.parse_args().what]()
