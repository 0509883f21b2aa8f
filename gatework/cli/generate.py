"""`gatework generate`."""

import dataclasses
from typing import Annotated, Any

import numpy as np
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
    min_new_tokens: Annotated[int | None, typer.Option(min=0)] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="0 keeps every token.")] = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Ends the text. May repeat.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="1 changes nothing.")] = None,
    presence_penalty: Annotated[float | None, typer.Option(help="0 changes nothing.")] = None,
    frequency_penalty: Annotated[float | None, typer.Option(help="0 changes nothing.")] = None,
    logit_bias: Annotated[
        list[str] | None, typer.Option(metavar="ID=BIAS", help="May repeat.")
    ] = None,
    suppress_tokens: Annotated[
        list[int] | None, typer.Option(metavar="ID", help="May repeat.")
    ] = None,
    special_tokens: Annotated[
        bool, typer.Option("--special-tokens", help="Keep them in the text.")
    ] = False,
    logprobs: Annotated[
        int | None, typer.Option(min=0, help="With --json: so many top tokens.")
    ] = None,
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
    if logprobs is not None and not json:
        raise ValueError("--logprobs needs --json, since plain output is only the text.")
    biases = dict(map(_bias, logit_bias)) if logit_bias else None
    prompt = text_of(prompt, file)
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": prompt})
    loading: dict[str, Any] = {"dtype": dtype, "quantize": quantize, "backend": backend}
    loaded, tokenizer = gw.load(model, revision=revision, **loading)
    if tokenizer is None:
        raise ValueError(f"{model} has no tokenizer; pass ids to gatework.generate.")
    decoding = TextDecoding(
        "generate",
        loaded,
        tokenizer,
        [prompt if raw else messages],
        stop or None,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        min_new_tokens=min_new_tokens,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        logit_bias=biases,
        suppress_tokens=suppress_tokens or None,
        special_tokens=special_tokens,
        logprobs=logprobs,
    )
    for _, text in decoding:
        if not json:
            show(text, end="")
    [result] = decoding.results()
    if json:
        print_json(_entries(result))
    else:
        show("")
        say(_speed(result))


def _bias(entry: str) -> tuple[int, float]:
    token, _, bias = entry.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ValueError(
            f"--logit-bias {entry} must be an id and a number, as in 42=-1.5."
        ) from None


def _entries(result: "gw.Generation") -> dict[str, Any]:
    entries = dataclasses.asdict(result)
    for name in "logprobs", "top_tokens", "top_logprobs":
        if (scores := entries.pop(name)) is not None:  # JSON has no -inf, so that is null
            entries[name] = np.ma.masked_invalid(scores).tolist()
    return entries


def _speed(result: "gw.Generation") -> str:
    parts = [f"{result.prompt_tokens} prompt tokens", f"{len(result.tokens)} new"]
    if result.first_token_seconds is not None:
        parts.append(f"the first after {result.first_token_seconds:.1f} s")
    if result.tokens_per_second is not None:
        parts.append(f"then {result.tokens_per_second:.1f} tokens/s")
    return ", ".join(parts)
