"""Causal attention from a traced offset, on JAX's splash attention kernel.

Splash takes one sequence and a table of the key blocks that each block of queries visits. Here the
batch's rows are laid end to end, and the table is computed on the device. The query heads that
share a key head become rows of one head, so each key is read once for them all.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.arrays import pad_last
from gatework.pallas_kernels.launch import launcher
from gatework.pallas_kernels.tpu.tiles import LANES, SUBLANES, operand_dtype

_BLOCK_ROWS, _BLOCK_BYTES = 512, 2**18  # at most, of queries or of keys
# The table must fit in scalar memory, where its rows are padded to whole lanes.
_TABLE_ENTRIES = 2**16


def _blocks(q: Array, k: Array) -> tuple[int, int]:
    """How many query rows and how many keys make a block."""
    row_bytes = q.shape[3] * jnp.dtype(operand_dtype(q.dtype, k.dtype)).itemsize
    most = min(_BLOCK_ROWS, max(_BLOCK_BYTES // row_bytes // LANES, 1) * LANES)
    rows = q.shape[1] * q.shape[2] // k.shape[2]
    return min(pl.align_to(rows, 2 * SUBLANES), most), min(pl.align_to(k.shape[1], LANES), most)


def table_fits(q: Float[Array, "B T H D"], k: Float[Array, "B S Hk D"]) -> bool:
    queries, keys = _blocks(q, k)
    blocks = len(q) * pl.cdiv(q.shape[1] * q.shape[2] // k.shape[2], queries)
    return blocks * pl.align_to(pl.cdiv(k.shape[1], keys), LANES) <= _TABLE_ENTRIES


@launcher(by_row=4)
def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hk D"],
    v: Float[Array, "B S Hk D"],
    offsets: Int32[Array, " B"],
    *,
    scale: float,
    window: int | None,
) -> Float[Array, "B T H D"]:
    (batch, length, heads, size), key_heads = q.shape, k.shape[2]
    group, dtype = heads // key_heads, operand_dtype(q.dtype, k.dtype)
    queries, keys = _blocks(q, k)

    def end_to_end(x: Float[Array, "B rows Hk D"], block: int) -> Float[Array, "Hk all D"]:
        return jnp.moveaxis(pad_last(x.astype(dtype), block, 1, 1), 2, 0).reshape(
            key_heads, -1, size
        )

    rows = (q.astype(jnp.float32) * scale).reshape(batch, length, key_heads, group, size)
    rows = rows.swapaxes(2, 3).reshape(batch, -1, key_heads, size)
    tokens = jnp.arange(pl.align_to(length * group, queries)) // group
    places = jnp.minimum(offsets[:, None] + jnp.minimum(tokens, length - 1), k.shape[1] - 1)
    kernel = splash.SplashAttentionKernel(
        _table(places.reshape(batch, -1, queries), keys, pl.cdiv(k.shape[1], keys), window),
        None,
        None,
        block_sizes=splash.BlockSizes(queries, keys),
        mask_function=_visibility(window),
        mask_value=splash.DEFAULT_MASK_VALUE,
        is_mqa=False,
        save_residuals=False,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        interpret=False,
    )
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
        out: Any = kernel(end_to_end(rows, queries), end_to_end(k, keys), end_to_end(v, keys))
    out = out.reshape(key_heads, batch, -1, size)[:, :, : length * group]
    out = jnp.moveaxis(out.reshape(key_heads, batch, length, group, size), 0, 2)
    return out.reshape(q.shape).astype(q.dtype)


def _table(
    places: Int32[Array, "B blocks queries"], keys: int, key_blocks: int, window: int | None
) -> MaskInfo:
    earliest, latest = places[..., :1], places[..., -1:]
    first, width = jnp.zeros_like(earliest), key_blocks
    if window is not None:
        first = jnp.maximum(earliest - window + 1, 0) // keys
        width = min(pl.cdiv(window + places.shape[2], keys) + 1, key_blocks)
    visited, last = first + jnp.arange(width), latest // keys
    row_start = jnp.arange(len(places))[:, None, None] * key_blocks
    return MaskInfo(
        # A skipped visit names the block before it, and so fetches nothing.
        data_next=(row_start + jnp.minimum(visited, last)).reshape(1, -1, width),
        block_mask=(visited <= last).astype(jnp.int32).reshape(1, -1, width),
        q_sequence=(row_start * keys + places).ravel(),  # type: ignore[arg-type]
        mask_next=None,
        partial_mask_blocks=None,
    )


@functools.cache
def _visibility(window: int | None) -> Callable[[Array, Array], Array]:
    def sees(query: Array, key: Array) -> Array:
        return key <= query if window is None else (key <= query) & (query - key < window)

    return sees
