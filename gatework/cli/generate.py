"""`gatework generate`."""

import dataclasses
from typing import Annotated, Any

import typer

import gatework as gw
from gatework.cli.arguments import Dtype, File, Json, Model, Quantize, Revision, text_of
from gatework.cli.output import print_json, say, show


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="What to ask. Default: stdin.")] = None,
    file: File = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=0)] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="0 keeps every token.")] = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Ends the text. May repeat.")] = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    backend: Annotated[str, typer.Option(help="auto, xla, gpu or tpu.")] = "auto",
    revision: Revision = None,
    json: Json = False,
) -> None:
    """Writes the answer to stdout, and progress and speed to stderr.

    Sampling defaults come from the model's generation_config.json.
    """
    from gatework.generation.text import TextDecoding  # here, so that --help needs no JAX

    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw skips. Pass one.")
    prompt = text_of(prompt, file)
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": prompt})
    loading: dict[str, Any] = {"dtype": dtype, "quantize": quantize, "backend": backend}
    decoding = TextDecoding(
        "generate",
        *gw.load(model, revision=revision, **loading),
        [prompt if raw else messages],
        stop,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
    )
    for _, text in decoding:
        if not json:
            show(text, end="")
    [result] = decoding.results()
    if json:
        print_json(dataclasses.asdict(result))
    else:
        show("")
        say(_speed(result))


def _speed(result: "gw.Generation") -> str:
    parts = [f"{result.prompt_tokens} prompt tokens", f"{len(result.tokens)} new"]
    if result.first_token_seconds is not None:
        parts.append(f"the first after {result.first_token_seconds:.1f} s")
    if result.tokens_per_second is not None:
        parts.append(f"then {result.tokens_per_second:.1f} tokens/s")
    return ", ".join(parts)
