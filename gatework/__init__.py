"""Hybrid language models in JAX: fast on a GPU, and exact about rounding."""

import importlib
from typing import TYPE_CHECKING, Any

from gatework import formats, graphs, ops
from gatework.formats import Precision, Quantized
from gatework.ops.explain import explain

if TYPE_CHECKING:
    from gatework import layers, models, precision
    from gatework.checkpoints import load, save
    from gatework.generation import Generation, generate, generate_tokens, stream
    from gatework.layers import capture, log_probs, quantize, replace
    from gatework.models import from_config

__all__ = [
    "Generation",
    "Precision",
    "Quantized",
    "capture",
    "explain",
    "formats",
    "from_config",
    "generate",
    "generate_tokens",
    "graphs",
    "layers",
    "load",
    "log_probs",
    "models",
    "ops",
    "precision",
    "quantize",
    "replace",
    "save",
    "stream",
]

# These import Flax, so they load at first use. Ops and graphs then need JAX alone.
_MODEL_PACKAGES = "layers", "models", "checkpoints", "generation", "precision"


def __getattr__(name: str) -> Any:
    if name in __all__:
        for package in _MODEL_PACKAGES:
            module = importlib.import_module(f"gatework.{package}")
            if name == package or name in module.__all__:
                return module if name == package else getattr(module, name)
    raise AttributeError(f"module 'gatework' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
