"""The time that a function takes on the device, in microseconds."""

import functools
import statistics
import time

import jax
from jax import lax

REPEATS, LEAST_SECONDS = 10, 0.05


def timed(function, *arguments):
    """Gives the results and the time."""
    measure = summed_kernels if jax.default_backend() == "gpu" else in_a_loop
    return measure(function, *arguments)


def summed_kernels(function, *arguments):
    """The median over runs of the summed kernel time, from CUPTI."""
    from jax.experimental.mosaic.gpu import profiler

    measured = profiler.Cupti(finalize=False).measure(function, iterations=REPEATS)
    results, times = measured(*arguments)
    return results, 1000 * statistics.median(times)


def in_a_loop(function, *arguments):
    """The wall time that one more turn adds to a loop on the device."""
    results = jax.jit(function)(*arguments)

    def turn(_, carry):
        # Without the barrier XLA would see that every turn is the same, and run one.
        arguments, _ = lax.optimization_barrier(carry)
        return arguments, function(*arguments)

    loop = jax.jit(lambda turns, carry: lax.fori_loop(0, turns, turn, carry)[1])

    @functools.cache
    def seconds(turns):
        times = []
        for _ in range(3):
            start = time.perf_counter()
            jax.block_until_ready(loop(turns, (arguments, results)))
            times.append(time.perf_counter() - start)
        return min(times)

    turns = 1
    while seconds(2 * turns) - seconds(turns) < LEAST_SECONDS:
        turns *= 2
    return results, 1e6 * (seconds(2 * turns) - seconds(turns)) / turns
