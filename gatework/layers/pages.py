"""Keys and values in pages from one pool, so that a short row takes little memory."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from gatework.formats.stored import Stored
from gatework.layers.caches import Cache, MixerCache, Rows, fitted
from gatework.layers.kv_cache import HEADS, KVCache, Ring, Visible
from gatework.layers.mesh import Split
from gatework.layers.run import Run
from gatework.ops.attention import PAGE

type Table = Int32[Array, "B pages"]
type Pool = Float[Array, "pool PAGE Hk D"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """A token at position p is on page `table[row, p // PAGE]`. Where that is -1, it is dropped.

    A mesh splits the pool as it splits the rows, and a row's pages must lie in its own part.
    """

    keys: Pool | Stored
    values: Pool | Stored
    table: Table
    holds_all: ClassVar[bool] = True

    def take(self, rows: Rows) -> KVCache:
        def take(pool: Pool) -> Array:
            return pool[self.table[rows]].reshape(len(rows), -1, *pool.shape[2:])

        return jax.tree.map(take, KVCache(self.keys, self.values))

    def put(self, rows: Rows, source: MixerCache) -> Self:
        assert isinstance(source, KVCache)
        pages = self.table.at[rows].get(mode="fill", fill_value=-1)

        def put(pool: Pool, new: Array) -> Pool:
            new = fitted(new, pages.shape[1] * PAGE).reshape(*pages.shape, *pool.shape[1:])
            return pool.at[pages].set(new, mode="drop", wrap_negative_indices=False)

        keys, values = jax.tree.map(put, (self.keys, self.values), (source.keys, source.values))
        return type(self)(keys, values, self.table)

    def cleared(self, rows: Bool[Array, " B"]) -> Self:
        return self

    def with_spare(self, tokens: int) -> Self:
        return self

    def rewind(self, tokens: Int32[Array, " B"]) -> Self:
        return self

    def placed(self, split: Split) -> Self:
        keys, values = split.constrain((self.keys, self.values), HEADS)
        return type(self)(keys, values, split.constrain(self.table, "batch"))

    def append(self, new: KVCache, run: Run, split: Split) -> tuple[Visible, Self]:
        pages = jnp.take_along_axis(self.table, run.positions // PAGE, axis=1, fill_value=-1)
        written = pages if (real := run.real) is None else jnp.where(real, pages, -1)

        def write(pools: Any, pages: Array, slots: Array, new: Any) -> Any:
            own = jnp.where(pages < 0, len(pools[0]), pages % len(pools[0]))
            return jax.tree.map(lambda pool, x: pool.at[own, slots].set(x, mode="drop"), pools, new)

        keys, values = split.map(write, (HEADS, "batch", "batch", HEADS), HEADS)(
            (self.keys, self.values), written, run.positions % PAGE, (new.keys, new.values)
        )
        # A row that has run off its pages is finished, and need read nothing.
        offsets = jnp.where(pages[:, 0] < 0, 0, run.positions[:, 0])
        updated = dataclasses.replace(self, keys=keys, values=values)
        return Visible(keys, values, offsets, None, self.table), updated


def in_pages(cache: Cache, pool: int) -> Cache:
    """An empty cache with `pool` pages in each layer that keeps every token. No row has any yet."""

    def paged(layer: KVCache) -> Pages:
        batch, slots = layer.keys.shape[:2]
        zeros = jax.tree.map(lambda x: jnp.zeros((pool, PAGE, *x.shape[2:]), x.dtype), layer.keys)
        return Pages(zeros, zeros, jnp.full((batch, -(-slots // PAGE)), -1, jnp.int32))

    layers = (
        paged(layer) if isinstance(layer, KVCache) and not isinstance(layer, Ring) else layer
        for layer in cache.layers
    )
    return dataclasses.replace(cache, layers=tuple(layers))


def with_table(cache: Cache, table: Table) -> Cache:
    layers = (
        dataclasses.replace(layer, table=table) if isinstance(layer, Pages) else layer
        for layer in cache.layers
    )
    return dataclasses.replace(cache, layers=tuple(layers))
