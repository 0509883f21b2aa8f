"""The dense gated feed-forward network."""

import functools
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from gatework import graphs
from gatework.formats.policy import Rounding
from gatework.layers.linear import Linear, project
from gatework.layers.run import Run
from gatework.ops.experts import Activation

type Gating = Literal["swiglu", "geglu"]


@functools.cache  # `ops.experts` is traced again for every new function object
def gated_activation(gating: Gating, rounding: Rounding) -> Activation:
    return functools.partial(getattr(graphs, gating), rounding=rounding)


class FeedForward(nnx.Module):
    def __init__(self, hidden: int, inner: int, gating: Gating, bias: bool = False) -> None:
        self.gate_up = Linear(hidden, inner, inner, bias=bias)
        self.down = Linear(inner, hidden, bias=bias, split_by="inputs")
        self.gating = gating

    def __call__(self, x: Float[Array, "B T hidden"], run: Run) -> Float[Array, "B T hidden"]:
        gate, up = jnp.split(project(self.gate_up, x), 2, axis=-1)
        return project(self.down, gated_activation(self.gating, run.precision.rounding)(gate, up))
