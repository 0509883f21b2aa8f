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
from gatework.formats.floats import wide
from gatework.formats.policy import is_inner
from gatework.layers import Decoder, decoder
from gatework.layers.placement import Placement, placement
from gatework.layers.run import Run
from gatework.layers.sites import layer_sites, policy_in_layer, sites_of
from gatework.layers.state import refusing_state
from gatework.ops import Routing, checks
from gatework.ops.backends import Backend
from gatework.transforms.probe import Probe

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

    def of_real(self, x: Any) -> np.ndarray:
        """[B, T, ...] without its padding. A state, with T = 1, is kept for rows with a token."""
        return np.asarray(x)[self.real[:, : x.shape[1]]]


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
    sites: dict[str, Any]  # the opened ones between the embedding and the first layer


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
    opened: frozenset[str] = frozenset()  # the inner sites to record, and to let be forced
    forces: bool = True  # without it, sites are only recorded, and a step has no merits

    def embed(self) -> Hidden:
        return self._loose(_embed(self.model, self.batch.tokens, np.dtype(self.dtype)))

    def start(self, embedded: Hidden) -> Stream:
        x, inner = embedded.astype(self.dtype), self.opened.intersection(sites_of(self.model))
        extras, sites = self._loose(_extras(self.model, self.batch.tokens, x, inner))
        return Stream(x, extras, {}, sites)

    def layer(self, index: int, stream: Stream, forced: Mapping[str, Any] | None = None) -> Step:
        """`forced` maps kinds of site to the values that the rest of the layer gets instead."""
        forced, layer = forced or {}, self.model.layers[index]

        def call(index: int, x: Hidden) -> _Call:
            own = self.model.layers[index]
            policy = policy_in_layer(self.model.precision, index, own)
            return _Call(own, x.astype(self.dtype), stream.extras[index], policy)

        own, lender, lenders = call(index, stream.x), None, stream.lenders
        if (projects := getattr(layer.mixer, "projects", None)) == "q":
            lender = call(*lenders[layer.mixer.kind])
        elif projects:
            lenders = {**lenders, layer.mixer.kind: (index, stream.x)}

        kinds = layer_sites(layer)
        inner = frozenset(k for k in kinds if is_inner(k) and f"layers.{index}.{k}" in self.opened)
        rest = self.batch.counts, inner, self.model.backend, self.model.mesh, self.decode
        values: dict[str, Any] = dict.fromkeys(("mixer", "ffn") if self.forces else (), own.x)
        if self.forces and "routing" in kinds:
            zeros: Any = np.zeros((*own.x.shape[:2], layer.ffn.k), np.int32)
            values["routing"] = Routing(zeros, zeros.astype(wide(own.x.dtype)))
        if self.forces and inner:
            shapes = _layer.eval_shape(own, lender, {}, {}, *rest)[0]
            values |= {kind: np.zeros(shapes[kind].shape, shapes[kind].dtype) for kind in inner}
        values = jax.tree.map(_like, values, {k: forced.get(k, x) for k, x in values.items()})
        chosen = {kind: np.bool_(kind in forced) for kind in values}
        sites, merits = self._loose(_layer(own, lender, values, chosen, *rest))
        x = forced.get("residual", sites["residual"])
        in_order = {kind: sites[kind] for kind in kinds if kind in sites}
        return Step(in_order, merits, stream._replace(x=x, lenders=lenders))

    def head_input(self, x: Hidden) -> Hidden:
        return self._loose(_head_input(self.model, x.astype(self.dtype)))

    def logits(
        self, x: Hidden, head_input: Hidden | None = None
    ) -> Iterator[Float[Array, "piece vocabulary"]]:
        """For the real tokens, in pieces. `head_input` forces that site, if it is opened."""
        rows, forced = (
            self.in_pieces(self.batch.of_real(y).astype(self.dtype))
            for y in (x, x if head_input is None else head_input)
        )
        chosen = np.bool_(head_input is not None) if "head.input" in self.opened else None
        for pair in zip(rows, forced, strict=True):
            yield self._loose(_logits(self.model, *pair, chosen))

    def in_pieces(self, per_token: np.ndarray) -> list[np.ndarray]:
        at_once = max(_LOGITS_AT_ONCE // self.model.vocabulary, 1)
        return np.split(per_token, range(at_once, len(per_token), at_once))

    def _loose[T](self, results: T) -> T:
        """Off the model's mesh, so that a model on other devices can take them."""
        return results if self.model.mesh is None else jax.device_get(results)


def _like(own: Any, forced: Any) -> Any:
    return forced.astype(own.dtype)


@contextlib.contextmanager
def _running(module: nnx.Module, where: Placement) -> Iterator[None]:
    with placement(where), refusing_state(_LAB, module):
        yield


@functools.partial(jax.jit, static_argnums=2)
def _embed(model: Decoder, tokens: Array, dtype: np.dtype) -> Hidden:
    run = Run(tokens.shape[1], None, None, model.precision, model.backend, mesh=model.mesh)
    with _running(model, run.placement):
        return run.site("embed", model.embedded(tokens, dtype, run).astype(dtype))


@functools.partial(jax.jit, static_argnums=3)
def _extras(
    model: Decoder, tokens: Array, x: Hidden, inner: frozenset[str]
) -> tuple[list[tuple[Array, ...]], dict[str, Any]]:
    probe = Probe(inner)
    run = Run(tokens.shape[1], None, None, model.precision, model.backend, probe, model.mesh)
    with _running(model, run.placement):
        return [extras for _, extras in model.layers_with_inputs(tokens, x, run)], probe.sites


@jax.jit
def _head_input(model: Decoder, x: Hidden) -> Hidden:
    probe = Probe(["head.input"])
    with refusing_state(_LAB, model):
        model.logits(x, probe)  # XLA drops the product
    return probe.sites["head.input"]


@jax.jit
def _logits(model: Decoder, x: Array, forced: Array, chosen: Array | None) -> Array:
    site = "head.input"
    with refusing_state(_LAB, model):
        return model.logits(
            x, None if chosen is None else Probe([site], {site: forced}, {site: chosen})
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Call:
    layer: Any
    x: Hidden
    extras: tuple[Array, ...]
    policy: Precision = dataclasses.field(metadata={"static": True})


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
    inner: frozenset[str],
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
        probe = Probe(inner, values, chosen)
        # A lender runs only to leave its keys and values in `run.shared`. XLA drops the rest.
        states = []
        for call, cache, (x, extras) in zip(calls, caches, inputs, strict=True):
            run = dataclasses.replace(
                run, precision=call.policy, tap=probe if call is own else None
            )
            layer = jax.tree.map(lambda weight: weight, call.layer)  # a copy for this trace
            with _running(layer, run.placement):
                x, state = layer(x, cache, run, *extras)
            states.append(state)
        run.site("residual", x)
        merits = own.layer.ffn.merits(routed[-1], run, x.dtype) if routed else None
        return states, (probe.sites, merits)

    inputs, policy = [(call.x, call.extras) for call in calls], own.policy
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
