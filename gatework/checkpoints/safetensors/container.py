"""Writes a safetensors file an array at a time. The library needs all of them in memory."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

from gatework.formats.sizes import bytes_of

type Shapes = Mapping[str, jax.ShapeDtypeStruct | np.ndarray]

DTYPE_CODES: dict[np.dtype, str] = {
    np.dtype(f"{kind}{bits // 8}"): f"{kind.upper()}{bits}"
    for kind, widths in {"u": (8, 16, 32, 64), "i": (8, 16, 32, 64), "f": (16, 32, 64)}.items()
    for bits in widths
} | {
    np.dtype(ml_dtypes.bfloat16): "BF16",
    np.dtype(ml_dtypes.float8_e4m3fn): "F8_E4M3",
    np.dtype(ml_dtypes.float8_e5m2): "F8_E5M2",
}
LENGTH_BYTES = 8  # a file starts with the length of its header


def write(
    path: Path, shapes: Shapes, arrays: Iterable[np.ndarray], metadata: Mapping[str, str]
) -> None:
    """`arrays` follows `shapes`."""
    with path.open("xb") as file:
        file.write(header(shapes, metadata))
        file.writelines(map(data_of, arrays))


def header(shapes: Shapes, metadata: Mapping[str, str] | None = None) -> bytes:
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name, x in shapes.items():
        start, end = end, end + bytes_of(x)
        code = DTYPE_CODES[x.dtype]
        entries[name] = {"dtype": code, "shape": x.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def data_of(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data
