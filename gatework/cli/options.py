"""The flags that `generate` and `chat` share, each set declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

import gatework as gw
from gatework.cli.arguments import Dtype, Quantize, Revision

type Command = Callable[..., None]
type Loader = Callable[[str], dict[str, Any]]  # gives keywords of generation

System = Annotated[str | None, typer.Option(help="A system message.")]


def taking(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Each named parameter of a command becomes the flags of a function, and gets its result."""

    def decorate(command: Command) -> Command:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            for name, group in groups.items():
                arguments[name] = group(**{flag: arguments.pop(flag) for flag in flags[name]})
            command(**arguments)

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for parameter in (flags[name].values() if name in flags else [own])
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def loader(
    dtype: Dtype = None,
    quantize: Quantize = None,
    backend: Annotated[str, typer.Option(help="auto, xla, gpu or tpu.")] = "auto",
    revision: Revision = None,
    adapter: Annotated[
        str | None, typer.Option(help="A LoRA adapter from PEFT or mlx-lm: a folder or Hub id.")
    ] = None,
    draft: Annotated[
        str | None, typer.Option(help="lookup, or a smaller model with the same tokens.")
    ] = None,
) -> Loader:
    """Loading is slow, so a command calls this once it has checked its input."""
    options: dict[str, Any] = {"dtype": dtype, "quantize": quantize, "backend": backend}

    def load(model: str) -> dict[str, Any]:
        loaded, tokenizer = gw.load(model, revision=revision, adapter=adapter, **options)
        if tokenizer is None:
            raise ValueError(f"{model} has no tokenizer; pass ids to gatework.generate.")
        proposer = draft if draft in (None, "lookup") else gw.load(draft, **options)[0]
        return {"model": loaded, "tokenizer": tokenizer, "draft": proposer}

    return load


def keywords(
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
    draft_tokens: Annotated[
        int | None, typer.Option(min=1, help="That --draft proposes at a time. Default: 4.")
    ] = None,
    special_tokens: Annotated[
        bool, typer.Option("--special-tokens", help="Keep them in the text.")
    ] = False,
) -> dict[str, Any]:
    """Those of `gatework.generate`."""
    return locals() | {"logit_bias": dict(map(_bias, logit_bias)) if logit_bias else None}


def _bias(entry: str) -> tuple[int, float]:
    token, _, bias = entry.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ValueError(
            f"--logit-bias {entry} must be an id and a number, as in 42=-1.5."
        ) from None
