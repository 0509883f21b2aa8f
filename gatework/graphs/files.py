"""Exported programs as files.

A file is a header and then JAX's FlatBuffer. A FlatBuffer starts with the offset of its root, and
its other offsets are relative. The header starts with the root's new offset, so the whole file is
a FlatBuffer too, and `jax.export.deserialize` reads it.
"""

import contextlib
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from gatework import atomic

EXPORT_PLATFORMS = ("cpu", "cuda", "tpu")

# The root's offset, the mark, and the CRC-32 of what follows. 16 bytes keep that aligned.
_HEADER, _MARK = struct.Struct("<I8sI"), b"gatework"
_SOURCE_PATHS = "jax_hlo_source_file_canonicalization_regex"
_exporting = threading.RLock()  # that setting is one for the whole process


def write(
    path: atomic.Location, export: Callable[[], jax.export.Exported], vjp_order: int = 0
) -> None:
    with _source_folders_hidden(), jax.disable_jit(False):
        program = export().serialize(vjp_order)
    with atomic.writing(path) as file:
        file.write(_header(program))
        file.write(program)


def load(path: atomic.Location) -> Callable[..., Any]:
    """Reads a file that `Graph.export` or `gatework.export` wrote. It is code: trust its source."""
    exported = _read(path)
    jitted = jax.jit(exported.call)

    def call(*arrays: Any) -> Any:
        try:
            with jax.disable_jit(False):  # a file holds no Python to run eagerly
                return jitted(*arrays)
        except ValueError as error:
            if "refining shapes" not in str(error):  # JAX does not say which, or why
                raise
            raise ValueError(_misfit(path, exported, arrays)) from None

    return call


def _read(path: atomic.Location) -> jax.export.Exported:
    data = bytearray(atomic.expanded(path).read_bytes())
    damaged = f"{path} is not a whole exported graph: it is damaged"
    # The first release wrote no header. Nor does JAX alone.
    checked = data.startswith(_MARK, 4)
    if checked and not data.startswith(_header(memoryview(data)[_HEADER.size :])):
        raise ValueError(f"{damaged}. Copy or export it again.")
    try:
        return jax.export.deserialize(data)
    except Exception as error:  # a FlatBuffer is not validated, so any kind may come
        cause = f"{path} is whole, but JAX {jax.__version__} cannot read it"
        cause = cause if checked else f"{damaged}, too old for this JAX, or another kind of file"
        raise ValueError(f"{cause} ({error!s:.300}). Export it again.") from error


def _header(program: bytearray | memoryview) -> bytes:
    root = (int.from_bytes(program[:4], "little") + _HEADER.size) % 2**32
    return _HEADER.pack(root, _MARK, zlib.crc32(program))


@contextlib.contextmanager
def _source_folders_hidden() -> Iterator[None]:
    """JAX notes each operation's Python file. Only the file's name is kept."""
    with _exporting:
        earlier = jax.config.values[_SOURCE_PATHS]
        jax.config.update(_SOURCE_PATHS, r".*[/\\]")
        try:
            yield
        finally:
            jax.config.update(_SOURCE_PATHS, earlier)


def _misfit(path: atomic.Location, exported: jax.export.Exported, arrays: Any) -> str:
    pairs = zip(exported.in_avals, jax.tree.leaves(arrays), strict=True)
    open_shapes = [
        f"{jax.typeof(array).shape} for {wanted.shape}"
        for wanted, array in pairs
        if any(map(jax.export.is_symbolic_dim, wanted.shape))
    ]
    return (
        f"{path} cannot take the shapes {', '.join(open_shapes)}. Sizes of one name must agree "
        "and be 1 or more, and a model's length must be within its context."
    )
