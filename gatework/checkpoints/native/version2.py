"""The data of format version 2: safetensors files, with a checksum for each header and array.

The safetensors library reads a file only by its name. Here a file stays readable after a save has
removed it.
"""

import collections
import contextlib
import json
import os
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import jax
import numpy as np

from gatework.checkpoints.files import blaming, check_present, damaged
from gatework.checkpoints.native import checksums
from gatework.checkpoints.native.arrays import Shapes
from gatework.checkpoints.native.manifest import Manifest
from gatework.checkpoints.safetensors import container
from gatework.formats.sizes import bytes_of

_DTYPES = {code: dtype for dtype, code in container.DTYPE_CODES.items()}
_MOST_HEADER_BYTES = 10**8  # as in the safetensors library
_READ_AHEAD_BYTES = 2**28


def weights_file(index: int) -> str:
    return f"weights/{index}.safetensors"


def write(path: Path, shapes: Shapes, arrays: Iterable[np.ndarray]) -> list[int]:
    """Gives the checksums of the header and of each array. `arrays` follows `shapes`."""
    header = container.header(shapes)
    with path.open("xb") as file:
        file.write(header)
        sums = [checksums.of_bytes(header)]
        for array in arrays:
            file.write(data := container.data_of(array))
            sums.append(checksums.of_bytes(data))
    return sums


class _Place(NamedTuple):
    path: Path
    file: BinaryIO
    start: int
    checksum: int


class Reader:
    """Checks the tokenizer's files and every header at once, and each array as it is read."""

    def __init__(self, data: Path, manifest: Manifest) -> None:
        self.shapes: Shapes = {}
        self._places: dict[str, _Place] = {}
        self._files = contextlib.ExitStack()
        weakref.finalize(self, self._files.close)
        weights = set(map(weights_file, range(len(manifest.weights))))
        for name, size in manifest.files.items():
            check_present(path := data / name)
            if name in weights:
                self._open(path, size, manifest.checksums[name])
            elif [checksums.of_file(path)] != manifest.checksums[name]:
                raise _mismatch(path, "its content")

    def read(self, names: list[str]) -> Iterator[np.ndarray]:
        """Another thread checks each array while later ones are read and earlier ones placed."""
        checking: collections.deque[tuple[int, Future[np.ndarray]]] = collections.deque()
        with ThreadPoolExecutor(1) as thread:
            for name in names:
                data = self._bytes(name)
                checking.append((len(data), thread.submit(self._array, name, data)))
                while len(checking) > 1 and (
                    checking[0][1].done() or sum(size for size, _ in checking) > _READ_AHEAD_BYTES
                ):
                    yield checking.popleft()[1].result()
            while checking:
                yield checking.popleft()[1].result()

    def _open(self, path: Path, written: int, sums: list[int]) -> None:
        file = self._files.enter_context(path.open("rb"))
        if (size := os.fstat(file.fileno()).st_size) != written:
            raise damaged(path, f"is damaged: it has {size} bytes, and {written} were written")
        length = file.read(container.LENGTH_BYTES)
        header = file.read(min(int.from_bytes(length, "little"), _MOST_HEADER_BYTES))
        if [checksums.of_bytes(length + header)] != sums[:1]:
            raise _mismatch(path, "its header")
        with blaming(path):
            for (name, entry), checksum in zip(json.loads(header).items(), sums[1:], strict=True):
                self.shapes[name] = jax.ShapeDtypeStruct(entry["shape"], _DTYPES[entry["dtype"]])
                start = file.tell() + entry["data_offsets"][0]
                self._places[name] = _Place(path, file, start, checksum)

    def _bytes(self, name: str) -> bytes:
        """google_crc32c releases the GIL for `bytes`, and for no other buffer."""
        place = self._places[name]
        with blaming(place.path):
            place.file.seek(place.start)
            return place.file.read(bytes_of(self.shapes[name]))

    def _array(self, name: str, data: bytes) -> np.ndarray:
        place, wanted = self._places[name], self.shapes[name]
        if not checksums.matches(data, place.checksum):
            raise _mismatch(place.path, name)
        return np.frombuffer(data, wanted.dtype).reshape(wanted.shape)


def _mismatch(path: Path, what: str) -> ValueError:
    return damaged(path, f"is damaged: {what} differs from what was saved")
