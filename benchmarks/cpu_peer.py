"""llama.cpp's decoding speed on the work of `benchmarks.cpu`, with `llama-bench` on the PATH.

python -m benchmarks.cpu_peer model-bf16.gguf model-Q8_0.gguf
"""

import argparse
import json
import subprocess

from benchmarks import wall
from benchmarks.cpu import DECODED

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="from convert_hf_to_gguf.py and llama-quantize")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    options = f"-t {arguments.threads} -p 0 -n {DECODED} -d {wall.SHORT} -r 3 -o json".split()
    for file in arguments.files:
        (report,) = json.loads(subprocess.check_output(["llama-bench", "-m", file, *options]))
        print(f"{file}: {max(report['samples_ts']):.1f} tokens/s", flush=True)
