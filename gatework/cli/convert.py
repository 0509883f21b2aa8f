"""`gatework convert`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import gatework as gw
from gatework.cli.arguments import Dtype, Model, Quantize, Revision, text_of
from gatework.cli.output import say

_FORMATS = "gatework", "safetensors", "mlx", "gguf"


def convert(
    model: Model,
    folder: Annotated[
        Path, typer.Argument(help="A new or empty folder, or an earlier checkpoint. GGUF: a file.")
    ],
    format: Annotated[
        str, typer.Option(help="gatework, safetensors (for transformers), mlx or gguf.")
    ] = "gatework",
    quantize: Quantize = None,
    calibration: Annotated[
        str | None,
        typer.Option(help="A UTF-8 file to quantize by, or self for text that the model samples."),
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="nearest, gptq (the default with --calibration) or distill.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(min=2, help="How many to sample, or to use of the file.")
    ] = None,
    dequantize: Annotated[
        bool, typer.Option("--dequantize", help="Unpack weights that the format cannot hold.")
    ] = False,
    adapter: Annotated[
        str | None, typer.Option(help="A LoRA adapter from PEFT or mlx-lm, to merge in first.")
    ] = None,
    dtype: Dtype = None,
    revision: Revision = None,
) -> None:
    """Saves a model, with its tokenizer, for gatework, transformers, mlx-lm or llama.cpp."""
    from gatework.checkpoints import saving  # here, so that --help needs no JAX
    from gatework.checkpoints.safetensors.compressed import packable
    from gatework.layers.summary import headline
    from gatework.ops import checks

    # Before minutes of loading.
    checks.one_of("convert", "format", format, _FORMATS)
    saving.check_destination(folder, format)
    _check_quantizing(quantize, calibration, method, calibration_tokens)
    text = None
    if calibration is not None and calibration != "self":
        text = text_of(None, Path(calibration).expanduser())

    partly = format == "safetensors" and not dequantize
    later = quantize if calibration is not None or adapter is not None or partly else None
    as_read = None if later else quantize  # which never holds the dense model
    loaded, tokenizer = gw.load(
        model, dtype=dtype, quantize=as_read, revision=revision, adapter=adapter
    )
    if adapter is not None:
        loaded = gw.lora.merge(loaded)
    if later:
        formats = dict.fromkeys(packable(loaded), later) if partly else later
        if partly:
            say("transformers packs no embeddings, routers or experts, so they stay as they are.")
        options: dict[str, Any] = {"method": method}
        if calibration is not None:
            if format != "gatework":
                with warnings.catch_warnings(action="ignore"):  # they come again below
                    saving.check_holds(gw.quantize(loaded, formats), tokenizer, format, dequantize)
            options |= _calibration(text, tokenizer, calibration_tokens)
        loaded = gw.quantize(loaded, formats, **options)
    gw.save(folder, loaded, tokenizer, format=format, dequantize=dequantize)
    say(f"Saved to {folder}. {headline(loaded)}")


def _check_quantizing(
    format: str | None, calibration: str | None, method: str | None, tokens: int | None
) -> None:
    from gatework.formats.schemes import scheme
    from gatework.ops import checks
    from gatework.quantizing.quantize import METHODS

    if format is not None:
        scheme(format)
    elif (calibration, method) != (None, None):
        given = "--calibration" if method is None else "--method"
        raise ValueError(f"{given} needs --quantize, with a format such as q4_1 or affine4.")
    if method is not None:
        checks.one_of("convert", "method", method, METHODS)
    if calibration is None and (tokens or method not in (None, "nearest")):
        given = "--calibration-tokens" if tokens else f"--method {method}"
        raise ValueError(f"{given} needs --calibration: a text file, or self.")
    if calibration is not None and method == "nearest":
        raise ValueError("--method nearest uses no --calibration; leave one of them out.")


def _calibration(text: str | None, tokenizer: Any, tokens: int | None) -> dict[str, Any]:
    """The arguments of `quantize`. With no text, the model samples it."""
    if text is None:
        say(f"Calibrating on {f'{tokens} tokens' if tokens else 'text'} that the model samples.")
        return {"calibration": "self", "calibration_tokens": tokens}
    if tokenizer is None:
        raise ValueError("the model has no tokenizer to read the file. Pass --calibration self.")
    ids = tokenizer.encode(text, verbose=False)
    say(f"Calibrating on {len(ids[:tokens])} tokens, of the file's {len(ids)}.")
    return {"calibration": [ids[:tokens]]}
