"""What a model is built of: Flax NNX blocks, their caches, and the decoder of every family."""

import importlib
from typing import TYPE_CHECKING, Any

from gatework.layers.caches import Cache
from gatework.layers.decoder import Decoder

if TYPE_CHECKING:
    from gatework import capture, export, log_probs, quantize, replace

__all__ = ["Cache", "Decoder", "capture", "export", "log_probs", "quantize", "replace"]


def __getattr__(name: str) -> Any:
    """The functions live in `transforms`, which imports this package, so they load at first use."""
    if name not in __all__:
        raise AttributeError(f"module 'gatework.layers' has no attribute {name!r}")
    return getattr(importlib.import_module("gatework"), name)
