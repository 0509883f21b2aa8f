"""Results go to stdout. Everything else goes to stderr, and never as a traceback."""

import functools
import io
import json
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

_USERS_ERRORS = OSError, ValueError, TypeError, MemoryError, FloatingPointError, NotImplementedError
# A terminal obeys these, and a checkpoint's author chooses what its names and answers hold.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(message: object) -> None:
    typer.echo(_escaped(str(message)), err=True)


def show(result: object, end: str = "\n") -> None:
    """A pipe or a file gets the exact text."""
    print(_escaped(str(result)) if sys.stdout.isatty() else result, end=end, flush=True)


def print_json(result: Any) -> None:
    print(_escaped(json.dumps(result, ensure_ascii=False, allow_nan=False)), flush=True)


def _escaped(text: str) -> str:
    """In JSON's notation, so that JSON keeps its meaning."""
    return _CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", text)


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
