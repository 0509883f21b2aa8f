"""Results go to stdout. Everything else goes to stderr, and never as a traceback."""

import functools
import io
import json
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

_USERS_ERRORS = OSError, ValueError, TypeError, MemoryError, FloatingPointError, NotImplementedError


def say(message: object) -> None:
    typer.echo(message, err=True)


def print_json(result: Any) -> None:
    print(json.dumps(result, ensure_ascii=False, allow_nan=False), flush=True)


def plainly(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: say(f"gatework: {message}")
                command(**arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            raise  # typer ends quietly on this
        except _USERS_ERRORS as error:
            say(f"gatework: {error}")
            raise typer.Exit(1) from None

    return run
