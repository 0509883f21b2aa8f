"""Runs a model one layer at a time, with any site's value open to replacement.

Layers of one kind share one small program. So equal layers on equal inputs give equal bits, a
replaced value or weight compiles nothing, and only one layer's activations exist at once.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, DTypeLike, Float, Int, Int32

from gatework.formats import Precision
from gatework.layers import Decoder, decoder
from gatework.layers.placement import Placement, placement
from gatework.layers.run import Run, site_kinds
from gatework.layers.state import refusing_state
from gatework.ops import Routing, checks
from gatework.ops.backends import Backend

_LOGITS_AT_ONCE = 2**24
_LAB = "gatework.precision"

type Hidden = Float[Array, "B T hidden"]


def experiment[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """An entry point that takes models. Each runs on its own mesh, whatever the caller has set."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if checks.is_traced((args, list(kwargs.values()))):
            raise TypeError(f"{function.__name__} needs concrete values; call it outside jit.")
        with jax.set_mesh(None):
            return function(*args, **kwargs)

    return run


class Batch(NamedTuple):
    """Tokens with each row's padding moved to its end, as layers take them."""

    tokens: Int32[np.ndarray, "B T"]
    counts: Int32[np.ndarray, " B"] | None
    real: Bool[np.ndarray, "B T"]
    rows: Int[np.ndarray, " real"]  # where each real token was, in the order of `tokens[real]`
    positions: Int[np.ndarray, " real"]


def batch_of(op: str, tokens: Any, mask: Any, **models: Decoder) -> Batch:
    """Checks the models, and the tokens against each."""
    mask = jax.device_get(mask)
    for name, model in models.items():
        require_local_model(op, name, model)
        ids, known = model.checked(op, tokens, mask)
    unmasked = np.ones(ids.shape, bool) if known is None else np.asarray(known)
    if not unmasked.any():
        raise ValueError(f"{op}: mask is false everywhere; it must be true on real tokens.")
    counts = unmasked.sum(axis=1, dtype=np.int32)
    real = np.arange(counts.max()) < counts[:, None]
    packed = np.zeros(real.shape, np.int32)
    packed[real] = np.asarray(ids)[unmasked]
    return Batch(packed, None if real.all() else counts, real, *np.nonzero(unmasked))


def require_local_model(op: str, name: str, model: Decoder) -> None:
    decoder.require_model(op, model, name)
    if model.mesh is not None and model.mesh.is_multi_process:
        raise ValueError(f"{op}: {name} spans several processes; load it on one host's devices.")


class Stream(NamedTuple):
    """All that a layer reads."""

    x: Hidden
    extras: list[tuple[Array, ...]]  # each layer's further inputs
    # For each kind of attention, the latest layer to make keys and values, and its input.
    lenders: Mapping[str, tuple[int, Hidden]]


class Step(NamedTuple):
    sites: dict[str, Any]  # by kind, as computed: before any replacement
    merits: Float[Array, "B T experts"] | None  # what the router ranks its experts by
    stream: Stream


