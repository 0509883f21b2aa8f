"""Register layouts, loads and stores that the kernels share."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Int32

from gatework import internals

type Ref = Any
type Layout = Any

WARPS = 4  # in a warpgroup
LANES = 32  # in a warp
SWIZZLE_BYTES = 128  # the widest swizzle
TILE_ROWS = 8  # of swizzled memory


def options(**settings: Any) -> plgpu.CompilerParams:
    """Lane semantics, with explicit layouts. Layout inference rejects bit casts of scalars."""
    return plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, **settings)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, within: int = 0) -> Ref:
    """Shared memory as the tensor cores read it, copied from an array with `within` columns."""
    return plgpu.SMEM(shape, dtype, transforms=swizzling(shape[-1], dtype, within))


def swizzling(width: int, dtype: DTypeLike, within: int) -> tuple[Any, Any]:
    columns = math.gcd(SWIZZLE_BYTES // jnp.dtype(dtype).itemsize, width, within)
    swizzle = plgpu.SwizzleTransform(columns * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    return plgpu.TilingTransform((TILE_ROWS, columns)), swizzle  # type: ignore[abstract]


def tiled(tiles: tuple[tuple[int, ...], ...], warps: int, lanes: tuple[int, ...]) -> Layout:
    """A tiled layout whose tiles may have axes of size 1."""
    tidy = internals.canonical_layout(tiles, warps, lanes)
    return plgpu.Layout.TILED(tidy.tiling, tidy.warp_dims, tidy.lane_dims, tidy.vector_dim)


def row_per_warp(vector: int = 1) -> Layout:
    """A row is in one warp, across its lanes, so reducing a row needs no shared memory."""
    return plgpu.Layout.TILED(
        plgpu.Tiling(((WARPS, LANES * vector), (vector,))),
        warp_dims=(-3,),
        lane_dims=(-2,),
        vector_dim=-1,
    )


def in_every_warp(vector: int = 1) -> Layout:
    """The last axis is spread over the lanes, and every warp holds a copy."""
    return plgpu.Layout.TILED(
        plgpu.Tiling(((LANES * vector,), (vector,))),
        warp_dims=(plgpu.Replicated(WARPS),),
        lane_dims=(-2,),
        vector_dim=-1,
    )


def iota(shape: tuple[int, ...], axis: int, layout: Layout) -> Int32[Array, "..."]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def along(axis: int, vector: Array, shape: tuple[int, ...], layout: Layout) -> Array:
    """A tile that varies along `axis` as `vector` does."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def zeros(shape: tuple[int, ...], layout: Layout = plgpu.Layout.WGMMA) -> Array:
    """Float32 zeros, by default as the tensor cores accumulate."""
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def load(ref: Ref, layout: Layout) -> Array:
    """Reads in `layout`, whether or not the compiler can prove the access coalesced."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: Array) -> None:
    """The writing counterpart of `load`. Before JAX 0.12, plain assignment is that."""
    if hasattr(plgpu, "store") and value.ndim:
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
