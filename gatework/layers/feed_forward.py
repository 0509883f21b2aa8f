"""Gated feed-forward networks, dense and as mixtures of experts."""

import functools
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from gatework import graphs, ops
from gatework.formats import round_to
from gatework.formats.policy import Rounding
from gatework.layers.basic import Linear, project
from gatework.layers.run import Run
from gatework.layers.weights import Blank, Buffer, matrix
from gatework.ops.backends import unless_plain
from gatework.ops.experts import Activation

type Gating = Literal["swiglu", "geglu"]


@functools.cache  # `ops.experts` is traced again for every new function object
def gated_activation(gating: Gating, rounding: Rounding) -> Activation:
    return functools.partial(getattr(graphs, gating), rounding=rounding)


class FeedForward(nnx.Module):
    def __init__(self, hidden: int, inner: int, gating: Gating, bias: bool = False) -> None:
        self.gate_up = Linear(hidden, inner, inner, bias=bias)
        self.down = Linear(inner, hidden, bias=bias)
        self.gating = gating

    def __call__(self, x: Float[Array, "B T hidden"], run: Run) -> Float[Array, "B T hidden"]:
        gate, up = jnp.split(project(self.gate_up, x), 2, axis=-1)
        return project(self.down, gated_activation(self.gating, run.precision.rounding)(gate, up))


class Experts(nnx.Module):
    def __init__(self, count: int, hidden: int, inner: int, gating: Gating) -> None:
        self.gate_up = matrix(count, 2 * inner, hidden, parts=(inner, inner))
        self.down = matrix(count, hidden, inner, parts=(hidden,))
        self.count, self.hidden, self.gating = count, hidden, gating

    def __call__(
        self, x: Float[Array, "B T hidden"], routing: ops.Routing, run: Run
    ) -> Float[Array, "B T hidden"]:
        return ops.experts(
            x,
            run.site("routing", routing),
            self.gate_up.get_value(),
            self.down.get_value(),
            activation=gated_activation(self.gating, run.precision.rounding),
            backend=unless_plain(run.backend),
        )


def router_logits(logits: Array, run: Run) -> Array:
    format = run.precision.router
    return logits if format == "float32" else round_to(logits, format)


class Mixture(nnx.Module):
    """A router, its experts, and optionally a gated expert that every token uses.

    `routing` holds further arguments of `ops.route`.
    """

    def __init__(
        self,
        experts: Experts,
        k: int,
        *,
        selection_bias: bool = False,
        shared: FeedForward | None = None,
        **routing: Any,
    ) -> None:
        self.router = Linear(experts.hidden, experts.count, wide=True)
        self.selection_bias = (
            Buffer(Blank((experts.count,)), float32=True) if selection_bias else None
        )
        self.experts, self.shared = experts, shared
        self.shared_gate = Linear(experts.hidden, 1) if shared else None
        self.k, self.routing = k, tuple(routing.items())

    def __call__(self, x: Float[Array, "B T hidden"], run: Run) -> Float[Array, "B T hidden"]:
        bias = None if self.selection_bias is None else self.selection_bias[...]
        logits = router_logits(self.router(x), run)
        routing = ops.route(logits, self.k, bias=bias, backend=run.backend, **dict(self.routing))
        out = self.experts(x, routing, run)
        if self.shared and self.shared_gate:
            gate, shared = project(self.shared_gate, x), self.shared(x, run)
            out += graphs.sigmoid_gate(gate, shared, rounding=run.precision.rounding)
        return out
