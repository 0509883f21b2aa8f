"""Top-k, top-p and min-p sampling.

A cluster of blocks holds one row on the chip: logits in registers, weights in shared memory.
Without clusters, one block reads a row that is too long for it again in every pass.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.arrays import (
    INT_MAX,
    in_sorting_order,
    ordered_bits,
    pad_last,
    round_up,
)
from gatework.pallas_kernels.gpu.hardware import ClusterMemory, interpreting, is_hopper, kernel
from gatework.pallas_kernels.gpu.registers import (
    LANES,
    WARPS,
    Ref,
    iota,
    load,
    options,
    row_per_warp,
)
from gatework.pallas_kernels.gpu.sample.draw import draw
from gatework.pallas_kernels.gpu.sample.search import Exchange
from gatework.pallas_kernels.gpu.sample.slabs import FLOAT_TINY, Held, Slab, Slabs, Streamed

_THREADS = WARPS * LANES
_MAX_BLOCKS = 8  # the largest portable cluster
_TILES_FOR_ONE_BLOCK = 64  # a tile is one token for each thread
_SLAB_TILES = 16  # reduced at once; more would spill registers
_COUNTED_ROWS = 5  # up to which comparing all pairs of tiles is quicker than sorting them
_SORTED_AT_ONCE = 512  # tiles. XLA sorts four such runs and then their winners faster than 2048


def _best_tiles(logits: Float[Array, "rows tiles 4 32"], count: int) -> Int32[Array, "rows count"]:
    """The tiles with the highest maxima, the first of equals: they hold the best tokens."""
    ranks = ~ordered_bits(in_sorting_order(logits).max(axis=(2, 3)))
    if len(ranks) <= _COUNTED_ROWS:
        tiles, own, others = jnp.arange(ranks.shape[1]), ranks[:, :, None], ranks[:, None]
        ahead = jnp.where(tiles < tiles[:, None], others <= own, others < own)
        at_place = ahead.sum(axis=2, dtype=jnp.int32)[:, None] == jnp.arange(count)[:, None]
        return jnp.where(at_place, tiles, 0).sum(axis=2, dtype=jnp.int32)
    if count < _SORTED_AT_ONCE // 2 < ranks.shape[1] // 2:
        ranks = pad_last(ranks, _SORTED_AT_ONCE, value=INT_MAX)
        parts = (len(ranks), -1, _SORTED_AT_ONCE)
        keys = (x.reshape(parts) for x in (ranks, lax.broadcasted_iota(jnp.int32, ranks.shape, 1)))
        ranks, tiles = (x[..., :count].reshape(len(x), -1) for x in _sorted(*keys))
    else:
        tiles = lax.broadcasted_iota(jnp.int32, ranks.shape, 1)
    return _sorted(ranks, tiles)[1][:, :count]


def _sorted(*keys: Array) -> tuple[Array, ...]:
    return lax.sort(keys, is_stable=False, num_keys=len(keys))


@functools.partial(jax.jit, static_argnames=("top_k", "cuts_nucleus", "slack"))
def sample(
    logits: Float[Array, "rows vocabulary"],
    settings: Float[Array, "4 rows"],
    labels: Int32[Array, "rows vocabulary"] | None,
    *,
    top_k: int,
    cuts_nucleus: bool,
    slack: float,
) -> Int32[Array, " rows"]:
    """`settings` is uniform, temperature, top_p and min_p. Gives positions, or their labels.

    A row with nothing to choose, or with a NaN uniform, gives -1.
    """
    logits = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _THREADS)), constant_values=-jnp.inf)
    logits = logits.reshape(len(logits), -1, WARPS, LANES)
    kept = None
    if 0 < 4 * top_k <= logits.shape[1]:
        kept = _best_tiles(logits, top_k)
        logits = jnp.take_along_axis(logits, kept[..., None, None], axis=1, mode="clip")
    rows, tiles = logits.shape[:2]
    blocks = min(pl.next_power_of_2(pl.cdiv(tiles, _TILES_FOR_ONE_BLOCK)), _MAX_BLOCKS)
    groups, streams = 4 if blocks > 1 else 2, blocks > 1 and not is_hopper()
    if interpreting() and blocks > 1:
        blocks, groups = 2, 1  # the interpreter deadlocks on many more warpgroups than cores
    blocks = 1 if streams else blocks
    span, layout = pl.cdiv(tiles, blocks * groups), row_per_warp()
    span = round_up(span, _SLAB_TILES) if streams else span
    mailbox_shape = (2, max(4 * groups * WARPS, LANES))  # up to four values from each warp

    def sample_kernel(
        logits_ref: Ref,
        settings_ref: Ref,
        kept_ref: Ref | None,
        labels_ref: Ref | None,
        out_ref: Ref,
        stand_in_ref: Ref,
        weights_smem: Ref,
        mailbox_smem: Ref,
        barrier: Ref,
    ) -> None:
        row = lax.axis_index("row")
        mailbox = ClusterMemory(mailbox_smem, stand_in_ref.at[row], "block")
        exchange = Exchange(mailbox, barrier, blocks, groups)
        owned = (exchange.block * groups + exchange.group) * span

        def slab(first: Any, size: int = _SLAB_TILES) -> Slab:
            # A slab past the end is moved back to stay in bounds, and masks its neighbour's tiles.
            start = jnp.minimum(owned + first, tiles - size)

            def positions() -> Array:
                tiles = [start + index for index in range(size)]
                tiles = tiles if kept_ref is None else [kept_ref[row, tile] for tile in tiles]
                warp, lane = (iota((1, WARPS, LANES), axis, layout) for axis in (1, 2))
                within = (warp * LANES + lane).astype(jnp.float32)
                return jnp.concatenate([within + (n * _THREADS).astype(jnp.float32) for n in tiles])

            x = load(logits_ref.at[row, pl.ds(start, size)], layout).astype(jnp.float32)
            x = jnp.where(jnp.abs(x) < FLOAT_TINY, 0.0, x)
            mine = iota(x.shape, 0, layout) >= owned + first - start
            x = jnp.where((x == x) & mine, x, -jnp.inf)
            weights = None if streams else weights_smem.at[exchange.group, pl.ds(first, size)]
            return Slab(x, weights, positions)

        slabs: Slabs[Slab]
        if streams:
            slabs = Streamed(lambda index: slab(index * _SLAB_TILES), span // _SLAB_TILES)
        else:
            firsts = range(0, span, _SLAB_TILES)
            slabs = Held([slab(first, min(_SLAB_TILES, span - first)) for first in firsts])
        settings = [settings_ref[index, row] for index in range(4)]
        drawn = draw(exchange, slabs, settings, top_k, cuts_nucleus, slack)

        @pl.when(owned == 0)
        def _() -> None:
            token = jnp.maximum(drawn.astype(jnp.int32), 0)
            if labels_ref is not None:
                token = labels_ref[row, token]
            out_ref[row] = jnp.where(drawn >= 0, token, -1)

        exchange.leave()

    barrier: Any = plgpu.Barrier(num_arrivals=groups)
    axes: dict[str, Any] = {"grid": (rows, 1), "grid_names": ("row", "block")}
    if blocks > 1:
        barrier = plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=groups)
        axes = {"grid": (rows,), "grid_names": ("row",)}
        axes |= {"cluster": (blocks,), "cluster_names": ("block",)}
    tokens, _ = kernel(
        sample_kernel,
        out_type=(
            jax.ShapeDtypeStruct((rows,), jnp.int32),
            jax.ShapeDtypeStruct((rows, blocks, *mailbox_shape), jnp.float32),
        ),
        scratch_types=(
            None if streams else plgpu.SMEM((groups, span, WARPS, LANES), jnp.float32),
            plgpu.SMEM(mailbox_shape, jnp.float32),
            barrier,
        ),
        num_threads=groups,
        thread_name="group",
        compiler_params=options(),
        **axes,
    )(logits, settings, kept, labels)
    return tokens
