"""Reading checkpoints."""

from gatework.checkpoints.loading import load

__all__ = ["load"]
