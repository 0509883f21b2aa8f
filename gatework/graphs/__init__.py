"""Compiled graphs: the `compiled` decorator, and activations with exact rounding."""

from gatework.graphs.activations import (
    geglu,
    logit_softcap,
    packed_swiglu,
    precise_swiglu,
    sigmoid_gate,
    swiglu,
)
from gatework.graphs.files import load
from gatework.graphs.graph import Graph, compiled
from gatework.graphs.router import affine_router

__all__ = [
    "Graph",
    "affine_router",
    "compiled",
    "geglu",
    "load",
    "logit_softcap",
    "packed_swiglu",
    "precise_swiglu",
    "sigmoid_gate",
    "swiglu",
]
