"""Hybrid language models in JAX: fast on a GPU, and exact about rounding."""

from gatework import formats, graphs, layers, models, ops
from gatework.checkpoints import load
from gatework.formats import Precision
from gatework.generation import Generation, generate, generate_tokens, stream
from gatework.layers.probes import capture, log_probs
from gatework.layers.settings import replace
from gatework.models import from_config
from gatework.ops.explain import explain

__all__ = [
    "Generation",
    "Precision",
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
    "replace",
    "stream",
]