@dataclasses.dataclass(frozen=True)
class Walk:
    """With `decode`, layers take one token at a time through a cache."""

    model: Decoder
    batch: Batch
    dtype: DTypeLike  # of the activations
    decode: bool = False

    def embed(self) -> Hidden:
        return self._loose(_embed(self.model, self.batch.tokens, np.dtype(self.dtype)))

    def start(self, embedded: Hidden) -> Stream:
        x = embedded.astype(self.dtype)
        return Stream(x, self._loose(_extras(self.model, self.batch.tokens, x)), {})

    def layer(self, index: int, stream: Stream, forced: Mapping[str, Any] | None = None) -> Step:
        """`forced` maps kinds of site to the values that the rest of the layer gets instead."""
        forced, layer, policy = forced or {}, self.model.layers[index], self.model.precision

        def call(index: int, x: Hidden) -> _Call:
            return _Call(self.model.layers[index], x.astype(self.dtype), stream.extras[index])

        own, lender, lenders = call(index, stream.x), None, stream.lenders
        if (projects := getattr(layer.mixer, "projects", None)) == "q":
            lender = call(*lenders[layer.mixer.kind])
        elif projects:
            lenders = {**lenders, layer.mixer.kind: (index, stream.x)}

        values: dict[str, Any] = {
            k: forced.get(k, own.x).astype(self.dtype) for k in ("mixer", "ffn")
        }
        if "routing" in site_kinds(layer):
            zeros: Any = np.zeros((*own.x.shape[:2], layer.ffn.k), np.int32)
            values["routing"] = forced.get("routing", Routing(zeros, zeros.astype(np.float32)))
        formats = {kind: policy.format_at(f"layers.{index}.{kind}") for kind in site_kinds(layer)}
        policy = dataclasses.replace(
            policy, sites={k: f for k, f in formats.items() if f is not None}
        )
        chosen = {kind: np.bool_(kind in forced) for kind in values}
        settings = policy, self.model.backend, self.model.mesh, self.decode
        results = _layer(own, lender, values, chosen, self.batch.counts, *settings)
        sites, merits = self._loose(results)
        x = forced.get("residual", sites["residual"])
        return Step(sites, merits, Stream(x, stream.extras, lenders))

    def logits(self, x: Hidden) -> Iterator[Float[Array, "piece vocabulary"]]:
        """For the real tokens, in pieces."""
        rows = np.asarray(x)[self.batch.real].astype(self.dtype)
        return (self._loose(_logits(self.model, piece)) for piece in self.in_pieces(rows))

    def in_pieces(self, per_token: np.ndarray) -> list[np.ndarray]:
        at_once = max(_LOGITS_AT_ONCE // self.model.vocabulary, 1)
        return np.split(per_token, range(at_once, len(per_token), at_once))

    def _loose[T](self, results: T) -> T:
        """Off the model's mesh, so that a model on other devices can take them."""
        return results if self.model.mesh is None else jax.device_get(results)


@contextlib.contextmanager
def _running(module: nnx.Module, where: Placement) -> Iterator[None]:
    with placement(where), refusing_state(_LAB, module):
        yield


@functools.partial(jax.jit, static_argnums=2)
def _embed(model: Decoder, tokens: Array, dtype: np.dtype) -> Hidden:
    run = Run(tokens.shape[1], None, None, model.precision, model.backend, mesh=model.mesh)
    with _running(model, run.placement):
        return run.site("embed", model.embed(tokens, dtype).astype(dtype))


@jax.jit
def _extras(model: Decoder, tokens: Array, x: Hidden) -> list[tuple[Array, ...]]:
    with _running(model, Placement(model.backend, model.mesh)):
        return [extras for _, extras in model.layers_with_inputs(tokens, x)]


@jax.jit
def _logits(model: Decoder, x: Array) -> Array:
    with refusing_state(_LAB, model):
        return model.logits(x)


class _Call(NamedTuple):
    layer: Any
    x: Hidden
    extras: tuple[Array, ...]


class _Watched(nnx.Module):
    """Stands in for a router, and reports its logits."""

    def __init__(self, router: nnx.Module, report: Callable[[Array], None]) -> None:
        self.router, self.report = router, report

    def __call__(self, x: Array) -> Array:
        logits = self.router(x)  # type: ignore[operator]
        self.report(logits)
        return logits


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8))
def _layer(
    own: _Call,
    lender: _Call | None,
    values: dict[str, Any],
    chosen: dict[str, Array],
    counts: Array | None,
    policy: Precision,
    backend: Backend,
    mesh: Mesh | None,
    decode: bool,
) -> Any:
    batch, length = own.x.shape[:2]
    calls = [own] if lender is None else [lender, own]
    routed: list[Array] = []
    if "routing" in values:
        own.layer.ffn.router = _Watched(own.layer.ffn.router, routed.append)

    def advance(caches: list[Any], inputs: Any, values: Any, run: Run) -> Any:
        sites: dict[str, Any] = {}

        def tap(kind: str, value: Any) -> Any:
            # The barrier keeps what follows a site from changing how the site is compiled.
            sites[kind] = value = lax.optimization_barrier(value)
            if kind not in values:
                return value
            return jax.tree.map(functools.partial(jnp.where, chosen[kind]), values[kind], value)

        # A lender runs only to leave its keys and values in `run.shared`. XLA drops the rest.
        states = []
        for call, cache, (x, extras) in zip(calls, caches, inputs, strict=True):
            run = dataclasses.replace(run, tap=tap if call is own else None)
            layer = jax.tree.map(lambda weight: weight, call.layer)  # a copy for this trace
            with _running(layer, run.placement):
                x, state = layer(x, cache, run, *extras)
            states.append(state)
        run.site("residual", x)
        merits = own.layer.ffn.merits(routed[-1], policy, x.dtype) if routed else None
        return states, (sites, merits)

    inputs = [(call.x, call.extras) for call in calls]
    if not decode:
        run = Run(length, None, counts, policy, backend, mesh=mesh)
        return advance([None] * len(calls), inputs, values, run)[1]

    def one_token(caches: list[Any], step: Any) -> Any:
        place, inputs, values = step
        offsets = jnp.full(batch, place) if counts is None else jnp.minimum(place, counts)
        real = None if counts is None else (place < counts).astype(jnp.int32)
        return advance(caches, inputs, values, Run(1, offsets, real, policy, backend, mesh=mesh))

    caches = [call.layer.mixer.init_cache(batch, length, own.x.dtype) for call in calls]
    by_token = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], (inputs, values))
    results = lax.scan(one_token, caches, (jnp.arange(length, dtype=jnp.int32), *by_token))[1]
    return jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), results)
