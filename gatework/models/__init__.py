"""The model families, their configs and their presets."""

from gatework.models.presets import PRESETS
from gatework.models.random_weights import from_config

__all__ = ["PRESETS", "from_config"]
