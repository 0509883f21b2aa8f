"""`gatework generate`."""

import dataclasses
from typing import Annotated, Any

import numpy as np
import typer

import gatework as gw
from gatework.cli import records
from gatework.cli.arguments import File, Json, Model, text_of
from gatework.cli.options import Loader, System, keywords, loader, taking
from gatework.cli.output import print_json, say, show


@taking(load=loader, options=keywords)
def generate(
    *,
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="What to ask. Default: stdin.")] = None,
    file: File = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    system: System = None,
    options: dict[str, Any],
    logprobs: Annotated[
        int | None, typer.Option(min=0, help="With JSON: so many top tokens.")
    ] = None,
    n: Annotated[int, typer.Option("-n", min=1, help="With JSON: samples for a prompt.")] = 1,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most rows in flight.")] = None,
    load: Loader,
    json: Json = False,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="JSON Lines: a prompt a line in, a result a line out.")
    ] = False,
) -> None:
    """Writes the answer to stdout, and progress and speed to stderr.

    Sampling defaults come from the model's generation_config.json.
    """
    from gatework.generation.text import TextDecoding  # here, so that --help needs no JAX

    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw skips. Pass one.")
    if (logprobs is not None or n > 1) and not (json or jsonl):
        flag = "-n" if n > 1 else "--logprobs"
        raise ValueError(f"{flag} needs --json, since plain output is only the text.")
    text = text_of(prompt, file)
    lines = records.read(text, file) if jsonl else [records.Record(text, {}, {}, "")]
    prompts = [_prompt(line.prompt, raw, system) for line in lines]
    options = records.with_their_options(options, lines) | {"batch_size": batch_size}
    options |= {"n": n if n > 1 else None, "logprobs": logprobs}
    decoding = TextDecoding("generate", prompts=prompts, **load(model), **options)
    if json or jsonl:
        for sample, result in enumerate(decoding.in_order()):
            print_json(lines[sample // n].labels | _entries(result))
    else:
        show_as_it_comes(decoding)


def show_as_it_comes(decoding: Any) -> "gw.Generation":
    for _, text in decoding:
        show(text, end="")
    [result] = decoding.results()
    show("")
    say(_speed(result))
    return result


def _prompt(prompt: Any, raw: bool, system: str | None) -> Any:
    if isinstance(prompt, str) and not raw:
        prompt = [{"role": "user", "content": prompt}]
    if system is None:
        return prompt
    if not isinstance(prompt[0], dict) or prompt[0].get("role") == "system":
        raise ValueError("--system does not go with ids, or a chat that has a system message.")
    return [{"role": "system", "content": system}, *prompt]


def _entries(result: "gw.Generation") -> dict[str, Any]:
    entries = dataclasses.asdict(result)
    for name in "logprobs", "top_tokens", "top_logprobs":
        if (scores := entries.pop(name)) is not None:  # JSON has no -inf, so that is null
            entries[name] = np.ma.masked_invalid(scores).tolist()
    return entries


def _speed(result: "gw.Generation") -> str:
    parts = [f"{result.prompt_tokens} prompt tokens", f"{len(result.tokens)} new"]
    if result.cached_tokens:
        parts[0] += f" ({result.cached_tokens} cached)"
    if result.first_token_seconds is not None:
        parts.append(f"the first after {result.first_token_seconds:.1f} s")
    if result.tokens_per_second is not None:
        parts.append(f"then {result.tokens_per_second:.1f} tokens/s")
    if result.accepted_share is not None:
        parts.append(f"{result.accepted_share:.0%} of {result.drafted_tokens} drafted accepted")
    return ", ".join(parts)
