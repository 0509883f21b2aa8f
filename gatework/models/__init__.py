"""The model families, their configs and their presets."""

from gatework.models.random_weights import from_config
from gatework.models.registry import PRESETS

__all__ = ["PRESETS", "from_config"]
