"""`gatework compare`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import gatework as gw
from gatework import atomic
from gatework.cli.arguments import Dtype, File, Json, Model, Quantize, Revision, text_of
from gatework.cli.output import print_json, say, show

_SAMPLE = (
    "A lock lets a boat climb a hill. The boat enters a chamber between two gates, the lower gate "
    "closes behind it, and water runs in from the canal above until the two levels agree. Nothing "
    "is pumped: gravity does all the work, and each passage sends one chamber of water downhill. "
    "That is why the hardest part of building a canal was often finding enough water for its "
    "summit. Engineers dammed valleys, dug feeders for 20 miles or more, and built side ponds that "
    "saved half of each lockful for the next boat. In a dry summer, traffic simply had to wait."
)


def compare(
    reference: Model,
    other: Annotated[
        str | None, typer.Argument(help="The model to judge. Default: the reference, changed.")
    ] = None,
    quantize: Quantize = None,
    dtype: Dtype = None,
    reference_dtype: Annotated[str | None, typer.Option(help="Default: the checkpoint's.")] = None,
    text: Annotated[str | None, typer.Option(help="What to run both models on.")] = None,
    file: File = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="Use this much of the text.")] = 2048,
    decode: Annotated[bool, typer.Option("--decode", help="Feed one token at a time.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also write a PNG, SVG or PDF.")] = None,
    revision: Revision = None,
    json: Json = False,
) -> None:
    """Shows what a model loses against a reference, and in which layers.

    --quantize and --dtype apply to the model that is judged; --revision to the reference.
    """
    if other is None and quantize is None and dtype is None:
        raise ValueError("there is nothing to compare. Pass a second model, --quantize or --dtype.")
    picture = None if plot is None else _picture_format(plot)  # before minutes of work
    if text is None and file is None:
        say("Using a short built-in passage. Pass --file for figures that you can rely on.")
        text = _SAMPLE
    text = text_of(text, file)
    exact, tokenizer = gw.load(reference, dtype=reference_dtype, revision=revision)
    if tokenizer is None:
        raise ValueError(f"{reference} has no tokenizer; pass ids to gatework.precision.compare.")
    ids = tokenizer.encode(text, verbose=False)
    used = ids[: min(max_tokens, exact.context)]
    if other is not None:
        changed, its_tokenizer = gw.load(other, dtype=dtype, quantize=quantize)
        if its_tokenizer is None:
            say(f"{other} has no tokenizer, so its ids are taken to be those of {reference}.")
        elif difference := _other_meaning(tokenizer, its_tokenizer, used):
            raise ValueError(
                f"{reference} and {other} have different token ids ({difference}), so their "
                "logits cannot be compared. Pass two models with one vocabulary."
            )
    else:
        changed = gw.replace(exact, dtype=dtype)
        changed = changed if quantize is None else gw.quantize(changed, quantize)
    say(f"Comparing over {len(used)} of the text's {len(ids)} tokens.")
    report = gw.precision.compare(exact, changed, np.array([used]), decode=decode)
    if json:
        print_json(report.to_dict())
    else:
        show(report)
    if plot is not None:
        with atomic.writing(plot) as written:
            report.plot().savefig(written, format=picture)


def _picture_format(plot: Path) -> str:
    from matplotlib.backend_bases import FigureCanvasBase

    format = plot.suffix[1:].lower() or "png"
    if format not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {plot} is no kind of picture; end it with .png, .svg or .pdf.")
    return format


def _other_meaning(reference: Any, other: Any, used: list[int]) -> str | None:
    """Describes an id that the two read differently. A spare added token may be new or renamed."""
    ours, theirs = (
        # llama.cpp's converter writes the spaces of an added token plainly.
        {token: name.replace("▁", " ") for name, token in tokenizer.get_vocab().items()}
        for tokenizer in (reference, other)
    )
    added = reference.added_tokens_decoder.keys() & other.added_tokens_decoder.keys()
    for token in sorted((ours.keys() & theirs.keys()) - added | set(used)):
        if ours[token] != theirs.get(token):
            return f"id {token} is {ours[token]!r} in one and {theirs.get(token)!r} in the other"
    return None
