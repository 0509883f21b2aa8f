"""What checksums add to the time of a load, with the files in the system's cache.

Each time is the best of its rounds. The checks run in a second thread, so they need a free core.

python -m benchmarks.checksums
"""

import contextlib
import os
import tempfile
import time
from unittest import mock

import gatework as gw
from gatework.checkpoints.native import checksums
from gatework.formats.sizes import bytes_of

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16}
ROUNDS = 15


def timed_load(folder, checked):
    """Seconds by the wall clock, and of all threads' CPU time."""
    unchecked = mock.patch.object(checksums, "matches", lambda data, checksum: True)
    with contextlib.nullcontext() if checked else unchecked:
        wall, cpu = time.perf_counter(), time.process_time()
        gw.load(folder)
        return time.perf_counter() - wall, time.process_time() - cpu


if __name__ == "__main__":
    model = gw.from_config(gw.models.PRESETS["tiny-llama"] | SIZES, dtype="bfloat16")
    with tempfile.TemporaryDirectory() as folder:
        gw.save(folder, model)
        gw.load(folder)
        rounds = [(timed_load(folder, True), timed_load(folder, False)) for _ in range(ROUNDS)]
    print(f"{bytes_of(model) / 1e6:.0f} MB; load average {os.getloadavg()[0]:.1f}")
    for index, clock in enumerate(["Wall", "CPU"]):
        checked, unchecked = (min(r[n][index] for r in rounds) for n in range(2))
        share = 1 - unchecked / checked
        print(
            f"{clock}: {checked:.3f} s, and {unchecked:.3f} s unchecked; the share is {share:.0%}"
        )
