"""Keeps compiled programs on disk between processes."""

import functools
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


@functools.cache
def enable() -> None:
    """Points JAX's compilation cache at our folder, unless the user has set it up or off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    compilation_cache.set_cache_dir(str(home / "gatework" / "programs"))
    compilation_cache.reset_cache()  # JAX has already noted, at its first compile, that it had none
