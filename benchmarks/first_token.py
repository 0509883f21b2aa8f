"""The seconds from starting the README's first command to its first token, with no disk cache.

python -m benchmarks.first_token [OTHER_CHECKOUT ...]
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"
RUNS = 9  # on a shared machine, one run may be a third off


def timed(checkout):
    """Also gives the tokens a second after the first."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONPATH": checkout}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each run would compile our source
    command = [sys.executable, "-m", "gatework", *COMMAND, "--max-new-tokens", "100"]
    with tempfile.TemporaryFile("w+") as said:
        start = time.perf_counter()
        options = {"cwd": checkout, "env": environment, "stdout": subprocess.PIPE, "stderr": said}
        with subprocess.Popen(command, **options) as process:
            process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        said.seek(0)
        return seconds, float(re.search(r"([\d.]+) tokens/s", said.read())[1])


def main():
    checkouts = [str(Path(path).resolve()) for path in (Path(__file__).parents[1], *sys.argv[1:])]
    # They take turns. The first round fills Python's own caches.
    runs = [[timed(checkout) for checkout in checkouts] for _ in range(RUNS + 1)][1:]
    for checkout, own in zip(checkouts, zip(*runs, strict=True), strict=True):
        seconds, rate = map(statistics.median, zip(*own, strict=True))
        print(f"{checkout}: the first token after {seconds:.1f} s, then {rate:.1f} a second")


if __name__ == "__main__":
    main()
