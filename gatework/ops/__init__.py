"""Ops with a plain JAX form and, where it pays, a Pallas kernel."""

from gatework.ops.experts import experts
from gatework.ops.gated_delta import gated_delta, gated_delta_chunks, gated_delta_step
from gatework.ops.linear import linear
from gatework.ops.route import Routing, route
from gatework.ops.sample import sample, sample_sorted

__all__ = [
    "Routing",
    "experts",
    "gated_delta",
    "gated_delta_chunks",
    "gated_delta_step",
    "linear",
    "route",
    "sample",
    "sample_sorted",
]
