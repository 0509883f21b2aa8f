"""The language model that every family builds."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Int32

from gatework import graphs
from gatework.formats import Precision
from gatework.layers import summary
from gatework.layers.basic import Embedding, Linear, RMSNorm
from gatework.layers.padding import Packing
from gatework.layers.run import Run, Tap
from gatework.layers.sharding import Split, for_caller, on_mesh
from gatework.ops import checks
from gatework.ops.backends import Backend, check_runnable

_FOREIGN_CACHE = "extend: cache must come from init_cache or extend of this model, in this dtype."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """What a model remembers of the tokens so far."""

    lengths: Int32[Array, " B"]  # unmasked tokens in each row
    layers: tuple[Any, ...]
    max_length: int = dataclasses.field(metadata={"static": True})


class Decoder(nnx.Module):
    """A causal language model. It passes through `jax.jit` and `jax.grad` as an argument.

    Attributes:
        config: the text model's `config.json`, with defaults filled in.
        generation_config: the checkpoint's `generation_config.json`.
        context: the most tokens that a row may hold.
    """

    def __init__(
        self,
        config: Any,
        layers: Iterable[Any],
        norm: RMSNorm,
        *,
        embed_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> None:
        self.vocabulary, hidden = config.size("vocab_size"), config.size("hidden_size")
        self.embed = Embedding(self.vocabulary, hidden, embed_scale)
        self.layers = nnx.List(layers)
        self.norm = norm
        tied = config.flag("tie_word_embeddings")
        self.head = nnx.data(None if tied else Linear(hidden, self.vocabulary, wide=True))
        self.logit_scale, self.logit_cap = logit_scale, logit_cap
        self.config, self.context = config, config.size("max_position_embeddings")
        self.generation_config: Mapping[str, Any] = type(config)({})
        self.precision = Precision()
        self.backend: Backend = "auto"
        self.mesh: Mesh | None = None
        self.remat = False

    @property
    def dtype(self) -> np.dtype:
        return self.norm.weight.dtype

    def __repr__(self) -> str:
        return summary.as_text(self) if summary.holds_arrays(self) else super().__repr__()

    __str__ = __repr__

    def _repr_html_(self) -> str | None:
        return summary.as_html(self) if summary.holds_arrays(self) else None

    def __call__(
        self, tokens: Int[ArrayLike, "B T"], *, mask: Bool[ArrayLike, "B T"] | None = None
    ) -> Float[Array, "B T vocabulary"]:
        """Float32 logits. `mask` is false on padding, where the logits mean nothing."""
        return _forward(self, *self.checked("model", tokens, mask))

    def init_cache(self, batch: int, max_length: int) -> Cache:
        batch = checks.count("init_cache", "batch", batch, minimum=1)
        max_length = checks.count("init_cache", "max_length", max_length, minimum=1)
        # Under jit a cache is made in its shards, where it would first be whole on one device.
        return (_empty_cache if self.mesh is None else _sharded_cache)(self, batch, max_length)

    def extend(
        self,
        tokens: Int[ArrayLike, "B T"],
        cache: Cache,
        *,
        mask: Bool[ArrayLike, "B T"] | None = None,
        last_only: bool = False,
        check: bool = True,
    ) -> tuple[Float[Array, "B T vocabulary"], Cache]:
        """Continues the rows in `cache`, which stays usable. Gives logits and a new cache.

        Args:
            last_only: gives [B, 1, vocabulary], for each row's last unmasked token.
            check: under jit, a full cache raises through a host callback. Without the check
                there is no callback, and a row that overflows gets NaN logits.
        """
        tokens, mask = self.checked("extend", tokens, mask)
        self._check_cache(cache, len(tokens))
        limit = min(cache.max_length, self.context)
        if not checks.is_traced((cache.lengths, mask)):
            added = tokens.shape[1] if mask is None else np.sum(np.asarray(mask), axis=1)
            _require_room(limit, np.asarray(cache.lengths) + added)
            check = False
        return _extend(self, tokens, cache, mask, limit, last_only, check)

    def checked(self, op: str, tokens: Any, mask: Any) -> tuple[Array, Array | None]:
        """Tokens and mask as arrays, or an error that says what is wrong with them."""
        check_runnable(op, self.backend, (tokens, mask, self.norm))
        if not checks.is_traced(tokens):
            tokens = _rectangular(op, "tokens", tokens)  # before a cast to int32 can wrap an id
            if tokens.dtype.kind == "U":
                raise TypeError(f"{op}: tokens is text; pass ids, as [tokenizer.encode(text)].")
        ids = checks.integers(op, "tokens", tokens)
        if ids.ndim != 2 or ids.size == 0:
            raise ValueError(f"{op}: tokens has shape {ids.shape}; expected [B, T], not empty.")
        if mask is not None:
            mask = mask if checks.is_traced(mask) else _rectangular(op, "mask", mask)
            mask = checks.booleans(op, "mask", mask)
            checks.shape(op, "mask", mask, ids.shape, "the shape of tokens")
        if not checks.is_traced(mask):
            real: Any = slice(None) if mask is None else np.asarray(mask)
            longest = ids.shape[1] if mask is None else real.sum(axis=1).max()
            if not jax.export.is_symbolic_dim(longest) and longest > self.context:
                raise ValueError(self.past_context(f"{op}: a row of {longest} tokens"))
            if not checks.is_traced(tokens):
                self.check_ids(op, "tokens", np.asarray(tokens)[real])
        return ids, mask

    def check_ids(self, op: str, name: str, ids: Any) -> None:
        meaning = f"an id from 0 to {self.vocabulary - 1}"
        checks.within(op, name, ids, lambda i: (i >= 0) & (i < self.vocabulary), meaning)

    def past_context(self, what: str) -> str:
        return f"{what} is past the model's context of {self.context} (max_position_embeddings)."

    def _check_cache(self, cache: Cache, batch: int) -> None:
        if not isinstance(cache, Cache):
            raise TypeError(_FOREIGN_CACHE)
        checks.shape("extend", "cache.lengths", cache.lengths, (batch,), "the batch of tokens")

    def advance(
        self,
        tokens: Int32[Array, "B T"],
        counts: Int32[Array, " B"] | None = None,
        cache: Cache | None = None,
        tap: Tap | None = None,
    ) -> tuple[Float[Array, "B T hidden"], Any]:
        """The layers alone, unchecked, on rows whose first `counts` tokens are real."""
        alike = cache is not None and tap is None and not self.precision.sites
        offsets = None if cache is None else cache.lengths
        run = Run(tokens.shape[1], offsets, counts, self.precision, self.backend, tap, self.mesh)
        if (real := run.real) is not None:
            tokens = jnp.where(real, tokens, 0)
        x, states = run.site("embed", self.embed(tokens, self.dtype)), []
        shared: dict[str, Any] = {}
        for index, (layer, extras) in enumerate(self.layers_with_inputs(tokens, x)):
            step: Any = functools.partial(_run_layer, run.in_layer(index))
            step = functools.partial(_traced_once, run) if alike else step
            step = jax.checkpoint(step) if self.remat and tap is None else step
            x, state, shared = step(layer, x, cache and cache.layers[index], shared, extras)
            states.append(state)
        if cache is None:
            return x, None
        lengths = cache.lengths + (run.length if counts is None else counts)
        return x, self.placed(Cache(lengths, tuple(states), cache.max_length))

    def placed(self, cache: Cache) -> Cache:
        """Every cache lies on the mesh alike, so a program that takes one is compiled once."""
        pairs, batch = zip(self.layers, cache.layers, strict=True), len(cache.lengths)
        states = tuple(layer.mixer.placed(state, self.mesh, batch) for layer, state in pairs)
        return Cache(Split(self.mesh).constrain(cache.lengths, ""), states, cache.max_length)

    def layers_with_inputs(
        self, tokens: Array, x: Array
    ) -> Iterable[tuple[Any, tuple[Array, ...]]]:
        """A family whose layers take more than the residual stream overrides this."""
        return ((layer, ()) for layer in self.layers)

    def logits(
        self, x: Float[Array, "*batch hidden"], tap: Tap | None = None
    ) -> Float[Array, "*batch vocabulary"]:
        x = self.norm(x)
        if self.head is None:
            logits = self.embed.times(x, "float32")
        else:
            logits = self.head(x).astype(jnp.float32)
        logits *= self.logit_scale
        if self.logit_cap is not None:
            logits = graphs.logit_softcap(logits, self.logit_cap)
        return Run(0, None, None, self.precision, self.backend, tap).site("logits", logits)


def require_model(op: str, model: object, name: str = "model") -> None:
    if not isinstance(model, Decoder):
        raise TypeError(
            f"{op}: {name} is a {type(model).__name__}; pass a model, such as gw.load(...)[0]."
        )


def _rectangular(op: str, name: str, rows: Any) -> np.ndarray:
    try:
        return np.asarray(rows)
    except ValueError:
        raise ValueError(
            f"{op}: the rows of {name} differ in length. Pad them, with mask false on the padding."
        ) from None


def _run_layer(
    run: Run, layer: Any, x: Array, cache: Any, shared: dict[str, Any], extras: tuple[Array, ...]
) -> tuple[Array, Any, dict[str, Any]]:
    run = dataclasses.replace(run, shared=dict(shared))
    x, cache = layer(x, cache, run, *extras)
    x = Split(run.mesh, batch=x.shape[0]).constrain(x, "batch")
    return run.site("residual", x), cache, run.shared


# Where no site is told apart by name, layers of one kind share a trace.
_traced_once = jax.jit(_run_layer)


def _empty_cache(model: Decoder, batch: int, max_length: int) -> Cache:
    layers = (layer.mixer.init_cache(batch, max_length, model.dtype) for layer in model.layers)
    return model.placed(Cache(jnp.zeros(batch, jnp.int32), tuple(layers), max_length))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sharded_cache(model: Decoder, batch: int, max_length: int) -> Cache:
    return on_mesh(model.mesh, _empty_cache, model, batch, max_length)


@jax.jit
def _forward(model: Decoder, tokens: Array, mask: Array | None) -> Array:
    def logits(model: Decoder, tokens: Array, mask: Array | None) -> Array:
        packing = Packing.of(mask)
        return model.logits(packing.unpack(model.advance(packing.pack(tokens), packing.counts)[0]))

    return for_caller(on_mesh(model.mesh, logits, model, tokens, mask))


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _extend(model: Decoder, *arguments: Any) -> tuple[Array, Cache]:
    logits, cache = on_mesh(model.mesh, _continue, model, *arguments)
    return for_caller(logits), cache


def _continue(
    model: Decoder,
    tokens: Array,
    cache: Cache,
    mask: Array | None,
    limit: int,
    last_only: bool,
    check: bool,
) -> tuple[Array, Cache]:
    own = jax.eval_shape(lambda: _empty_cache(model, len(tokens), cache.max_length))
    if _layout(cache) != _layout(own):
        raise TypeError(_FOREIGN_CACHE)
    packing = Packing.of(mask)
    x, cache = model.advance(packing.pack(tokens), packing.counts, cache)
    if not last_only:
        x = packing.unpack(x)
    elif packing.counts is None:
        x = x[:, -1:]
    else:
        x = x[jnp.arange(x.shape[0]), jnp.maximum(packing.counts - 1, 0), None]
    lengths = cache.lengths
    if check:
        fail = functools.partial(_require_room, limit)
        report = functools.partial(jax.pure_callback, fail, lengths, vmap_method="expand_dims")
        lengths = lax.cond((lengths > limit).any(), report, lambda lengths: lengths, lengths)
    x = jnp.where((lengths > limit)[:, None, None], jnp.nan, x)
    return model.logits(x), dataclasses.replace(cache, lengths=lengths)


def _layout(cache: Cache) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(cache.layers)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _require_room(limit: int, lengths: np.ndarray) -> np.ndarray:
    if (longest := np.asarray(lengths).max()) > limit:
        raise ValueError(
            f"extend: a row would hold {longest} tokens, but the cache's max_length and the "
            f"model's context allow {limit}. Give init_cache a larger max_length."
        )
    return lengths
