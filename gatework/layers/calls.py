"""The compiled programs behind `model(...)`, `init_cache` and `extend`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from gatework.layers import state
from gatework.layers.caches import Cache
from gatework.layers.mesh import for_caller, on_mesh
from gatework.layers.padding import Packing
from gatework.ops import checks

if TYPE_CHECKING:
    from gatework.layers.decoder import Decoder

type Tokens = Int32[Array, "B T"]
type Mask = Bool[Array, "B T"] | None
type Logits = Float[Array, "B T vocabulary"]

_FOREIGN_CACHE = "extend: cache must come from init_cache or extend of this model, in this dtype."


def program[R](function: Callable[..., R], **jit_options: Any) -> Callable[..., R]:
    """`function(model, ...)` under jit and on the model's mesh, with its modules' state carried."""

    def traced(parts: state.Flat["Decoder"], *arrays: Any, **static: Any) -> Any:
        call = functools.partial(state.tracked, function, **static)
        outcome = on_mesh(parts.module().mesh, call, parts, *arrays)
        # A cache only goes back to the model, so it stays on the model's mesh.
        return jax.tree.map(
            lambda x: x if _is_cache(x) else for_caller(x), outcome, is_leaf=_is_cache
        )

    traced.__name__ = getattr(function, "func", function).__name__
    jitted = jax.jit(traced, **jit_options)
    return lambda model, *arrays, **static: state.carried(
        model, jitted(state.flat(model), *arrays, **static)
    )


def _is_cache(value: object) -> bool:
    return isinstance(value, Cache)


@program
def forward(model: "Decoder", tokens: Tokens, mask: Mask) -> Logits:
    packing = Packing.of(mask)
    return model.logits(packing.unpack(model.advance(packing.pack(tokens), packing.counts)[0]))


def empty_cache(model: "Decoder", *, batch: int, max_length: int) -> Cache:
    layers = (layer.mixer.init_cache(batch, max_length, model.dtype) for layer in model.layers)
    return model.placed(Cache(jnp.zeros(batch, jnp.int32), tuple(layers), max_length))


# Under jit a cache is made in its shards, where it would first be whole on one device.
sharded_cache = program(empty_cache, static_argnames=("batch", "max_length"))


def extend(
    model: "Decoder", tokens: Tokens, cache: Cache, mask: Mask, last_only: bool, check: bool
) -> tuple[Logits, Cache]:
    if not isinstance(cache, Cache):
        raise TypeError(_FOREIGN_CACHE)
    checks.shape("extend", "cache.lengths", cache.lengths, (len(tokens),), "the batch of tokens")
    if not checks.is_traced((cache.lengths, mask)):
        added = tokens.shape[1] if mask is None else np.sum(np.asarray(mask), axis=1)
        _require_room(min(cache.max_length, model.context), np.asarray(cache.lengths) + added)
        check = False
    return _extend(model, tokens, cache, mask, last_only=last_only, check=check)


@functools.partial(program, static_argnames=("last_only", "check"))
def _extend(
    model: "Decoder", tokens: Tokens, cache: Cache, mask: Mask, *, last_only: bool, check: bool
) -> tuple[Logits, Cache]:
    own = jax.eval_shape(lambda: empty_cache(model, batch=len(tokens), max_length=cache.max_length))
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
    lengths, limit = cache.lengths, min(cache.max_length, model.context)
    if check:
        fail = functools.partial(_require_room, limit)
        report = functools.partial(jax.pure_callback, fail, lengths, vmap_method="expand_dims")
        lengths = lax.cond((lengths > limit).any(), report, lambda lengths: lengths, lengths)
    x = jnp.where((lengths > limit)[:, None, None], jnp.nan, x)
    return model.logits(x), dataclasses.replace(cache, lengths=lengths)


def _layout(cache: Cache) -> tuple[object, list[object]]:
    leaves, structure = jax.tree.flatten(cache.layers)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _require_room(limit: int, lengths: np.ndarray) -> np.ndarray:
    if (longest := np.asarray(lengths).max()) > limit:
        raise ValueError(
            f"extend: a row would hold {longest} tokens, but the cache's max_length and the "
            f"model's context allow {limit}. Give init_cache a larger max_length."
        )
    return lengths
