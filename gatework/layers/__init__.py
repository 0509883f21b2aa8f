"""Flax NNX blocks, their caches, and the decoder that every family is an instance of."""

from gatework.layers.decoder import Cache, Decoder
from gatework.layers.exporting import export
from gatework.layers.probes import capture, log_probs
from gatework.layers.settings import quantize, replace

__all__ = ["Cache", "Decoder", "capture", "export", "log_probs", "quantize", "replace"]
