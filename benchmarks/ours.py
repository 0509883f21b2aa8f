"""Times gatework's kernels and its plain JAX forms. Prints one JSON record a line."""

import json
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

from benchmarks.workloads import TOP_EXPERTS, WORKLOADS, Delta, Route
from gatework import ops

REPEATS = 10


def kernel_time(function, *arguments):
    """The results, and the median over runs of the summed kernel time in microseconds."""
    results, times = profiler.Cupti(finalize=False).measure(function, iterations=REPEATS)(
        *arguments
    )
    return results, 1000 * statistics.median(times)


def copy_bandwidth():
    """Bytes read and written in a microsecond."""
    data = jax.random.normal(jax.random.key(0), (2**28,), jnp.float32)
    return 2 * data.nbytes / kernel_time(jnp.negative, data)[1]


def program(work, backend):
    def delta(q, k, v, g, beta, state):
        if work.length > 1:
            return ops.gated_delta(q, k, v, g, beta, initial_state=state, backend=backend)
        return ops.gated_delta_step(*(x[:, 0] for x in (q, k, v, g, beta)), state, backend=backend)

    def route(logits, bias):
        return ops.route(logits, TOP_EXPERTS, score="sigmoid", bias=bias, backend=backend)

    def sample(logits, uniform):
        cuts = {"top_k": work.top_k, "top_p": work.top_p}
        return (ops.sample(logits, uniform=uniform, backend=backend, **cuts),)

    return {Delta: delta, Route: route}.get(type(work), sample)


def main():
    print(json.dumps({"card": jax.devices()[0].device_kind, "bandwidth": copy_bandwidth()}))
    for work in WORKLOADS:
        inputs = work.inputs()
        for backend in "gpu", "xla":
            results, time = kernel_time(program(work, backend), *jax.device_put(inputs))
            error = float(work.error(inputs, [np.asarray(x) for x in results]))
            record = {"work": work.name, "by": backend, "time": time, "error": error}
            print(json.dumps(record | {"bytes": work.bytes_moved(inputs)}), flush=True)


if __name__ == "__main__":
    main()
