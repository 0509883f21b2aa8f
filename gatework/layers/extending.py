"""`extend`: its checks, its program, and the form of it for a user's own loop."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gatework.layers import calls, state
from gatework.layers.caches import Cache
from gatework.layers.calls import Logits, Mask, Tokens
from gatework.layers.padding import Packing
from gatework.layers.patching import Patches, PatchLike, checked_patch, tap_for
from gatework.layers.stacking import Places, stacked, unstacked
from gatework.ops import checks

if TYPE_CHECKING:
    from gatework.layers.decoder import Decoder

_FOREIGN_CACHE = "extend: cache must come from init_cache or extend of this model, in this dtype."
_NOT_UNDER_JIT = "frozen_extend is for a loop in Python. Under jit, call model.extend."
_STATIC = "last_only", "check"

# By the id of a cache's lengths: no row is longer. Reading them would wait for the device.
_length_bounds: dict[int, int] = {}

type Extend = Callable[..., tuple[Logits, Cache]]


def extend(
    model: "Decoder",
    tokens: Any,
    cache: Cache,
    mask: Any,
    patch: PatchLike | None,
    *,
    donate: bool,
    **options: bool,
) -> tuple[Logits, Cache]:
    patches = checked_patch("extend", model, patch)
    run = functools.partial(_donating if donate else _keeping, model, patches)
    return _checked_call(model, run, tokens, cache, mask, donate, **options)


def frozen(model: "Decoder") -> Extend:
    parts = state.flat(model)
    if checks.is_traced(parts.leaves):
        raise TypeError(_NOT_UNDER_JIT)
    model, (weights, places) = parts.module(), stacked(parts.leaves)

    def call(
        tokens: Any,
        cache: Cache,
        *,
        mask: Any = None,
        last_only: bool = False,
        check: bool = True,
        donate: bool = False,
    ) -> tuple[Logits, Cache]:
        if checks.is_traced((tokens, mask, getattr(cache, "lengths", None))):
            raise TypeError(_NOT_UNDER_JIT)
        run = functools.partial(programs[donate], weights)
        return _checked_call(model, run, tokens, cache, mask, donate, last_only, check)

    programs = _frozen_programs(parts.structure, parts.graph, places)
    return call


@functools.lru_cache(maxsize=16)
def _frozen_programs(structure: Any, graph: Any, places: Places) -> list[Extend]:
    """Without and with donation. Neither hashes the model's structure again."""

    def run(leaves: list[Any], *arrays: Any, **static: Any) -> tuple[Logits, Cache]:
        model = state.Flat(leaves, structure, graph).module()
        with state.refusing_state("frozen_extend", model):
            return _extend(model, None, *arrays, **static)

    def extend(weights: list[Any], *arrays: Any, **static: Any) -> tuple[Logits, Cache]:
        leaves = unstacked(weights, places)
        model = state.Flat(leaves, structure, graph).module()
        return calls.on_its_mesh(model, functools.partial(run, **static), leaves, *arrays)

    options: Any = {"static_argnames": _STATIC, "compiler_options": calls.COMPILER_OPTIONS}
    return [jax.jit(extend, donate_argnums=donated, **options) for donated in ((), 2)]


def _checked_call(
    model: "Decoder",
    run: Extend,
    tokens: Any,
    cache: Cache,
    mask: Any,
    donate: bool,
    last_only: bool,
    check: bool,
) -> tuple[Logits, Cache]:
    tokens, mask = model.checked("extend", tokens, mask, wait=not donate, embedded=True)
    if not isinstance(cache, Cache):
        raise TypeError(_FOREIGN_CACHE)
    checks.shape("extend", "cache.lengths", cache.lengths, (len(tokens),), "the batch of tokens")
    if checks.is_traced((cache.lengths, mask)):
        return run(tokens, cache, mask, last_only=last_only, check=check)
    if isinstance(cache.lengths, jax.Array) and cache.lengths.is_deleted():
        raise ValueError("extend: cache was given up with donate=True. Use the one that it gave.")
    limit = min(cache.max_length, model.context)
    longest = _length_bounds.get(id(cache.lengths), limit) + tokens.shape[1]
    if longest > limit:
        added = tokens.shape[1] if mask is None else np.sum(np.asarray(mask), axis=1)
        # A copy, since on a CPU a view of the lengths would keep them from being donated.
        longest = int(_require_room(limit, np.array(cache.lengths) + added).max())
    logits, cache = run(tokens, cache, mask, last_only=last_only, check=False)
    if not checks.is_traced(cache.lengths):
        _length_bounds[id(cache.lengths)] = longest
        weakref.finalize(cache.lengths, _length_bounds.pop, id(cache.lengths), None)
    return logits, cache


def _extend(
    model: "Decoder",
    patches: Patches | None,
    tokens: Tokens,
    cache: Cache,
    mask: Mask,
    *,
    last_only: bool,
    check: bool,
) -> tuple[Logits, Cache]:
    empty = functools.partial(
        calls.empty_cache, model, batch=len(tokens), max_length=cache.max_length
    )
    own = (jax.eval_shape(functools.partial(empty, narrow=narrow)) for narrow in (False, True))
    if _layout(cache) not in map(_layout, own):
        raise TypeError(_FOREIGN_CACHE)
    arguments = tokens, cache, mask, last_only, check, patches
    return calls.in_one_step(model, tokens, lambda model: continued(model, *arguments))


def continued(
    model: "Decoder",
    tokens: Tokens,
    cache: Cache,
    mask: Mask,
    last_only: bool,
    check: bool,
    patches: Patches | None = None,
) -> tuple[Logits, Cache]:
    packing = Packing.of(mask)
    x, cache = model.advance(packing.pack(tokens), packing.counts, cache, tap_for(patches, packing))
    if not last_only:
        x = packing.unpack(x)
    elif packing.counts is None:
        x = x[:, -1:]
    else:
        x = x[jnp.arange(x.shape[0]), jnp.maximum(packing.counts - 1, 0), None]
    lengths, limit = cache.lengths, jax.core.min_dim(cache.max_length, model.context)
    if check:
        fail = functools.partial(_require_room, limit)
        report = functools.partial(jax.pure_callback, fail, lengths, vmap_method="expand_dims")
        lengths = lax.cond((lengths > limit).any(), report, lambda lengths: lengths, lengths)
    x = jnp.where((lengths > limit)[:, None, None], jnp.nan, x)
    return model.logits(x, tap_for(patches)), dataclasses.replace(cache, lengths=lengths)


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


_keeping = calls.patched_program(_extend, static_argnames=_STATIC)
_donating = calls.patched_program(_extend, static_argnames=_STATIC, donate_argnums=3)
