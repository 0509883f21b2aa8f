"""Replaces a folder's checkpoint in one step.

A save fills a new data folder, and then moves its manifest over the old one. Until that rename
the earlier checkpoint is untouched, and after it the new one is whole.
"""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from gatework.atomic import flush_folder
from gatework.checkpoints.folders import flush, is_clutter
from gatework.checkpoints.native.manifest import DATA, LOCK, NAME, Manifest


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty data folder, in which the caller leaves the manifest too."""
    check_ours(folder)
    folder.resolve().mkdir(parents=True, exist_ok=True)  # a link may lead to no folder yet
    with filelock.FileLock(folder / LOCK):  # or one save would sweep away another's data
        _sweep(folder)
        try:
            data = folder / f"gatework-{secrets.token_hex(8)}"
            data.mkdir()
            yield data
            for path in *data.rglob("*"), data, folder, folder.parent:
                flush(path)
            (data / NAME).replace(folder / NAME)
            flush_folder(folder)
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
    elif not folder.is_dir() or any(_is_foreign(path.name) for path in folder.iterdir()):
        raise FileExistsError(
            f"save: {folder} exists and is not a gatework checkpoint, so it is left as it is. "
            "Name a new or empty folder."
        )


def _is_foreign(name: str) -> bool:
    ours = name in (LOCK, NAME) or DATA.fullmatch(name)
    return not (ours or is_clutter(name))


def _sweep(folder: Path) -> None:
    """Removes the data that the manifest does not name: replaced, or from a save that failed."""
    current = Manifest.read(folder / NAME).data if (folder / NAME).exists() else None
    for path in folder.iterdir():
        if DATA.fullmatch(path.name) and path.name != current:
            shutil.rmtree(path, ignore_errors=True)
