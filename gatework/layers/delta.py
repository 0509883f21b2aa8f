"""The gated delta rule as a mixer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, DTypeLike, Float

from gatework import graphs, ops
from gatework.formats import round_to
from gatework.layers.basic import Linear, RMSNorm, project
from gatework.layers.convolution import Convolution, History
from gatework.layers.run import Run
from gatework.layers.sharding import Split
from gatework.layers.weights import Blank
from gatework.ops.backends import Backend

_UNIT_EPS = 1e-6
_TOKENS: Any = "batch - heads"
_STATE: Any = "batch heads"
_ROWS: Any = "batch"


class DeltaCache(NamedTuple):
    conv: History
    state: Float[Array, "B Hv K V"]


class GatedDelta(nnx.Module):
    """`in_proj` gives q, k and v (which pass through `conv`), the output gate, beta and dt."""

    def __init__(
        self, hidden: int, keys: tuple[int, int], values: tuple[int, int], width: int, eps: float
    ) -> None:
        """`keys` and `values` are (heads, head size)."""
        self.keys, self.values = keys, values
        heads, value_width = values[0], values[0] * values[1]
        self.parts = 2 * keys[0] * keys[1] + value_width, value_width, heads, heads
        self.in_proj = Linear(hidden, *self.parts)
        self.conv = Convolution(self.parts[0], width)
        self.a_log = nnx.Param(Blank((heads,), mean=-2.0, std=1.5), float32=True)
        self.dt_bias = nnx.Param(Blank((heads,)), float32=True)
        self.norm = RMSNorm(values[1], eps)
        self.out = Linear(value_width, hidden, split_by="inputs")

    def init_cache(self, batch: int, max_length: int, dtype: DTypeLike) -> DeltaCache:
        state = jnp.zeros((batch, self.values[0], self.keys[1], self.values[1]), jnp.float32)
        return DeltaCache(self.conv.init_cache(batch, dtype), state)

    def placed(self, cache: DeltaCache, mesh: Mesh | None, batch: int) -> DeltaCache:
        return self._split(mesh, batch).constrain(cache, DeltaCache(_ROWS, _STATE))

    def _split(self, mesh: Mesh | None, batch: int) -> Split:
        return Split(mesh, batch=batch, heads=self.keys[0])

    def __call__(
        self, x: Float[Array, "B T hidden"], cache: DeltaCache | None, run: Run
    ) -> tuple[Float[Array, "B T hidden"], DeltaCache]:
        tokens, key_width = x.shape[:2], self.keys[0] * self.keys[1]
        history, state = cache or self.init_cache(x.shape[0], 0, x.dtype)
        split = self._split(run.mesh, x.shape[0])
        projected = split.constrain(project(self.in_proj, x), _ROWS)
        qkv, gate, strength, step = jnp.split(projected, np.cumsum(self.parts[:3]), -1)
        qkv, history = self.conv(qkv, history, run)
        qkv = split.constrain(jax.nn.silu(qkv), _ROWS)  # or XLA would split the history too
        q, k, v = jnp.split(qkv, [key_width, 2 * key_width], axis=-1)
        q, k = (_unit(y.reshape(*tokens, *self.keys)).astype(x.dtype) for y in (q, k))
        v = v.reshape(*tokens, *self.values).astype(x.dtype)
        g = -jnp.exp(self.a_log[...]) * jax.nn.softplus(step + self.dt_bias[...])
        beta = jax.nn.sigmoid(strength.astype(jnp.float32))
        if (real := run.real) is not None:
            # Padding is finite, so these two zeros leave the state as it is.
            g, beta = (jnp.where(real[..., None], y, 0) for y in (g, beta))

        rule = functools.partial(_delta_rule, run.backend)
        mapped = split.map(rule, (_TOKENS, _STATE), (_TOKENS, _STATE))
        out, state = mapped((q, k, v, g, beta), state)
        if run.precision.state != "float32":
            state = round_to(state, run.precision.state)
        out = graphs.precise_swiglu(gate, self.norm(out).reshape(gate.shape))
        return project(self.out, out), DeltaCache(history, state)


def _delta_rule(backend: Backend, inputs: Any, state: Array) -> tuple[Array, Array]:
    if inputs[0].shape[1] != 1:
        return ops.gated_delta(*inputs, initial_state=state, backend=backend)
    q, k, v, g, beta = (y[:, 0] for y in inputs)
    out, state = ops.gated_delta_step(q, k, v, g, beta, state, backend=backend)
    return out[:, None], state


def _unit(x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + _UNIT_EPS)
