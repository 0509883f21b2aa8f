"""`gatework convert`."""

from pathlib import Path
from typing import Annotated

import typer

import gatework as gw
from gatework.cli.arguments import Dtype, Model, Quantize, Revision
from gatework.cli.output import say


def convert(
    model: Model,
    folder: Annotated[Path, typer.Argument(help="New, empty, or an earlier gatework checkpoint.")],
    quantize: Quantize = None,
    dtype: Dtype = None,
    revision: Revision = None,
) -> None:
    """Saves a model, with its tokenizer, as a gatework checkpoint."""
    from gatework.checkpoints.native.folder import check_ours  # here, so that --help needs no JAX
    from gatework.layers.summary import headline

    check_ours(folder.expanduser())  # before minutes of loading
    loaded, tokenizer = gw.load(model, dtype=dtype, quantize=quantize, revision=revision)
    gw.save(folder, loaded, tokenizer)
    say(f"Saved to {folder}. {headline(loaded)}")
