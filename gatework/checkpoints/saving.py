"""Saves a model in any format."""

import re
from typing import Any

from gatework.atomic import Location, expanded
from gatework.checkpoints import folders
from gatework.checkpoints.gguf import writing as gguf
from gatework.checkpoints.native import folder as native_folder
from gatework.checkpoints.native import saving as native
from gatework.checkpoints.peft import writing as peft
from gatework.checkpoints.safetensors import writing as safetensors
from gatework.layers import Decoder
from gatework.ops import checks

_OTHER_TOOLS = {
    "safetensors": safetensors.for_transformers,
    "mlx": safetensors.for_mlx,
    "gguf": gguf.for_llama_cpp,
}
FORMATS = "gatework", *_OTHER_TOOLS, "peft"


def save(
    path: Location,
    model: Decoder,
    tokenizer: Any = None,
    *,
    format: str = "gatework",
    dequantize: bool = False,
) -> None:
    """Writes a checkpoint, a weight at a time. An earlier one stays whole until it is complete.

    If the model is spread over several processes, all must call this, and the first writes.

    Args:
        path: a new or empty folder, or an earlier checkpoint. For "gguf", a file.
        format: "gatework" holds all of a model, bit for bit. "safetensors" is for transformers,
            "mlx" for mlx-lm and "gguf" for llama.cpp: these refuse a model that they would change.
            "peft" holds the model's adapters alone, for PEFT and for `load`'s `adapter=`.
        dequantize: a packed weight that the format cannot hold exactly is written in the model's
            dtype. Otherwise it is refused. For "safetensors" it unpacks every weight.
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"save: model is a {type(model).__name__}; call save(path, model).")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"save: tokenizer is a {type(tokenizer).__name__}, not a transformers one.")
    if checks.is_traced(model):
        raise TypeError("save: the model is traced; call save outside jit and grad.")
    if format == "gatework":
        _check_path(path, format)  # of several processes, only the one that writes may look inside
        native.write(path, model, tokenizer)
        return
    check_destination(path, format)
    if format == "peft":
        peft.write(path, model, tokenizer)
    else:
        _OTHER_TOOLS[format](model, tokenizer, dequantize)(path)


def check_holds(model: Decoder, tokenizer: Any, format: str, dequantize: bool) -> None:
    """Raises as `save` would if the format would change the model, and writes nothing."""
    if format in _OTHER_TOOLS:
        _OTHER_TOOLS[format](model, tokenizer, dequantize)


def _check_path(path: Location, format: str) -> None:
    checks.one_of("save", "format", format, FORMATS)
    if path == "" or re.match(r"[A-Za-z][\w+.-]*://", str(path)):
        wanted = "file" if format == "gguf" else "folder"
        raise ValueError(f"save: path={path!r} must be a {wanted} on disk.")


def check_destination(path: Location, format: str) -> None:
    _check_path(path, format)
    if format == "gatework":
        native_folder.check_ours(expanded(path).absolute())
    elif format == "gguf":
        gguf.check_replaceable(expanded(path))
    else:
        kind = peft.FOLDER if format == "peft" else safetensors.FOLDER
        folders.check_replaceable(expanded(path), kind)
