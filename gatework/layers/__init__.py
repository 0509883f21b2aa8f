"""What a model is built of: Flax NNX blocks, their caches, and the decoder of every family."""

import importlib
from typing import TYPE_CHECKING, Any

from gatework.layers.attention import Attention
from gatework.layers.block import Block, Mixer
from gatework.layers.caches import Cache, MixerCache
from gatework.layers.convolution import GatedConvolution
from gatework.layers.decoder import Decoder
from gatework.layers.delta import GatedDelta
from gatework.layers.experts import Experts, Mixture
from gatework.layers.feed_forward import FeedForward
from gatework.layers.linear import Embedding, Linear
from gatework.layers.norm import RMSNorm
from gatework.layers.rotary import Rotary
from gatework.layers.run import Run
from gatework.layers.weights import Blank

if TYPE_CHECKING:
    from gatework import capture, export, log_probs, quantize, replace

__all__ = [
    "Attention",
    "Blank",
    "Block",
    "Cache",
    "Decoder",
    "Embedding",
    "Experts",
    "FeedForward",
    "GatedConvolution",
    "GatedDelta",
    "Linear",
    "Mixer",
    "MixerCache",
    "Mixture",
    "RMSNorm",
    "Rotary",
    "Run",
    "capture",
    "export",
    "log_probs",
    "quantize",
    "replace",
]


def __getattr__(name: str) -> Any:
    """The functions live in `transforms`, which imports this package, so they load at first use."""
    if name not in __all__:
        raise AttributeError(f"module 'gatework.layers' has no attribute {name!r}")
    return getattr(importlib.import_module("gatework"), name)
