"""A cache that is stored in the formats of the model's policy."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from gatework.formats import Precision
from gatework.formats.elements import Floats
from gatework.formats.stored import can_store, store
from gatework.formats.vocabulary import number_format
from gatework.layers.caches import Cache
from gatework.layers.delta import DeltaCache
from gatework.layers.kv_cache import KVCache
from gatework.layers.sites import policy_in_layer


def narrowed(model: Any, cache: Cache) -> Cache:
    """Of an empty cache. A layer whose values no narrower type can hold stays as it is."""
    pairs = enumerate(zip(model.layers, cache.layers, strict=True))
    layers = (
        _narrowed(own, policy_in_layer(model.precision, n, layer)) for n, (layer, own) in pairs
    )
    return dataclasses.replace(cache, layers=tuple(layers))


def _narrowed(cache: Any, policy: Precision) -> Any:
    def ends_in_its_format(*sites: str) -> bool:
        return all(policy.format_at(f"mixer.{site}") is None for site in sites)

    if isinstance(cache, KVCache) and policy.kv_cache is not None:
        if can_store(policy.kv_cache, cache.keys.dtype) and ends_in_its_format("keys", "values"):
            shapes = jax.eval_shape(functools.partial(store, format=policy.kv_cache), cache.keys)
            keys, values = (jax.tree.map(jnp.zeros_like, shapes) for _ in "kv")
            return dataclasses.replace(cache, keys=keys, values=values)
    elif isinstance(cache, DeltaCache) and ends_in_its_format("state"):
        format = number_format(policy.state)
        if isinstance(format, Floats) and format.bits == 16:
            return dataclasses.replace(cache, state=jnp.zeros(cache.state.shape, format.dtype))
    return cache
