"""The gated delta rule as a mixer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework import graphs, ops
from gatework.formats import Precision
from gatework.formats.elements import Floats
from gatework.formats.floats import wide
from gatework.formats.stored import without_gradient
from gatework.formats.vocabulary import number_format
from gatework.layers.caches import ByRow, MixerCache, Rows, shifted_back, shifted_in
from gatework.layers.convolution import ConvCache, Convolution
from gatework.layers.linear import Linear
from gatework.layers.mesh import Split
from gatework.layers.norm import RMSNorm
from gatework.layers.run import Run
from gatework.layers.weights import Blank
from gatework.ops import delta_layer
from gatework.ops.backends import Backend, invariant, on_a_gpu, portable
from gatework.ops.convolution import History
from gatework.ops.delta_journal import Journal, empty_journal, journaled_step
from gatework.ops.prepare_delta import Inputs, from_convolved, prepare_delta

type Pending = tuple[Array, ...]  # `Inputs` without the queries, whose outputs were given

_TOKENS, _STATE, _ROWS = "batch - heads", "batch heads", "batch"
_FEW_TOKENS = 16  # that a GPU takes sooner one by one than as a padded chunk
_INPUTS = tuple(f"mixer.{name}" for name in ("queries", "keys", "values", "decay", "beta"))
_INSIDE = *_INPUTS, "mixer.state", "mixer.heads"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeltaCache(ByRow):
    """A state cannot go back. So with a spare it lags, and the latest tokens wait in `pending`.

    A pending token of zeros leaves the state as it is. With a `journal` the state lags too.
    """

    conv: ConvCache
    state: Float[Array, "B Hv K V"]
    pending: Pending | None = None
    key_heads: int = dataclasses.field(default=1, metadata={"static": True})
    journal: Journal | None = None

    def put(self, rows: Rows, source: MixerCache) -> "DeltaCache":
        assert isinstance(source, DeltaCache)
        return super().put(rows, source.for_decoding() if self.journal else source)

    def for_decoding(self) -> "DeltaCache":
        journal = empty_journal(self.state, self.key_heads, self.conv.inputs.dtype)
        return dataclasses.replace(self, journal=journal)

    def narrowed(self, policy: Precision) -> "DeltaCache":
        format, rounded_again = number_format(policy.state), policy.format_at("mixer.state")
        if rounded_again is not None or not isinstance(format, Floats) or format.bits != 16:
            return self
        return dataclasses.replace(self, state=jnp.zeros(self.state.shape, format.dtype))

    def with_spare(self, tokens: int) -> "DeltaCache":
        batch, heads, key_size, value_size = self.state.shape
        dtype = self.conv.inputs.dtype
        # With one more, a step's tokens replace all that wait, and none has to be moved.
        keys = jnp.zeros((batch, tokens + 1, self.key_heads, key_size), dtype)
        gates = jnp.zeros((batch, tokens + 1, heads), wide(dtype))
        pending = keys, jnp.zeros((*gates.shape, value_size), dtype), gates, gates
        return dataclasses.replace(self, conv=self.conv.with_spare(tokens), pending=pending)

    def rewind(self, tokens: Int32[Array, " B"]) -> "DeltaCache":
        pending = jax.tree.map(lambda x: shifted_back(x, tokens), self.pending)
        return dataclasses.replace(self, conv=self.conv.rewind(tokens), pending=pending)


class GatedDelta(nnx.Module):
    """`in_proj` gives q, k and v (which pass through `conv`), the output gate, beta and dt."""

    sites = "mixer.in_proj.input", *_INSIDE, "mixer.out.input"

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
        state = jnp.zeros((batch, self.values[0], self.keys[1], self.values[1]), wide(dtype))
        return DeltaCache(ConvCache(self.conv.init_cache(batch, dtype)), state, None, self.keys[0])

    def placed(self, cache: DeltaCache, mesh: Mesh | None, batch: int) -> DeltaCache:
        constrain = self._split(mesh, batch).constrain
        conv, state = constrain(cache.conv, _ROWS), constrain(cache.state, _STATE)
        pending = constrain(cache.pending, _TOKENS)
        return dataclasses.replace(cache, conv=conv, state=state, pending=pending)

    def _split(self, mesh: Mesh | None, batch: int) -> Split:
        return Split(mesh, batch=batch, heads=self.keys[0])

    def __call__(
        self, x: Float[Array, "B T hidden"], cache: DeltaCache | None, run: Run
    ) -> tuple[Float[Array, "B T hidden"], DeltaCache]:
        cache = cache or self.init_cache(x.shape[0], 0, x.dtype)
        packed = run.project("mixer.in_proj", self.in_proj, x)
        packed = self._split(run.mesh, x.shape[0]).constrain(packed, _ROWS)
        out, cache = self._at_once(packed, cache, run) or self._in_turn(packed, cache, run)
        return run.project("mixer.out", self.out, out.reshape(*x.shape[:2], -1)), cache

    def _at_once(
        self, packed: Array, cache: DeltaCache, run: Run
    ) -> tuple[Array, DeltaCache] | None:
        """One kernel for a few tokens, unless something needs a value that it would hide."""
        own = self._has_own_convolution and type(self.norm) is RMSNorm
        plain = run.counts is None and run.mesh is None and on_a_gpu(run.backend)
        hides = run.precision.state != "float32" or any(map(run.wants, _INSIDE))
        replaced = cache.pending is None or cache.pending[0].shape[1] == run.length
        if hides or cache.journal or not (own and plain and replaced):
            return None
        settings = delta_layer.Settings(self.keys, self.norm.eps, self.norm.offset)
        tables = self.conv.weight, self.a_log, self.dt_bias, self.norm.weight
        weights = delta_layer.Weights(*(table[...] for table in tables))
        memory = delta_layer.Memory(cache.conv.inputs, cache.state, cache.pending or ())
        arrays = packed, memory, weights
        if cache.state.dtype != jnp.float32 or not delta_layer.has_kernel(settings, *arrays):
            return None
        out, (inputs, state, pending) = delta_layer.layer_step(settings, *arrays, run.backend)
        conv = ConvCache(inputs, cache.conv.spare)
        return out, DeltaCache(conv, state, pending or None, cache.key_heads)

    def _in_turn(self, packed: Array, cache: DeltaCache, run: Run) -> tuple[Array, DeltaCache]:
        split, projected = self._split(run.mesh, cache.state.shape[0]), run.spread(packed)
        inputs, history = self._inputs(projected, cache.conv.history, run, split)
        if any(map(run.wants, _INPUTS)):
            at_sites = (run.site(*pair, "spread") for pair in zip(_INPUTS, inputs, strict=True))
            inputs = Inputs(*at_sites).without_padding(run.counts)
        rule = functools.partial(_delta_rule, run.backend)
        mapped = split.map(rule, (_TOKENS, _STATE), (_TOKENS, _STATE))
        before = cache.state.astype(wide(packed.dtype))
        pending, journal = cache.pending, cache.journal
        if journal is not None:
            token, places = [x.squeeze(1) for x in inputs], run.positions[:, 0]
            out, state, journal = journaled_step(token, before, journal, places, run.backend)
            out = out[:, None]
        elif pending is None:
            out, state = mapped(inputs, before)
        else:
            out, state, pending = _lagging(mapped, inputs, before, pending, run)
        if cache.state.dtype != before.dtype:
            run.require_no_patch("mixer.state")
            state = without_gradient(state)
        state = _stored(state, before, run).astype(cache.state.dtype)
        out = run.site("mixer.heads", out, "spread")
        gate = packed[..., self.parts[0] : sum(self.parts[:2])]
        out = self.norm(run.pack(out))
        out = graphs.precise_swiglu(gate.reshape(out.shape), out)
        conv = cache.conv.after(projected[..., : self.parts[0]], history, run)
        return out, DeltaCache(conv, state, pending, cache.key_heads, journal)

    @property
    def _has_own_convolution(self) -> bool:
        return type(self.conv) is Convolution and self.conv.bias is None

    def _inputs(
        self, projected: Array, history: History, run: Run, split: Split
    ) -> tuple[Inputs, History]:
        tables, keys, counts = (self.a_log[...], self.dt_bias[...]), self.keys, run.counts
        # Left to itself, XLA would split the history by heads too.
        by_rows = None if run.mesh is None else lambda qkv: split.constrain(qkv, _ROWS)
        if self._has_own_convolution:
            arrays = projected, history, self.conv.weight[...], *tables
            return prepare_delta(
                *arrays, keys=keys, counts=counts, constrain=by_rows, backend=run.backend
            )
        # A user has put a module of their own in the convolution's place.
        convolved, history = self.conv(projected[..., : self.parts[0]], history, run)
        return from_convolved(convolved, projected, *tables, keys, counts, by_rows), history


def _stored(state: Array, before: Array, run: Run) -> Array:
    """The state as the policy and any patch leave it. A row that took no token keeps its own."""
    format = None if run.precision.state == "float32" else run.precision.state
    if format is None and not run.wants("mixer.state"):
        return state
    state = run.site("mixer.state", run.rounded("stored state", state, format, "state"), "state")
    return (
        state if run.counts is None else jnp.where(run.counts[:, None, None, None], state, before)
    )


def _lagging(
    rule: Callable[[Inputs, Array], tuple[Array, Array]],
    inputs: Inputs,
    state: Array,
    pending: Pending,
    run: Run,
) -> tuple[Array, Array, Pending]:
    """The outputs, and the state and pending tokens after them. As many tokens leave as come."""
    earlier = Inputs(pending[0], *pending)  # any query will do
    both = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), earlier, inputs)
    leaving = jax.tree.map(lambda x: x[:, : run.length], both).without_padding(run.counts)
    staying = jax.tree.map(lambda old, new: shifted_in(old, new, run.counts), earlier, inputs)
    out, state = rule(leaving, state)
    outs = jnp.concatenate([out, rule(staying, state)[0]], axis=1)
    if run.counts is None:
        return outs[:, -run.length :], state, staying[1:]
    places, counts = jnp.arange(outs.shape[1])[-run.length :], run.counts[:, None]
    places = jnp.where(places < counts, places, places - counts + run.length)
    out = jnp.take_along_axis(outs, places[..., None, None], axis=1, mode="clip")
    return out, state, staying[1:]


def _delta_rule(backend: Backend, inputs: Inputs, state: Array) -> tuple[Array, Array]:
    if (length := inputs.q.shape[1]) != 1 or invariant.value:
        few = on_a_gpu(backend) and not portable.value and length <= _FEW_TOKENS
        chunks: dict[str, Any] = {"chunk_size": 1} if few else {}
        return ops.gated_delta(*inputs, initial_state=state, backend=backend, **chunks)
    q, k, v, g, beta = (y[:, 0] for y in inputs)
    out, state = ops.gated_delta_step(q, k, v, g, beta, state, backend=backend)
    return out[:, None], state
