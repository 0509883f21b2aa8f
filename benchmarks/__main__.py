"""Checks and times each kernel beside plain XLA and its peers.

    python -m benchmarks [WORD ...]

Words, such as "route" or "q8_0", keep the workloads whose names hold one.
"""

import importlib.util
import json
import subprocess
import sys

from benchmarks.workloads import chosen


def records(module):
    """JAX and PyTorch each want the whole GPU and its profiler, so each gets a process."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *sys.argv[1:]]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def main():
    if not (workloads := chosen(sys.argv[1:])):
        sys.exit(__doc__)
    machine, *results = records("ours")
    if "NVIDIA" in machine["card"] and importlib.util.find_spec("torch"):
        results += records("peers")
    print(f"{machine['card']}, copy bandwidth {machine['bandwidth'] / 1e3:.0f} GB/s\n")
    print("| Work | Kernel, µs | Plain XLA | Best peer | Share of bandwidth | Error |")
    print("|---|---|---|---|---|---|")
    wrong = []
    for work in workloads:
        runs = {run["by"]: run for run in results if run["work"] == work.name}
        wrong += [run for run in runs.values() if not run["error"] <= work.tolerance]
        kernel, xla = runs.pop("kernel", None), runs.pop("xla", None)
        if not (ours := kernel or xla):
            continue
        peer = min(runs.values(), key=lambda run: run["time"], default=None)
        cells = [
            work.name,
            f"{kernel['time']:.1f}" if kernel else "none",
            beside(ours, xla) if xla else "none",
            f"{beside(ours, peer)} {peer['by']}" if peer else "none",
            f"{ours['bytes'] / machine['bandwidth'] / ours['time']:.0%}",
            f"{ours['error']:.1e}",
        ]
        print(f"| {' | '.join(cells)} |")
    for run in wrong:
        print(f"Outside the tolerance: {run['by']} on {run['work']}, error {run['error']:.1e}")
    sys.exit(any(run["by"] in ("kernel", "xla") for run in wrong))


def beside(ours, other):
    ratio = "" if other is ours else f" ({other['time'] / ours['time']:.2f}x)"
    return f"{other['time']:.1f}{ratio}"


main()
