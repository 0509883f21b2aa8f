"""Replaces the files of a checkpoint whose names another tool has fixed.

A save fills a hidden draft inside the folder, and then renames. If one file differs, that is one
rename. Otherwise the config leaves first and arrives last, so the folder never opens as a mixture
of two checkpoints. The folder itself stays, since it may be a mount point or hold a `.git`.
"""

import contextlib
import errno
import filecmp
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from gatework.atomic import Location, expanded, flush_folder

_LOCK, _DRAFT = ".gatework.lock", ".gatework-draft-"
# Beside hidden files, what a system puts in a folder that its user thinks is empty.
_CLUTTER = "thumbs.db", "desktop.ini", "lost+found", "icon\r"


class Kind(NamedTuple):
    """
    Attributes:
        name: for errors, such as "an adapter".
        config: the file that no tool opens the folder without.
        owns: whether any other file is the checkpoint's, by its path in the folder.
    """

    name: str
    config: str
    owns: Callable[[str], bool]


@contextlib.contextmanager
def replacing(path: Location, kind: Kind) -> Iterator[Path]:
    """Gives an empty folder. Its files take the place of all the earlier checkpoint's."""
    folder = expanded(path).resolve()
    check_replaceable(folder, kind)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / _LOCK):
            draft = folder / f"{_DRAFT}{secrets.token_hex(8)}"
            new, old = draft / "new", draft / "old"
            try:
                new.mkdir(parents=True)
                yield new
                for each in new.rglob("*"):
                    flush(each)
                old.mkdir()
                _rename_all(_moves(folder, new, old, kind))
            finally:
                if not any(old.glob("*")) or (folder / kind.config).exists():  # or it is the last
                    shutil.rmtree(draft, ignore_errors=True)
            flush_folder(folder)
            for killed in folder.glob(f"{_DRAFT}*"):
                shutil.rmtree(killed, ignore_errors=True)
    except OSError as error:
        raise OSError(
            error.errno or errno.EIO,
            f"save: could not write {path} ({error.strerror or error}). Any earlier checkpoint "
            "there is whole. Check that the disk has room for both.",
        ) from error


def check_replaceable(folder: Path, kind: Kind) -> None:
    """A config alone, or a tokenizer alone, may be anyone's."""
    if not folder.exists():
        return
    fault = "is a file"
    if folder.is_dir():
        names = list(_files(folder))
        foreign = next((n for n in names if n != kind.config and not kind.owns(n)), None)
        whole = kind.config in names and any(name.endswith(".safetensors") for name in names)
        if not foreign and (not names or whole or any(folder.glob(f"{_DRAFT}*"))):
            return
        fault = f"holds {foreign or names[0]}"
    raise FileExistsError(
        f"save: {folder} {fault}, and is not just {kind.name}, so it is left as it is. Name a new "
        "or empty folder."
    )


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def flush(path: Path) -> None:
    if path.is_dir():
        flush_folder(path)
        return
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def _files(folder: Path) -> Iterator[str]:
    """A folder inside stands for its files, if it has any."""
    for path in _entries(folder):
        inside = _entries(path) if path.is_dir() else []
        yield from (each.relative_to(folder).as_posix() for each in inside or [path])


def _moves(folder: Path, new: Path, old: Path, kind: Kind) -> list[tuple[Path, Path]]:
    earlier, later = (
        [name for name in _files(each) if name == kind.config or kind.owns(name)]
        for each in (folder, new)
    )
    if earlier == later:
        changed = [name for name in later if not filecmp.cmp(folder / name, new / name, False)]
        if len(changed) == 1:
            return [(new / name, folder / name) for name in changed]

    def config_last(names: list[str]) -> list[str]:
        return sorted({name.partition("/")[0] for name in names}, key=kind.config.__eq__)

    leaving = [(folder / name, old / name) for name in reversed(config_last(earlier))]
    return leaving + [(new / name, folder / name) for name in config_last(later)]


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undoing:
        for source, target in moves:
            source.replace(target)
            undoing.callback(target.replace, source)
        undoing.pop_all()
