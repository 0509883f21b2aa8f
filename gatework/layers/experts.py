"""Mixtures of experts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, DTypeLike, Float

from gatework import graphs, ops
from gatework.formats.floats import wide
from gatework.layers.adapter import Adapter
from gatework.layers.feed_forward import FeedForward, Gating, gated_activation
from gatework.layers.linear import Linear
from gatework.layers.mesh import Split, columns_of
from gatework.layers.placement import Placement
from gatework.layers.run import Run
from gatework.layers.sites import inputs_of, sites_of
from gatework.layers.weights import Blank, Buffer, matrix
from gatework.ops.experts import Activation, each_pair, run_experts
from gatework.ops.linear import backend_for, product

_EXPERT_AXES = {"gate_up": "experts - hidden", "down": "experts hidden"}
_GATE_UP, _DOWN = "ffn.experts.gate_up", "ffn.experts.down"


@functools.cache
def _after_summing(activation: Activation, axes: tuple[str, ...]) -> Activation:
    return lambda *halves: activation(*lax.psum(halves, axes))


class Experts(nnx.Module):
    """A mesh splits the experts among its devices, and then the hidden axis if any are left.

    Attributes:
        adapters: if `gw.lora` gave it any, an `Adapter` or None for `gate_up` and for `down`.
    """

    sites = "routing", *inputs_of(_GATE_UP, _DOWN)

    def __init__(self, count: int, hidden: int, inner: int, gating: Gating) -> None:
        self.gate_up = matrix(count, 2 * inner, hidden, parts=(inner, inner))
        self.down = matrix(count, hidden, inner, parts=(hidden,))
        self.count, self.hidden, self.gating = count, hidden, gating
        self.adapters: Any = nnx.data(None)

    def __call__(
        self, x: Float[Array, "B T hidden"], routing: ops.Routing, run: Run
    ) -> Float[Array, "B T hidden"]:
        routing, x = run.site("routing", routing), run.site(f"{_GATE_UP}.input", x)
        weights = (
            run.at(_GATE_UP).as_used(self.gate_up.get_value(), x.dtype),
            run.at(_DOWN).as_used(self.down.get_value(), x.dtype),
        )
        if self.adapters or run.precision.accumulator or run.wants(f"{_DOWN}.input"):
            return self._in_two_steps(x, routing, run, *weights)
        split = self._split(run.mesh, weights[0], x.shape[0])
        backend = backend_for(run.backend, *weights)
        activation = gated_activation(self.gating, run.precision.rounding)
        if split.axes["hidden"]:
            activation = _after_summing(activation, split.axes["hidden"])

        def own_experts(x: Array, routing: ops.Routing, gate_up: Any, down: Any) -> Array:
            shard, first = bool(split.axes["experts"]), split.start("experts", down.shape[0])
            routing = ops.Routing(routing.indices - first, routing.weights)
            out = run_experts(x, routing, gate_up, down, activation, backend, shard=shard)
            return split.total("experts")(out.astype(wide(x.dtype))).astype(x.dtype)

        patterns = "batch - hidden", "batch", *_EXPERT_AXES.values()
        mapped = split.map(own_experts, patterns, "batch - hidden")
        return mapped(x, routing, *weights)

    def _in_two_steps(
        self, x: Array, routing: ops.Routing, run: Run, gate_up: Any, down: Any
    ) -> Float[Array, "B T hidden"]:
        """In plain JAX, with the activation [B, T, k, inner] of each chosen expert in the open."""
        split = Split(run.mesh, batch=x.shape[0], experts=self.count)
        plain, adapters = functools.partial(product, wide(x.dtype)), self.adapters or (None, None)

        def by_expert(multiply: Any, inputs: Array, weight: Any) -> Array:
            def own_experts(inputs: Array, indices: Array, weight: Any) -> Array:
                indices -= split.start("experts", weight.shape[0])
                return split.total("experts")(each_pair(multiply, inputs, indices, weight))

            mapped = split.map(own_experts, ("batch", "batch", "experts"), "batch")
            return mapped(inputs, routing.indices, weight)

        def products(here: Placement, inputs: Array, weight: Any, adapter: Adapter | None) -> Array:
            out = by_expert(here.accumulated if here.accumulator else plain, inputs, weight)
            if adapter:
                out += adapter(inputs, functools.partial(by_expert, plain))
            return out.astype(x.dtype)

        pairs = jnp.broadcast_to(x[:, :, None], (*routing.indices.shape, self.hidden))
        gate, up = jnp.split(products(run.at(_GATE_UP), pairs, gate_up, adapters[0]), 2, axis=-1)
        inner = gated_activation(self.gating, run.precision.rounding)(gate, up)
        outputs = products(run.at(_DOWN), run.site(f"{_DOWN}.input", inner), down, adapters[1])
        known = (routing.indices >= 0) & (routing.indices < self.count)
        weights = jnp.where(known, routing.weights, jnp.nan)  # as `ops.experts` does
        return (outputs * weights[..., None]).sum(axis=-2).astype(x.dtype)

    def sharding_of(self, name: str, part: Any, mesh: Mesh | None) -> NamedSharding | None:
        gate_up = part if name == "gate_up" else self.gate_up.get_value()
        return self._split(mesh, gate_up).sharding(_EXPERT_AXES[name])

    def _split(self, mesh: Mesh | None, gate_up: Any, batch: int = 1) -> Split:
        return Split(mesh, batch=batch, experts=self.count, hidden=columns_of(gate_up))


def router_logits(logits: Float[Array, "B T experts"], run: Run) -> Float[Array, "B T experts"]:
    format = run.precision.router
    return logits if format == "float32" else run.rounded("router", logits, format)


def route(
    logits: Array, k: int, run: Run, tables: dict[str, Array], **settings: Any
) -> ops.Routing:
    """`ops.route` under the run's policy. `tables` holds its arguments that are arrays."""
    logits = router_logits(logits, run)

    def own_rows(logits: Array, tables: dict[str, Any]) -> ops.Routing:
        return ops.route(logits, k, backend=run.backend, **tables, **settings)

    split = Split(run.mesh, batch=logits.shape[0])
    return split.map(own_rows, ("batch", ""), "batch")(logits, tables)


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
        self.router = Linear(experts.hidden, experts.count, wide=True, split_by=None)
        self.selection_bias = (
            Buffer(Blank((experts.count,)), float32=True) if selection_bias else None
        )
        self.experts, self.shared = experts, shared
        self.shared_gate = Linear(experts.hidden, 1, split_by=None) if shared else None
        self.k, self.routing = k, tuple(routing.items())

    @property
    def sites(self) -> tuple[str, ...]:
        shared = ("ffn.shared_gate.input", *sites_of(self.shared)) if self.shared else ()
        return "ffn.router.input", *self.experts.sites, *shared

    def __call__(self, x: Float[Array, "B T hidden"], run: Run) -> Float[Array, "B T hidden"]:
        bias = {} if self.selection_bias is None else {"bias": self.selection_bias[...]}
        logits = run.product("ffn.router", self.router, x)
        out = self.experts(x, route(logits, self.k, run, bias, **dict(self.routing)), run)
        if self.shared and self.shared_gate:
            gate, shared = run.project("ffn.shared_gate", self.shared_gate, x), self.shared(x, run)
            out += graphs.sigmoid_gate(gate, shared, rounding=run.precision.rounding)
        return out

    def merits(
        self, logits: Float[Array, "B T experts"], run: Run, dtype: DTypeLike
    ) -> Float[Array, "B T experts"]:
        """What experts are ranked by, from the router's logits, when activations have `dtype`."""
        logits = router_logits(logits, run).astype(jnp.float32)
        if self.selection_bias is None:
            return logits
        score = jax.nn.sigmoid if ("score", "sigmoid") in self.routing else jax.nn.softmax
        return score(logits) + self.selection_bias[...]
