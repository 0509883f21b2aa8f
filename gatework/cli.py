"""The `gatework` command."""

from typing import Annotated, Any

import typer

import gatework as gw
from gatework.generation.text import TextDecoding

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Runs hybrid language models in JAX."""


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face Hub id, or a folder.")],
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_new_tokens: int | None = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="Ends the text. May repeat.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")] = None,
    backend: Annotated[str, typer.Option(help="auto, xla or gpu.")] = "auto",
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
) -> None:
    """Writes the answer to stdout, and progress and speed to stderr.

    Sampling defaults come from the model's generation_config.json.
    """
    if raw and system is not None:
        raise typer.BadParameter(
            "it needs the chat template, which --raw skips.", param_hint="--system"
        )
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": prompt})
    loading: dict[str, Any] = {"dtype": dtype, "backend": backend, "revision": revision}
    try:
        decoding = TextDecoding(
            "generate",
            *gw.load(model, **loading),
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
            print(text, end="", flush=True)
    except BrokenPipeError:
        raise  # typer ends quietly on this
    except (OSError, ValueError, TypeError, FloatingPointError, NotImplementedError) as error:
        typer.echo(f"gatework: {error}", err=True)
        raise typer.Exit(1) from None
    print()
    typer.echo(_speed(decoding.results()[0]), err=True)


def _speed(result: gw.Generation) -> str:
    parts = [f"{result.prompt_tokens} prompt tokens", f"{len(result.tokens)} new"]
    if result.first_token_seconds is not None:
        parts.append(f"the first after {result.first_token_seconds:.1f} s")
    if result.tokens_per_second is not None:
        parts.append(f"then {result.tokens_per_second:.1f} tokens/s")
    return ", ".join(parts)
