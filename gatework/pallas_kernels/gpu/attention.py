"""Attention of a few queries over a cache, with a fixed order of summation.

A block takes one key head of one row, and one split of the keys that the row holds. It computes
the transposed products, so that keys and values are the tensor cores' tall operand and the queries
may be only 8 wide. One warpgroup fetches tiles of keys and of values in turn, and one computes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from gatework.formats.packed import FORMATS
from gatework.pallas_kernels.arrays import added, pad_last
from gatework.pallas_kernels.gpu import copies
from gatework.pallas_kernels.gpu.hardware import (
    interpreting,
    kernel,
    shared_bytes,
    sm_count,
    store_transposed,
)
from gatework.pallas_kernels.gpu.products.dequantize import elements
from gatework.pallas_kernels.gpu.registers import (
    TILE_ROWS,
    Ref,
    along,
    iota,
    load,
    options,
    store,
    swizzled,
    zeros,
)
from gatework.pallas_kernels.gpu.tensor_cores import Product, multiply
from gatework.pallas_kernels.launch import launcher

_WGMMA = plgpu.Layout.WGMMA
_KEYS = 64  # in a tile
_MOST_QUERIES, _MOST_SUMS = 64, 8192  # for a block; its sums are 64 registers a thread
_RING_BYTES, _FEWEST_STAGES, _MOST_STAGES = 96 * 1024, 3, 8  # two blocks fit an SM
_MOST_SPLITS = 66  # more cost the merge what they save
_FEW_SPLITS, _SHORT_CACHE = 4, 1024  # for up to so many keys, more would not pay for a kernel
_HIDDEN = -1e30  # finite, so that a tile in which a query sees nothing gives no NaN


class _Work(NamedTuple):
    length: int  # tokens in a row
    group: int  # query heads that share a key head
    slots: int  # the most keys that a row holds
    scale: float
    window: int | None


class Tuning(NamedTuple):
    queries: int  # in a block: tokens times the query heads that share a key head
    splits: int  # of a row's keys
    stages: int  # tiles in flight


def _tuning(q: Float[Array, "B T H D"], key_heads: int, slots: int, key_bytes: int) -> Tuning:
    batch, length, heads, size = q.shape
    wanted = length * heads // key_heads
    most = min(_MOST_QUERIES, pl.next_power_of_2(_MOST_SUMS // size + 1) // 2)
    queries = min(max(pl.next_power_of_2(wanted), TILE_ROWS), most)
    blocks = batch * key_heads * pl.cdiv(wanted, queries)
    most = _FEW_SPLITS if slots <= _SHORT_CACHE else _MOST_SPLITS
    splits = min(max(sm_count() // blocks, 1), pl.cdiv(slots, _KEYS), most)
    tile, others = _KEYS * size * key_bytes, queries * (size + _KEYS) * q.dtype.itemsize
    stages = min(max(_RING_BYTES // tile, _FEWEST_STAGES), _MOST_STAGES)
    return Tuning(queries, splits, min(stages, (shared_bytes() - others) // tile))


def _attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hk D"] | Float[Array, "pool 64 Hk D"],
    v: Float[Array, "B S Hk D"] | Float[Array, "pool 64 Hk D"],
    offsets: Int32[Array, " B"],
    pages: Int32[Array, "B pages"] | None = None,
    *,
    scale: float,
    window: int | None,
    in_order: bool = False,
) -> Float[Array, "B T H D"]:
    """Query t sits at key `offsets + t`. D is a multiple of 64.

    Keys and values may be uint8, the bits of `float8_e4m3fn`, if D is a multiple of 128.
    With `in_order` a row's keys are not split, so a query's result is the same in any call.
    """
    (batch, length, heads, size), key_heads = q.shape, k.shape[2]
    k, v = (x.reshape(len(x), -1, key_heads * size) for x in (k, v))
    if coded := k.dtype == jnp.uint8:
        # Two codes to a word. The kernel takes all the even columns, and then all the odd ones.
        k, v = (
            lax.bitcast_convert_type(x.reshape(*x.shape[:2], -1, 2), jnp.uint16) for x in (k, v)
        )
        q = q.reshape(*q.shape[:3], -1, 2).swapaxes(3, 4).reshape(q.shape)
    k, v = (pad_last(x, _KEYS if x.shape[1] < _KEYS else TILE_ROWS, 1) for x in (k, v))
    slots, group = k.shape[1] * (1 if pages is None else pages.shape[1]), heads // key_heads
    work, tuning = (
        _Work(length, group, slots, scale, window),
        _tuning(q, key_heads, slots, 1 if coded else 2),
    )
    tuning = tuning._replace(splits=1) if in_order else tuning
    rows = q.reshape(batch, length, key_heads, group, size).swapaxes(1, 2)
    rows = rows.reshape(batch, key_heads, -1, size)
    if not copies.is_short(rows) or interpreting():  # `copies` moves a few rows unpadded
        rows = pad_last(rows, tuning.queries, 1)
    outs, logsumexps = _in_splits(rows, k, v, offsets, pages, work, tuning)
    out = outs[0] if tuning.splits == 1 else _merged(outs, logsumexps)
    out = out.swapaxes(-1, -2).reshape(batch, key_heads, -1, size)[:, :, : length * group]
    out = out.reshape(batch, key_heads, length, group, size).swapaxes(1, 2)
    out = out.reshape(*q.shape[:3], 2, -1).swapaxes(3, 4) if coded else out
    return out.reshape(q.shape).astype(q.dtype)


attention = launcher(by_row=4)(_attention)
over_pages = launcher(by_row=0)(_attention)


def _merged(
    outs: Float[Array, "splits blocks D queries"], logsumexps: Float[Array, "splits blocks queries"]
) -> Float[Array, "blocks D queries"]:
    """The splits' results, added in order. XLA fuses that into what follows, if they are few."""
    splits, blocks, size, _ = outs.shape

    def merged(parts: Any, logs: Any, spread: Callable[[Array], Array]) -> Array:
        best = functools.reduce(jnp.maximum, logs)
        shares = [jnp.exp(log - best) for log in logs]
        return added(map(jnp.multiply, parts, map(spread, shares))) * spread(1 / added(shares))

    def merge_splits_kernel(outs_ref: Ref, logsumexps_ref: Ref, merged_ref: Ref) -> None:
        block, part = lax.axis_index("block"), pl.ds(lax.axis_index("part") * _KEYS, _KEYS)
        logs = [load(logsumexps_ref.at[n, block], _WGMMA.reduce(0)) for n in range(splits)]
        parts = [load(outs_ref.at[n, block, part], _WGMMA) for n in range(splits)]
        spread = functools.partial(along, 1, shape=parts[0].shape, layout=_WGMMA)
        store(merged_ref.at[block, part], merged(parts, logs, spread))

    if splits <= _FEW_SPLITS:
        return merged(outs, logsumexps[:, :, None], lambda share: share)
    return kernel(
        merge_splits_kernel,
        out_type=jax.ShapeDtypeStruct(outs.shape[1:], outs.dtype),
        grid=(blocks, size // _KEYS),
        grid_names=("block", "part"),
        compiler_params=options(),
    )(outs, logsumexps)


def _in_splits(
    q: Float[Array, "B Hk tiles*queries D"],
    k: Float[Array, "B S Hk*D"],
    v: Float[Array, "B S Hk*D"],
    offsets: Int32[Array, " B"],
    pages: Int32[Array, "B pages"] | None,
    work: _Work,
    tuning: Tuning,
) -> tuple[Float[Array, "splits blocks D queries"], Float[Array, "splits blocks queries"]]:
    batch, key_heads, _, size = q.shape
    (length, group, slots, scale, window), (queries, splits, stages) = work, tuning
    tiles, shape, words = pl.cdiv(q.shape[2], queries), (_KEYS, queries), k.shape[2] // key_heads

    def attention_kernel(
        q_ref: Ref, k_ref: Ref, v_ref: Ref, offsets_ref: Ref, pages_ref: Ref | None, *refs: Ref
    ) -> None:
        out_ref, logsumexp_ref, q_smem, weights_smem, ring, q_loaded, loaded, consumed = refs
        row, split, tile, head = (lax.axis_index(n) for n in ("batch", "split", "tile", "head"))
        offset, first_query = offsets_ref[row], tile * queries
        # The splits share the keys that these queries see, however large the cache is.
        last_token = jnp.minimum(_div(first_query + queries - 1, group), length - 1)
        end = _div(jnp.minimum(offset + last_token, slots - 1), _KEYS) + 1
        oldest = 0 if window is None else offset + _div(first_query, group) - window + 1
        begin = _div(jnp.maximum(oldest, 0), _KEYS)
        span = _div(end - begin + splits - 1, splits)
        begin += split * span
        steps = jnp.maximum(jnp.minimum(span, end - begin), 0)

        def first_key(step: Array) -> Array:
            return (begin + step) * _KEYS

        def fetch(step: Array) -> None:
            if pages_ref is None:
                keys = row, pl.ds(first_key(step), _KEYS)
            else:
                page = jnp.maximum(pages_ref[row, begin + step], 0)
                keys = lax.rem(page, jnp.int32(len(k))), pl.ds(0, _KEYS)
            for half, ref in enumerate((k_ref, v_ref)):
                stage = lax.rem(2 * step + half, jnp.int32(stages))
                wait = functools.partial(plgpu.barrier_wait, consumed.at[stage])
                pl.when(2 * step + half >= stages)(wait)
                window = *keys, pl.ds(head * words, words)
                copies.fetch(ref, window, ring.at[stage], loaded.at[stage])

        def times_tile(turn: Array, right: Ref, plus: Array | None = None) -> Array:
            """Keys times the queries; or with `plus`, transposed values times the weights."""
            stage = lax.rem(turn, jnp.int32(stages))
            plgpu.barrier_wait(loaded.at[stage])
            left = ring.at[stage] if plus is None else ring.at[stage].T
            if words < size:
                slots = elements(plgpu.load(left, layout=_WGMMA), FORMATS["fp8"], _WGMMA)
                left = jnp.concatenate([x.astype(q.dtype) for x in slots], 1 if plus is None else 0)
            [result] = multiply(Product(left, right, plus=plus, transpose_right=True))
            if interpreting() or words < size:  # TMA does not wait for plain loads
                copies.commit()
            pl.when(turn + stages < 2 * steps)(lambda: plgpu.barrier_arrive(consumed.at[stage]))
            return result

        def absorb(step: Array, running: tuple[Array, ...]) -> tuple[Array, ...]:
            best, masses, out = running
            scores = times_tile(2 * step, q_smem) * scale
            key = iota(shape, 0, _WGMMA) + first_key(step)
            # Query n is of token n // group, so compare in units of a group.
            age = iota(shape, 1, _WGMMA) + first_query + (offset - key) * group
            seen = age >= 0 if window is None else (age >= 0) & (age < window * group)
            scores = jnp.where(seen, scores, _HIDDEN)
            # This maximum makes the warps meet, so none still reads the last step's weights.
            new_best = jnp.maximum(best, scores.max(axis=0))
            weights = jnp.exp(scores - along(1, new_best, shape, _WGMMA))
            store_transposed(weights_smem, weights)
            copies.commit()
            fade = jnp.exp(best - new_best)
            out = times_tile(2 * step + 1, weights_smem, out * along(1, fade, out.shape, _WGMMA))
            return new_best, masses * along(1, fade, shape, _WGMMA) + weights, out

        @pl.when(lax.axis_index("group") == 0)
        def _() -> None:
            copies.fetch(q_ref, (row, head, pl.ds(first_query, queries)), q_smem, q_loaded)
            plgpu.barrier_wait(q_loaded)
            if copies.is_short(q_ref):
                copies.commit()
            best = zeros((queries,), _WGMMA.reduce(0)) + _HIDDEN
            running = best, zeros(shape), zeros((size, queries))
            best, masses, out = lax.fori_loop(0, steps, absorb, running)
            mass = jnp.maximum(masses.sum(axis=0), 1.0)  # the best key weighs 1, if there is a key
            out *= along(1, 1.0 / mass, out.shape, _WGMMA)
            block = (row * key_heads + head) * tiles + tile
            store(out_ref.at[split, block], out.astype(out_ref.dtype))
            store(logsumexp_ref.at[split, block], best + jnp.log(mass))

        @pl.when(lax.axis_index("group") == 1)
        def _() -> None:
            pl.loop(0, steps)(fetch)
            copies.finish_fetching()

    blocks = splits, batch * key_heads * tiles
    return kernel(
        attention_kernel,
        out_type=(
            jax.ShapeDtypeStruct((*blocks, size, queries), q.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((*blocks, queries), jnp.float32),
        ),
        scratch_types=(
            swizzled((queries, size), q.dtype),
            swizzled((queries, _KEYS), q.dtype),
            swizzled((stages, _KEYS, words), k.dtype),
            plgpu.Barrier(),
            plgpu.Barrier(num_barriers=stages),
            plgpu.Barrier(num_barriers=stages),
        ),
        grid=(batch, splits, tiles, key_heads),
        grid_names=("batch", "split", "tile", "head"),
        num_threads=2,
        thread_name="group",
        compiler_params=options(),
    )(q, k, v, offsets, pages)


def _div(count: Array, size: int) -> Array:
    return lax.div(jnp.int32(count), jnp.int32(size))
