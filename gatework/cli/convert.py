"""`gatework convert`."""

from pathlib import Path
from typing import Annotated

import typer

import gatework as gw
from gatework.cli.arguments import Dtype, Model, Quantize, Revision
from gatework.cli.output import say


def convert(
    model: Model,
    folder: Annotated[
        Path, typer.Argument(help="A new or empty folder, or an earlier checkpoint. GGUF: a file.")
    ],
    format: Annotated[
        str, typer.Option(help="gatework, safetensors (for transformers), mlx or gguf.")
    ] = "gatework",
    quantize: Quantize = None,
    dequantize: Annotated[
        bool, typer.Option("--dequantize", help="Unpack weights that the format cannot hold.")
    ] = False,
    dtype: Dtype = None,
    revision: Revision = None,
) -> None:
    """Saves a model, with its tokenizer, for gatework, transformers, mlx-lm or llama.cpp."""
    from gatework.checkpoints.saving import check_destination  # here, so that --help needs no JAX
    from gatework.layers.summary import headline

    check_destination(folder, format)  # before minutes of loading
    loaded, tokenizer = gw.load(model, dtype=dtype, quantize=quantize, revision=revision)
    gw.save(folder, loaded, tokenizer, format=format, dequantize=dequantize)
    say(f"Saved to {folder}. {headline(loaded)}")
