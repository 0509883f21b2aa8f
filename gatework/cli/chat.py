"""`gatework chat`."""

import sys
from typing import Any

import gatework as gw
from gatework.cli.arguments import Model, line_of
from gatework.cli.generate import show_as_it_comes
from gatework.cli.options import Loader, System, keywords, loader, taking
from gatework.cli.output import say

_CLEAR = "/clear"


@taking(load=loader, options=keywords)
def chat(*, model: Model, system: System = None, options: dict[str, Any], load: Loader) -> None:
    """Answers each line of stdin, with the earlier turns as its history.

    /clear forgets them. Ctrl-D ends the chat.
    """
    from gatework.generation.text import TextDecoding  # here, so that --help needs no JAX

    options = options | load(model) | {"cache": gw.PromptCache()}
    history = opening = [] if system is None else [{"role": "system", "content": system}]
    while (line := _asked()) is not None:
        if line.strip() == _CLEAR:
            history = opening
        elif line.strip():
            messages = [*history, {"role": "user", "content": line}]
            try:
                decoding = TextDecoding("chat", prompts=[messages], **options)
                answer = show_as_it_comes(decoding).text or ""
            except (ValueError, MemoryError) as error:
                if history is opening or not sys.stdin.isatty():
                    raise
                say(f"gatework: {error} The chat is as it was; {_CLEAR} forgets it.")
            else:
                history = [*messages, {"role": "assistant", "content": answer}]


def _asked() -> str | None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return line_of(data) if (data := sys.stdin.buffer.readline()) else None
