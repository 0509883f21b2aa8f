"""Flax NNX blocks, their caches, and the decoder that every family is an instance of."""

from gatework.layers.decoder import Cache, Decoder

__all__ = ["Cache", "Decoder"]
