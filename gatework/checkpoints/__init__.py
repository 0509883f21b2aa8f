"""Reading checkpoints of every format, and writing our own."""

from gatework.checkpoints.loading import load
from gatework.checkpoints.native.saving import save

__all__ = ["load", "save"]
