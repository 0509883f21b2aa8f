"""mlx-lm's GPTQ at 4 bits. `benchmarks.calibration mlx` runs it, in a Python that has mlx-lm.

python benchmarks/calibration_peer.py MODEL_FOLDER ROWS.npy OUTPUT_FOLDER
"""

import sys

import mlx.core as mx
from mlx_lm.quant.gptq import gptq_quantize
from mlx_lm.utils import load, save

if __name__ == "__main__":
    source, rows, output = sys.argv[1:]
    model, tokenizer, config = load(source, return_config=True)
    model.set_dtype(mx.float32)  # on a CPU, MLX has no fast product in bfloat16
    # Its default keeps a tied head in 6 bits, which makes a larger model.
    model, config["quantization"] = gptq_quantize(model, mx.load(rows), 4, 64, 4, 64)
    model.set_dtype(mx.bfloat16)
    save(output, source, model, tokenizer, config)
