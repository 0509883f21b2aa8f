"""`gatework.json`, which describes a checkpoint and names the folder that holds its data.

Every later release must read what this one writes. So a change to what an entry means, to a
weight's path or to the order of its rows needs a new VERSION, and a reader for the old one.
"""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from gatework.checkpoints.files import check_inside, read_json
from gatework.formats import Precision

NAME, LOCK = "gatework.json", "gatework.lock"
DATA = re.compile(r"gatework-[0-9a-f]{16}")
VERSION = 1


@dataclasses.dataclass(frozen=True)
class Manifest:
    """
    Attributes:
        data: the name of the folder that holds `weights/N` and `tokenizer`.
        files: the size of each file in that folder.
        stand_ins: for a linear layer's path, the module that takes its place.
        weights: for each N, the format of each part of each weight there.
    """

    config: dict[str, Any]
    generation_config: dict[str, Any]
    precision: dict[str, Any]
    stand_ins: dict[str, Any]
    data: str
    files: dict[str, int]
    weights: list[dict[str, list[str]]]

    def write(self, path: Path) -> None:
        entries = {"format": "gatework", "version": VERSION, **vars(self)}
        path.write_text(json.dumps(entries, indent=1) + "\n")

    @staticmethod
    def read(path: Path) -> "Manifest":
        entries = read_json(path)
        version = entries.get("version")
        if entries.get("format") != "gatework" or type(version) is not int or version < 1:
            raise ValueError(f"{path} is not the manifest of a gatework checkpoint.")
        if version > VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this gatework reads up to {VERSION}. "
                "Upgrade gatework."
            )
        for field in dataclasses.fields(Manifest):
            kind: Any = getattr(field.type, "__origin__", field.type)
            if not isinstance(entries.get(field.name), kind):
                raise ValueError(f"{path} is damaged: {field.name} must be a {kind.__name__}.")
        for name in entries["data"], *entries["files"]:
            check_inside(name, path)
        return Manifest(*(entries[field.name] for field in dataclasses.fields(Manifest)))


def precision_entries(precision: Precision) -> dict[str, Any]:
    def named(format: Any) -> Any:
        if isinstance(format, tuple | list):
            return list(map(int, format))
        return format if format is None or isinstance(format, str) else np.dtype(format).name

    return {
        "rounding": precision.rounding,
        **{name: named(getattr(precision, name)) for name in ("state", "kv_cache", "router")},
        "sites": [[glob, named(format)] for glob, format in precision.sites.items()],  # in order
    }


def precision_from(entries: dict[str, Any]) -> Precision:
    def paired(format: Any) -> Any:
        return tuple(format) if isinstance(format, list) else format

    fields: dict[str, Any] = {name: paired(value) for name, value in entries.items()}
    fields["sites"] = {glob: paired(format) for glob, format in entries["sites"]}
    return Precision(**fields)
