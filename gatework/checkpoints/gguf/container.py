"""The metadata and the tensors in GGUF files.

The header is parsed here, since `gguf.GGUFReader` makes several arrays for each token of a
vocabulary, and follows a damaged count past the end of the file.
"""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np

from gatework.checkpoints import slabs
from gatework.checkpoints.checkpoint import Packed, Part, Shape
from gatework.checkpoints.files import check_present, damaged
from gatework.checkpoints.matching import FLOATS, Tensor
from gatework.formats.packed import FORMATS
from gatework.formats.packed.ggml import InBlocks
from gatework.formats.schemes import scheme

# By GGUF's number for each type.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_AXES = 4

# The types that stay packed.
SCHEMES = {name.upper(): scheme(name) for name, f in FORMATS.items() if isinstance(f, InBlocks)}


class Contents(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    types: dict[str, str]  # each tensor's type in the file, such as "Q4_K"


class _Entry(NamedTuple):
    name: str
    shape: Shape
    type: int
    offset: int


class _Header:
    """Each size is checked against what is left of the file, before it is read."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.left = file, size

    def take(self, size: int) -> bytes:
        if size > self.left:
            raise ValueError("its header runs past the end of the file")
        self.left -= size
        return self.file.read(size)

    def integer(self, size: int = 8) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, least_bytes: int) -> int:
        if (count := self.integer()) * least_bytes > self.left:
            raise ValueError(f"it declares {count} items, which it cannot hold")
        return count

    def string(self) -> str:
        return self.take(self.integer()).decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has the unknown type {kind}")
        data = self.take(count * struct.calcsize(_NUMBERS[kind]))
        return list(struct.unpack(f"<{count}{_NUMBERS[kind]}", data))

    def value(self) -> Any:
        if (kind := self.integer(4)) == _ARRAY:
            kind = self.integer(4)
            return self.values(kind, self.count(8 if kind == _STRING else 1))
        (value,) = self.values(kind, 1)
        # The shortest decimal is what the config said: 1e-5, and not 9.9999997e-6.
        return float(str(np.float32(value))) if _NUMBERS.get(kind) == "f" else value

    def entry(self) -> _Entry:
        name, axes = self.string(), self.integer(4)
        if not 0 < axes <= _MOST_AXES:
            raise ValueError(f"{name!r:.80} has {axes} axes")
        shape = tuple(reversed([self.integer() for _ in range(axes)]))
        return _Entry(name, shape, self.integer(4), self.integer())


def read(paths: Sequence[Path]) -> Contents:
    """Reads only headers. The first file holds the metadata."""
    parts = list(map(_read_one, paths))
    whole = Contents(parts[0].metadata, {}, {})
    for number, (path, part) in enumerate(zip(paths, parts, strict=True)):
        place = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if place != (number, len(paths)) or whole.tensors.keys() & part.tensors.keys():
            raise ValueError(
                f"{path} is not the part of a split model that its name says. Give the parts "
                "their own names again, such as model-00001-of-00002.gguf."
            )
        whole.tensors.update(part.tensors)
        whole.types.update(part.types)
    return whole


def _read_one(path: Path) -> Contents:
    check_present(path)
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            metadata, entries, start = _parse(_Header(file, size))
    except ValueError as error:
        raise damaged(path, f"is not a whole GGUF file: {error}") from None
    contents, taken = Contents(metadata, {}, {}), 0
    for entry in entries:
        kind = _readable_type(path, entry)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        stored = *entry.shape[:-1], entry.shape[-1] // block * block_bytes
        taken += math.prod(stored)  # or tensors could overlap, and be larger than the file
        end = start + max(entry.offset + math.prod(stored), taken)
        if end > size or 0 in stored or entry.shape[-1] % block or entry.name in contents.types:
            raise damaged(path, f"does not hold {entry.name} of shape {entry.shape}, as it says")
        load = functools.partial(_load, path, start + entry.offset, stored, kind)
        dtype = kind.name if kind.name in FLOATS else "F32"
        packed = SCHEMES.get(kind.name)
        contents.tensors[entry.name] = Tensor(entry.name, entry.shape, dtype, load, packed, load)
        contents.types[entry.name] = kind.name
    return contents


def _parse(header: _Header) -> tuple[dict[str, Any], list[_Entry], int]:
    if header.take(4) != b"GGUF":
        raise ValueError("it does not start as one")
    if (version := header.integer(4)) not in (2, 3):
        raise ValueError(f"it has version {version}, and gatework reads 2 and 3, little-endian")
    tensors, keys = header.count(32), header.count(13)
    metadata = {header.string(): header.value() for _ in range(keys)}
    entries = [header.entry() for _ in range(tensors)]
    alignment, end = metadata.get("general.alignment", 32), header.file.tell()
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"general.alignment is {alignment!r}")
    return metadata, entries, end + -end % alignment


def _readable_type(path: Path, entry: _Entry) -> Any:
    try:
        return _checked_type(entry.type)
    except (ValueError, NotImplementedError) as error:
        raise ValueError(
            f"{path} holds {entry.name} in a type that the gguf package cannot read ({error}). "
            "Upgrade gguf, or use a file of another type, such as Q8_0."
        ) from None


@functools.cache
def _checked_type(number: int) -> Any:
    kind = gguf.GGMLQuantizationType(number)
    gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    return kind


def _load(path: Path, offset: int, stored: Shape, kind: Any, rows: slice = slice(None)) -> Part:
    # The file is mapped only while these rows are in use, so its pages do not pile up.
    data = np.asarray(np.memmap(path, np.uint8, "r", offset, stored))[rows]
    if kind.name in FLOATS:
        return data.view(FLOATS[kind.name])
    if kind.name in SCHEMES:
        return Packed((data,), SCHEMES[kind.name])
    shape = gguf.quant_shape_from_byte_shape(data.shape, kind)
    if len(shape) == 1 or math.prod(shape) <= slabs.SLAB_WEIGHTS:
        return gguf.dequantize(data, kind)
    return slabs.Slabs(shape, data.__getitem__).joined(lambda x: gguf.dequantize(x, kind))
