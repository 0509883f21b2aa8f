"""Hybrid language models in JAX: fast on a GPU, and exact about rounding."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gatework import formats, graphs, layers, lora, models, ops, precision
    from gatework.checkpoints import load, save
    from gatework.environment import info
    from gatework.formats import Precision, Quantized
    from gatework.generation import Generation, PromptCache, generate, generate_tokens, stream
    from gatework.generation.scoring import score
    from gatework.models import from_config
    from gatework.ops.explain import explain
    from gatework.quantizing.quantize import quantize
    from gatework.transforms.capture import capture
    from gatework.transforms.export import export
    from gatework.transforms.log_probs import log_probs
    from gatework.transforms.perplexity import perplexity
    from gatework.transforms.replace import replace

__all__ = [
    "Generation",
    "Precision",
    "PromptCache",
    "Quantized",
    "capture",
    "explain",
    "export",
    "formats",
    "from_config",
    "generate",
    "generate_tokens",
    "graphs",
    "info",
    "layers",
    "load",
    "log_probs",
    "lora",
    "models",
    "ops",
    "perplexity",
    "precision",
    "quantize",
    "replace",
    "save",
    "score",
    "stream",
]

# Each name loads at first use, so ops and graphs need JAX alone, and no Flax.
_HOMES = {
    "checkpoints": ("load", "save"),
    "environment": ("info",),
    "formats": ("Precision", "Quantized"),
    "generation": ("Generation", "PromptCache", "generate", "generate_tokens", "stream"),
    "generation.scoring": ("score",),
    "models": ("from_config",),
    "ops.explain": ("explain",),
    "transforms.capture": ("capture",),
    "transforms.export": ("export",),
    "transforms.log_probs": ("log_probs",),
    "transforms.perplexity": ("perplexity",),
    "quantizing.quantize": ("quantize",),
    "transforms.replace": ("replace",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gatework' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"gatework.{home}"), name)
    return importlib.import_module(f"gatework.{name}")


def __dir__() -> list[str]:
    return __all__
