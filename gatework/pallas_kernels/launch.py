"""Makes a function that calls kernels work under `vmap`, `shard_map` and 64-bit mode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gatework import internals
from gatework.pallas_kernels.varying import varying_like

type Launch = Callable[..., Any]


def launcher(*, by_row: int) -> Callable[[Launch], Launch]:
    """For a function of arrays, with static keywords.

    Args:
        by_row: how many of the first arguments have, like the results, a leading axis of
            independent rows. `vmap` over only those makes more rows. Any other `vmap` is a loop.
    """

    def decorate(function: Launch) -> Launch:
        @functools.wraps(function)
        def launch(*arrays: Any, **settings: Any) -> Any:
            return _launch(functools.partial(function, **settings), by_row, arrays)

        return launch

    return decorate


def _launch(function: Launch, by_row: int, arrays: Any) -> Any:
    @jax.custom_batching.custom_vmap
    def call(*arrays: Any) -> Any:
        # Mosaic takes no 64-bit index, and JAX's own kernels do not pass shard_map's checks.
        with jax.enable_x64(False), internals.without_shard_map_checks():
            results = jax.jit(function)(*arrays)
        return varying_like(results, arrays)

    @call.def_vmap
    def call_many(size: int, mapped: list[Any], *arrays: Any) -> Any:
        def take(index: Any) -> Any:
            return jax.tree.map(lambda x, m: x[index] if m else x, arrays, tuple(mapped))

        if any(jax.tree.leaves(mapped[by_row:])):
            results = lax.map(lambda index: call(*take(index)), jnp.arange(size))
        else:
            results = _as_more_rows(call, size, by_row, arrays, mapped)
        return results, jax.tree.map(lambda _: True, results)

    return call(*arrays)


def _as_more_rows(call: Launch, size: int, by_row: int, arrays: Any, mapped: list[Any]) -> Any:
    stacked = jax.tree.map(lambda x, m: x if m else x[None], list(arrays[:by_row]), mapped[:by_row])
    rows = max(x.shape[1] for x in jax.tree.leaves(stacked))  # an argument may have 1 for all

    def merge(x: Any) -> Any:
        return jnp.broadcast_to(x, (size, rows, *x.shape[2:])).reshape(-1, *x.shape[2:])

    results = call(*jax.tree.map(merge, stacked), *arrays[by_row:])
    return jax.tree.map(lambda x: x.reshape(size, rows, *x.shape[1:]), results)
