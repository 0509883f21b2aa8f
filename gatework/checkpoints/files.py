"""Errors and warnings that name a checkpoint's files, and the reading of its JSON."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

_POINTER = b"version https://git-lfs"
_CONFIG = "config: "  # how the errors of `models` start


def read_json(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not valid JSON: {error}") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return entries


def is_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_POINTER)) == _POINTER


def damaged(path: Path, fault: str) -> ValueError:
    if is_pointer(path):
        return ValueError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    return ValueError(f"{path} {fault}. If it was cut short, copy or download it again.")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, Warning):
        raise
    except Exception as error:  # Orbax and tokenizers raise bare ones
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error!s:.300}).") from error


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error about a config's entry names the file that holds it."""
    try:
        yield
    except ValueError as error:
        if not str(error).startswith(_CONFIG):
            raise
        raise ValueError(f"{path}: {str(error).removeprefix(_CONFIG)}") from None


@contextlib.contextmanager
def escaping() -> Iterator[None]:
    """Errors quote strings from files, which must not reach a terminal as control characters."""
    seen = [sys.exception()]  # an error that the caller is handling is not ours to change
    try:
        yield
    except Exception as raised:
        error: BaseException | None = raised
        while error and error not in seen:  # a traceback prints the causes too
            seen.append(error)
            error.args = tuple(_escaped(x) if isinstance(x, str) else x for x in error.args)
            error = error.__cause__ or error.__context__
        raise


def _escaped(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def warn(message: str) -> None:
    """The warning points at the caller of `load`, however deep it arose."""
    warnings.warn(_escaped(message), skip_file_prefixes=(str(Path(__file__).parent),))


def check_present(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Copy or download the checkpoint again.")


def check_inside(name: str, named_by: Path) -> None:
    path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    if path.anchor or ".." in path.parts or not path.parts:
        raise ValueError(f"{named_by} names the file {name}, which is outside its folder.")
