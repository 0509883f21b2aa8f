"""`gatework.json`, which describes a checkpoint and names the folder that holds its data.

Every later release must read what this one writes. So a change to what an entry means, to a
weight's path or to the order of its rows needs a new VERSION, and a reader for the old one.
"""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from gatework.checkpoints.files import check_inside, damaged
from gatework.checkpoints.native import checksums
from gatework.formats import Precision, Scaled
from gatework.formats.vocabulary import is_function

NAME, LOCK = "gatework.json", "gatework.lock"
DATA = re.compile(r"gatework-[0-9a-f]{16}")
VERSION = 2


@dataclasses.dataclass(frozen=True)
class Manifest:
    """
    Attributes:
        data: the name of the folder that holds `weights` and `tokenizer`.
        files: the size of each file in that folder.
        checksums: for each file, one checksum; for weights, the header's and then each array's.
        stand_ins: for a linear layer's path, the module that takes its place.
        adapters: the rank, alpha and dropout of each adapter from `gw.lora`.
        weights: for each batch in `weights`, the format of each part of each weight there.
    """

    version: int
    config: dict[str, Any]
    generation_config: dict[str, Any]
    precision: dict[str, Any]
    stand_ins: dict[str, Any]
    adapters: dict[str, Any]
    data: str
    files: dict[str, int]
    weights: list[dict[str, list[str]]]
    checksums: dict[str, list[int]]

    def write(self, path: Path) -> None:
        entries = {"format": "gatework", **vars(self)}
        entries["checksum"] = checksums.of_json(entries)
        path.write_text(json.dumps(entries, indent=1) + "\n")

    @staticmethod
    def read(path: Path) -> "Manifest":
        entries: dict[str, Any] = {"checksums": {}, "adapters": {}, **_checked_entries(path)}
        for field in dataclasses.fields(Manifest):
            kind: Any = getattr(field.type, "__origin__", field.type)
            if not isinstance(entries.get(field.name), kind):
                raise ValueError(f"{path} is damaged: {field.name} must be a {kind.__name__}.")
        manifest = Manifest(*(entries[field.name] for field in dataclasses.fields(Manifest)))
        for name in manifest.data, *manifest.files:
            check_inside(name, path)
        for name, size in manifest.files.items():
            summed = manifest.version == 1 or isinstance(manifest.checksums.get(name), list)
            if type(size) is not int or not summed:
                raise ValueError(f"{path} is damaged: {name} lacks its size or its checksums.")
        return manifest


def _checked_entries(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is damaged: it is not valid JSON ({error})") from None
    ours = isinstance(entries, dict) and entries.get("format") == "gatework"
    if not ours or type(version := entries.get("version")) is not int or version < 1:
        raise ValueError(f"{path} is damaged, or is not the manifest of a gatework checkpoint.")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this gatework reads up to {VERSION}. "
            "Upgrade gatework. If no release wrote that version, the file is damaged."
        )
    checksum = entries.pop("checksum", None)
    if (version > 1 or checksum is not None) and checksum != checksums.of_json(entries):
        raise ValueError(
            f"{path} is damaged, or was edited: it differs from what was saved. Copy it again. "
            "To change a setting, load the model, change it and save it."
        )
    return entries


_FORMATS, _BY_GLOB = ("state", "kv_cache", "router"), ("sites", "weights")


def precision_entries(precision: Precision) -> dict[str, Any]:
    def named(field: str, format: Any) -> Any:
        if is_function(format):
            raise TypeError(
                f"save: precision.{field} has the function {format!r} as a format, and a file "
                "holds no code. Save gw.replace(model, precision=gw.Precision()), and pass the "
                "policy to load."
            )
        return dataclasses.asdict(format) if isinstance(format, Scaled) else format

    entries = vars(precision) | {name: named(name, getattr(precision, name)) for name in _FORMATS}
    for name in _BY_GLOB:  # as lists, which keep their order
        entries[name] = [[glob, named(name, format)] for glob, format in entries[name].items()]
    if pair := precision.accumulator:
        entries["accumulator"] = named("accumulator", pair[0]), pair[1]
    if not precision.invariant:  # earlier releases then open the file too
        del entries["invariant"]
    return json.loads(json.dumps(entries))


def precision_from(entries: dict[str, Any]) -> Precision:
    def format_of(entry: Any) -> Any:
        return Scaled(**entry) if isinstance(entry, dict) else entry

    fields = entries | {name: format_of(entries[name]) for name in _FORMATS}
    for name in _BY_GLOB:
        fields[name] = {glob: format_of(entry) for glob, entry in entries.get(name, [])}
    if pair := entries.get("accumulator"):
        fields["accumulator"] = format_of(pair[0]), pair[1]
    return Precision(**fields)
