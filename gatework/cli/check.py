"""`gatework check`."""

import functools
import statistics
import time
from typing import Any

import numpy as np
import typer

import gatework as gw
from gatework.cli.output import say, show

_TOLERANCE, _RUNS = 0.02, 20


def check() -> None:
    """Runs each kernel that this device would use beside plain JAX. Paste it into a bug report.

    An error is relative, in norm; for token ids and experts, it is the share that differ. Times
    are by the wall clock, with the launch.
    """
    from gatework import tables  # here, so that --help needs no JAX

    machine = gw.info()
    show(f"{machine}\n")
    used = [name for name, choice in machine.kernels.items() if choice["backend"] != "xla"]
    rows, faults = [], []
    for name in tables.progress(used, "Checking", "kernels"):
        try:
            error, *times = _measured(name)
        except Exception as problem:  # a compiler's own, which the report is for
            faults.append(f"{name} raised {type(problem).__name__}: {problem}")
            continue
        rows.append((name, f"{error:.1e}", *(f"{1e6 * seconds:.0f}" for seconds in times)))
        faults += [] if error <= _TOLERANCE else [f"{name} has an error above {_TOLERANCE}."]
    if rows:
        show(tables.aligned([("op", "error", "kernel, µs", "plain JAX, µs"), *rows]) + "\n")
    verdict = "Every kernel agrees with plain JAX." if used else "No kernel is used here."
    show("\n".join(faults) or verdict)
    if faults:
        say("gatework: pass backend='xla' to avoid the kernels.")
        raise typer.Exit(1)


def _measured(name: str) -> tuple[float, float, float]:
    """The worst error of any result, the kernel's time, and plain JAX's."""
    import jax

    from gatework.workloads import WORKLOADS

    call, make = WORKLOADS[name]
    arrays, results, medians = jax.jit(make)(), [], []
    for backend in "auto", "xla":
        run, times = jax.jit(functools.partial(call, backend=backend)), []
        results.append(jax.device_get(jax.tree.leaves(run(*arrays))))
        for _ in range(_RUNS):
            start = time.perf_counter()
            jax.block_until_ready(run(*arrays))
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    return float(np.max([*map(_error, *results)])), medians[0], medians[1]


def _error(found: Any, expected: Any) -> Any:
    if np.issubdtype(expected.dtype, np.integer):
        return np.mean(found != expected)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
