"""Checks and times each kernel beside plain XLA and its peers: `python -m benchmarks`."""

import importlib.util
import json
import subprocess
import sys

from benchmarks.workloads import WORKLOADS


def records(module):
    """JAX and PyTorch each want the whole GPU and its profiler, so each gets a process."""
    command = [sys.executable, "-m", f"benchmarks.{module}"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def main():
    machine, *results = records("ours")
    if importlib.util.find_spec("torch"):
        results += records("peers")
    print(f"{machine['card']}, copy bandwidth {machine['bandwidth'] / 1e6:.2f} TB/s\n")
    print("| Work | Kernel, µs | Plain XLA | Best peer | Share of bandwidth | Error |")
    print("|---|---|---|---|---|---|")
    wrong = []
    for work in WORKLOADS:
        runs = {run["by"]: run for run in results if run["work"] == work.name}
        wrong += [run for run in runs.values() if not run["error"] <= work.tolerance]
        kernel, xla = runs.pop("gpu"), runs.pop("xla")
        peer = min(runs.values(), key=lambda run: run["time"], default=None)
        cells = [
            work.name,
            f"{kernel['time']:.1f}",
            beside(kernel, xla),
            f"{beside(kernel, peer)} {peer['by']}" if peer else "none installed",
            f"{kernel['bytes'] / machine['bandwidth'] / kernel['time']:.0%}",
            f"{kernel['error']:.1e}",
        ]
        print(f"| {' | '.join(cells)} |")
    for run in wrong:
        print(f"Outside the tolerance: {run['by']} on {run['work']}, error {run['error']:.1e}")
    sys.exit(any(run["by"] in ("gpu", "xla") for run in wrong))


def beside(kernel, other):
    return f"{other['time']:.1f} ({other['time'] / kernel['time']:.2f}x)"


main()
