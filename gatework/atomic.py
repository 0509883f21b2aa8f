"""Writes a file so that a reader, a kill or a full disk finds the earlier one or the new one."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

type Location = str | os.PathLike[str]


def expanded(path: Location) -> Path:
    """A leading `~` or `~user` is that home. Any other, as in `~draft` or `./~`, is a name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's method raises for `~draft`


@contextlib.contextmanager
def writing(path: Location) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` if the block ends without an error.

    As with `open`, a link is followed, and an earlier file keeps its permissions.
    """
    target = expanded(path)
    if target.exists() and not target.is_file():  # a pipe or a device must stay what it is
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()
    draft = target.with_name(f".gatework-{secrets.token_hex(8)}")  # the target's may be too long
    try:
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        reason = f"Could not write {path} ({error.strerror or error}). Any earlier file is whole."
        raise (OSError(error.errno, reason) if error.errno else OSError(reason)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    flush_folder(target.parent)


def flush_folder(folder: Path) -> None:
    """Makes the folder's list of names survive a power cut, where the system can."""
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
