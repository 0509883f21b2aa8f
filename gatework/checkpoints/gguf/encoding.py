"""The bytes of a GGUF file. `gguf.GGUFWriter` takes no open file, so it cannot replace one."""

import collections
import math
import re
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import gguf
import jax
from gguf import GGUFValueType as Type

from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.safetensors.container import DTYPE_CODES, data_of
from gatework.checkpoints.splitting import Output, with_progress
from gatework.formats.sizes import bytes_of

_CODES = {Type.UINT32: "I", Type.INT32: "i", Type.FLOAT32: "f", Type.BOOL: "?"}
# llama.cpp refuses a key of another type than it expects, and a config may give 6 for 6.0.
_FLOAT_KEY = re.compile(r".*[._](scale|factor|freq_base(_swa)?|epsilon|softcapping|scores)")


def write(file: BinaryIO, metadata: Mapping[str, Any], outputs: list[Output]) -> None:
    metadata = {**metadata, **_file_type(outputs)}
    header = [b"GGUF", struct.pack("<IQQ", gguf.GGUF_VERSION, len(outputs), len(metadata))]
    header += [_string(key) + _value(key, value) for key, value in metadata.items()]
    offset = 0
    for output in outputs:
        axes, kind = output.shape[::-1], gguf.GGMLQuantizationType[_type_of(output)]
        entry = struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, kind, offset)
        header.append(_string(output.name) + entry)
        offset += (size := bytes_of(output.like)) + len(_padding(size))
    file.write(joined := b"".join(header))
    file.write(_padding(len(joined)))
    for output in with_progress(outputs):
        file.writelines(map(data_of, jax.tree.leaves(output.read())))
        file.write(_padding(bytes_of(output.like)))


def _type_of(output: Output) -> str:
    like = output.like
    return like.scheme.format.upper() if isinstance(like, Packed) else DTYPE_CODES[like.dtype]


def _file_type(outputs: list[Output]) -> dict[str, int]:
    """For tools that show it: the type of most weights."""
    counts = collections.Counter[str]()
    for output in outputs:
        counts[_type_of(output)] += math.prod(output.shape)
    [(usual, _)] = counts.most_common(1)
    names = f"ALL_{usual}", f"MOSTLY_{usual}", f"MOSTLY_{usual}_M", f"MOSTLY_{usual}_MOE"
    known = gguf.LlamaFileType.__members__
    return {
        "general.file_type": next(int(known[name]) for name in names if name in known),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _padding(size: int) -> bytes:
    return bytes(-size % gguf.GGUF_DEFAULT_ALIGNMENT)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(key: str, value: Any) -> bytes:
    values = value if isinstance(value, list) else [value]
    kind = Type.FLOAT32 if _FLOAT_KEY.fullmatch(key) else Type.get_type(next(iter(values), ""))
    signed = isinstance(value, list) or key.startswith("general.sampling")
    if kind == Type.INT32 and not signed:
        kind = Type.UINT32
    if kind == Type.STRING:
        data = b"".join(map(_string, values))
    else:
        data = struct.pack(f"<{len(values)}{_CODES[kind]}", *values)
    if isinstance(value, list):
        return struct.pack("<IIQ", Type.ARRAY, kind, len(values)) + data
    return struct.pack("<I", kind) + data
