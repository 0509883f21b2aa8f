"""Replaces a folder's checkpoint in one step.

A save fills a new data folder, and then moves its manifest over the old one. Until that rename
the earlier checkpoint is untouched, and after it the new one is whole.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from gatework.checkpoints.native.manifest import DATA, LOCK, NAME, Manifest


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty data folder, in which the caller leaves the manifest too."""
    check_ours(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / LOCK):  # or one save would sweep away another's data
        _sweep(folder)
        try:
            data = folder / f"gatework-{secrets.token_hex(8)}"
            data.mkdir()
            yield data
            for path in *data.rglob("*"), data, folder:
                _flush(path)
            (data / NAME).replace(folder / NAME)
            _flush(folder)
        finally:
            _sweep(folder)


def check_ours(folder: Path) -> None:
    if not folder.exists():
        return
    if folder.is_dir() and (folder / NAME).exists():
        try:
            Manifest.read(folder / NAME)
        except ValueError as error:
            raise FileExistsError(f"save: {folder} is left as it is, because {error}") from None
    elif not folder.is_dir() or not all(
        path.name in (LOCK, NAME) or DATA.fullmatch(path.name) for path in folder.iterdir()
    ):
        raise FileExistsError(
            f"save: {folder} exists and is not a gatework checkpoint, so it is left as it is. "
            "Name a new or empty folder."
        )


def _sweep(folder: Path) -> None:
    """Removes the data that the manifest does not name: replaced, or from a save that failed."""
    current = Manifest.read(folder / NAME).data if (folder / NAME).exists() else None
    for path in folder.iterdir():
        if DATA.fullmatch(path.name) and path.name != current:
            shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    if path.is_file() or os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
