"""The names of a model's sites."""

import fnmatch
import re
from typing import Any

from gatework.layers.run import site_names


def matching(op: str, model: Any, glob: str) -> tuple[str, ...]:
    names = site_names(model)
    if not (matched := fnmatch.filter(names, glob)):
        raise ValueError(f"{op}: {glob!r} matches no site. They are {', '.join(names)}.")
    return tuple(matched)


def in_any_layer(site: str) -> str:
    return re.sub(r"^layers\.\d+", "layers.N", site)


def alike(model: Any, site: str) -> tuple[str, ...]:
    """The site, and those of the same name and shape in the other layers."""
    return tuple(name for name in site_names(model) if in_any_layer(name) == in_any_layer(site))
