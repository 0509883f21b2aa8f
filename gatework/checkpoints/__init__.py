"""Reading and writing checkpoints, in every format."""

from gatework.checkpoints.loading import load
from gatework.checkpoints.saving import save

__all__ = ["load", "save"]
