"""CRC-32C checksums, which find accidental damage."""

import codecs
import json
from collections.abc import Buffer
from pathlib import Path
from typing import Any

import google_crc32c

_TEXT = ".json", ".jinja", ".txt"


def of_bytes(data: Buffer) -> int:
    return google_crc32c.value(data)


def matches(data: Buffer, checksum: int) -> bool:
    return of_bytes(data) == checksum


def of_file(path: Path) -> int:
    """Text keeps its checksum when Windows or Git adds a byte-order mark or changes line ends."""
    data = path.read_bytes()
    if path.suffix in _TEXT:
        data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return of_bytes(data)


def of_json(entries: dict[str, Any]) -> int:
    """Of the values, however a file lays them out."""
    return of_bytes(json.dumps(entries, sort_keys=True, separators=(",", ":")).encode())
