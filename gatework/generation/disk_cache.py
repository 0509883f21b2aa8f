"""Keeps compiled programs on disk between processes."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from gatework import atomic, internals

_MOST_BYTES = 2 * 2**30


@functools.cache
def enable() -> None:
    """Points JAX's compilation cache at our folder, unless the user has set it up or off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    if settings["jax_compilation_cache_max_size"] < 0:
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home.absolute() / "gatework" / "programs"
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX has already noted, at its first compile, that it had none
    most_bytes = jax.config.values["jax_compilation_cache_max_size"]
    internals.use_compilation_store(_Store(folder, most_bytes, internals.decompress_executable))


class _Store:
    """JAX's own store writes an entry in place, and never replaces one that was cut short."""

    def __init__(self, folder: Path, most_bytes: int, check: Callable[[bytes], object]) -> None:
        self._path, self._most_bytes, self._check = folder, most_bytes, check

    def get(self, key: str) -> bytes | None:
        """None for a damaged entry too, so that JAX compiles again and puts a whole one."""
        file = self._path / f"{key}-cache"
        try:
            self._check(entry := file.read_bytes())
        except Exception:  # each of JAX's compressors has its own kind
            return None
        with contextlib.suppress(OSError):  # the folder may be read-only
            os.utime(file)
        return entry

    def put(self, key: str, entry: bytes) -> None:
        if len(entry) > self._most_bytes:
            return
        self._path.mkdir(parents=True, exist_ok=True)
        self._trim_to(self._most_bytes - len(entry))
        with atomic.writing(self._path / f"{key}-cache") as file:
            file.write(entry)

    def _trim_to(self, room: int) -> None:
        """Keeps the entries that were used most recently."""
        entries = []
        for file in self._path.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process may trim too
                status = file.stat()
                entries += [(status.st_mtime_ns, status.st_size, file)] if file.is_file() else []
        for _, size, file in sorted(entries, reverse=True):
            if (room := room - size) < 0:
                file.unlink(missing_ok=True)
