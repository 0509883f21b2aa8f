"""Saves a model in any format."""

import re
from typing import Any

from gatework.atomic import Location
from gatework.checkpoints.native import saving as native
from gatework.layers import Decoder
from gatework.ops import checks

_WRITERS = {"gatework": native.write}


def save(
    path: Location, model: Decoder, tokenizer: Any = None, *, format: str = "gatework"
) -> None:
    """Writes a folder that `load` reads back bit for bit.

    `path` is a new or empty folder, or an earlier checkpoint, which stays whole until the new one
    has been read back. If the model is spread over several processes, all must call this, and the
    first writes.
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"save: model is a {type(model).__name__}; call save(path, model).")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"save: tokenizer is a {type(tokenizer).__name__}, not a transformers one.")
    if path == "" or re.match(r"[A-Za-z][\w+.-]*://", str(path)):
        raise ValueError(f"save: path={path!r} must be a folder on disk.")
    if checks.is_traced(model):
        raise TypeError("save: the model is traced; call save outside jit and grad.")
    checks.one_of("save", "format", format, tuple(_WRITERS))
    _WRITERS[format](path, model, tokenizer)
