"""Times a product in each packed format, in plain JAX and through a GPU's kernels.

python -m benchmarks.formats affine3 q4_k
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp

from benchmarks.timing import timed
from benchmarks.workloads import CHECKED_OUTPUTS, Linear
from gatework import ops
from gatework.formats.packed import FORMATS
from gatework.formats.schemes import quantize_array, scheme
from tests import references

BACKENDS = ("gpu", "xla") if jax.default_backend() == "gpu" else ("xla",)


def normal(*shape):
    return jax.random.normal(jax.random.key(shape[0]), shape, jnp.bfloat16)


def compiled(backend, x, weights):
    @jax.jit
    def call(x, weights):
        return [ops.linear(x, weight, backend=backend) for weight in weights]

    call(x, weights)
    return call


def error(x, weight, out):
    some = slice(None, None, max(len(out.T) // CHECKED_OUTPUTS - 1, 1))
    exact = references.f64(x) @ references.f64(weight.dequantize("float32")[some]).T
    return references.relative_error(out[:, some], exact)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(FORMATS))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 2048])
    parser.add_argument("--shape", type=int, nargs=2, default=[12288, 4096], metavar=("OUT", "IN"))
    arguments = parser.parse_args()
    dense, xs = normal(*arguments.shape), [normal(n, arguments.shape[1]) for n in arguments.rows]

    def prepared(format):
        weight = quantize_array(dense, scheme(format))
        weights = [jax.tree.map(jnp.copy, weight) for _ in range(Linear.copies)]
        cases = itertools.product(xs, BACKENDS)
        return weights, [(x, backend, compiled(backend, x, weights)) for x, backend in cases]

    with ThreadPoolExecutor() as pool:
        everything = list(pool.map(prepared, arguments.formats))
    print(f"{jax.devices()[0].device_kind}: microseconds (relative error)", flush=True)
    for format, (weights, programs) in zip(arguments.formats, everything, strict=True):
        cells = []
        for x, backend, program in programs:
            outs, time = timed(program, x, weights)
            wrong = error(x, weights[0], outs[0])
            cells.append(f"rows {len(x)} {backend} {time / len(weights):.1f} ({wrong:.1e})")
            if not wrong <= Linear.tolerance:
                raise SystemExit(f"{format}: {cells[-1]} is outside the tolerance")
        print(format, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
