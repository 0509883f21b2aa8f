"""Sorts (token, expert) pairs into tiles of rows that share an expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.formats.floats import wide
from gatework.ops.backends import kernels
from gatework.ops.row_sums import Weight

# The expert of each pair. A pair that is absent has the number of experts.
type Chosen = Int32[Array, "tokens k"]

_SHAPELESS_ROWS = 16


class Tiles(NamedTuple):
    tokens: Int32[Array, " rows"]  # an empty row reads token 0
    slots: Int32[Array, " pairs"]  # each pair's row; past the last for an absent pair
    experts: Int32[Array, " tiles"]
    used: Int32[Array, ""]  # the tiles from here on are empty

    def of_pairs(self, rows: Float[Array, "rows D"]) -> Float[Array, "pairs D"]:
        return rows.at[self.slots].get(mode="clip").astype(wide(rows.dtype))


def worth_sorting(pairs: int, k: int, count: int) -> bool:
    """On a GPU: whether enough pairs share an expert to pay for the kernels that sort them."""
    return pairs > max(k, count // 4)


def for_kernel(backend: str, chosen: Chosen, dtype: DTypeLike, *weights: Weight) -> Tiles:
    """Tiles that a backend's grouped product takes with each of these stacks of experts."""
    tile_rows, most_tiles = kernel_tiling(backend, chosen.size, dtype, *weights)
    return by_expert(chosen, weights[0].shape[0], most_tiles, tile_rows)


def kernel_tiling(backend: str, pairs: int, dtype: DTypeLike, *weights: Weight) -> tuple[int, int]:
    if backend == "tpu":
        sizes = kernels("tpu", "products")
        largest = sizes.most_rows(max(weight.shape[-1] for weight in weights), dtype)
    else:
        sizes = kernels("gpu", "products")
        largest = min(sizes.most_rows(dtype, weight) for weight in weights)
    return tiling(pairs, weights[0].shape[0], sizes.FEWEST_ROWS, largest)


def tiling(pairs: int, count: int, smallest: int, largest: int) -> tuple[int, int]:
    """The rows in a tile, and the most tiles that any routing can fill."""
    if jax.export.is_symbolic_dim(pairs):
        return _SHAPELESS_ROWS, pairs // _SHAPELESS_ROWS + jax.core.min_dim(count, pairs)
    # Half-empty tiles cost arithmetic and small ones cost weight reads: the mean load suits both.
    tile_rows = max(min(2 ** (pairs // count).bit_length() // 2, largest), smallest)
    return tile_rows, (pairs + min(count, pairs) * (tile_rows - 1)) // tile_rows


def by_expert(chosen: Chosen, count: int, tiles: int, tile_rows: int) -> Tiles:
    flat, pairs = chosen.ravel(), jnp.arange(chosen.size, dtype=jnp.int32)
    order, sizes = jnp.argsort(flat), jnp.bincount(flat, length=count)
    padded = -(-sizes // tile_rows) * tile_rows
    padding_before = jnp.cumsum(padded - sizes) - (padded - sizes)
    in_order = pairs + padding_before.at[flat[order]].get(mode="fill", fill_value=tiles * tile_rows)
    slots = jnp.zeros_like(flat).at[order].set(in_order.astype(jnp.int32), unique_indices=True)
    tokens = jnp.zeros_like(flat, shape=tiles * tile_rows)
    tokens = tokens.at[slots].set(pairs // chosen.shape[1], mode="drop")
    ends = jnp.cumsum(padded // tile_rows, dtype=jnp.int32)
    experts = jnp.searchsorted(ends, jnp.arange(tiles), "right", method="compare_all")
    return Tiles(tokens, slots, jnp.minimum(experts, count - 1).astype(jnp.int32), ends[-1])
