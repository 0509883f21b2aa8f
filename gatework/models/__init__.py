"""The model families, their configs and their presets."""

from gatework.models.config import Config
from gatework.models.family import COMMON_TENSORS, Family
from gatework.models.gguf import GGUF_TENSORS, Gguf, unpair_rope
from gatework.models.mlx import Mlx
from gatework.models.random_weights import from_config
from gatework.models.registry import PRESETS, register
from gatework.models.rope import rotary

__all__ = [
    "COMMON_TENSORS",
    "GGUF_TENSORS",
    "PRESETS",
    "Config",
    "Family",
    "Gguf",
    "Mlx",
    "from_config",
    "register",
    "rotary",
    "unpair_rope",
]
