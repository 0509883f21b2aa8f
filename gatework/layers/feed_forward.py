"""The dense gated feed-forward network."""

import functools
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from gatework import graphs
from gatework.formats.policy import Rounding
from gatework.layers.linear import Linear
from gatework.layers.run import Run
from gatework.layers.sites import inputs_of
from gatework.ops.experts import Activation

type Gating = Literal["swiglu", "geglu"]


@functools.cache  # `ops.experts` is traced again for every new function object
def gated_activation(gating: Gating, rounding: Rounding) -> Activation:
    return functools.partial(getattr(graphs, gating), rounding=rounding)


class FeedForward(nnx.Module):
    """`path` is where its layer holds it."""

    def __init__(
        self, hidden: int, inner: int, gating: Gating, bias: bool = False, path: str = "ffn"
    ) -> None:
        self.gate_up = Linear(hidden, inner, inner, bias=bias)
        self.down = Linear(inner, hidden, bias=bias, split_by="inputs")
        self.gating, self.path = gating, path

    @property
    def sites(self) -> tuple[str, ...]:
        return inputs_of(f"{self.path}.gate_up", f"{self.path}.down")

    def __call__(self, x: Float[Array, "B T hidden"], run: Run) -> Float[Array, "B T hidden"]:
        gate, up = jnp.split(run.project(f"{self.path}.gate_up", self.gate_up, x), 2, axis=-1)
        inner = gated_activation(self.gating, run.precision.rounding)(gate, up)
        return run.project(f"{self.path}.down", self.down, inner)
