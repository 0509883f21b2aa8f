"""Register layouts, loads and stores that the kernels share."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Int32

from gatework import internals
from gatework.pallas_kernels.gpu.hardware import Ref

type Layout = Any

WARPS = 4
LANES = 32


def options(**settings: Any) -> plgpu.CompilerParams:
    """Compiler settings with layouts as written: inference rejects bit casts of scalars."""
    return plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, **settings)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, within: int = 0) -> Ref:
    """Shared memory as the tensor cores read it, copied from an array with `within` columns."""
    size = jnp.dtype(dtype).itemsize
    columns = math.gcd(128 // size, shape[-1], within)
    transforms = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(columns * size)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def tiled(tiles: tuple[tuple[int, ...], ...], warps: int, lanes: tuple[int, ...]) -> Layout:
    """A layout whose tiles may have axes of size 1, which Mosaic wants taken out."""
    tidy = internals.canonical_layout(tiles, warps, lanes)
    return plgpu.Layout.TILED(tidy.tiling, tidy.warp_dims, tidy.lane_dims, tidy.vector_dim)


def row_per_warp(vector: int = 1) -> Layout:
    """Rows are dealt to warps and columns to lanes, so reducing a row needs no shared memory."""
    return plgpu.Layout.TILED(
        plgpu.Tiling(((WARPS, LANES * vector), (vector,))),
        warp_dims=(-3,),
        lane_dims=(-2,),
        vector_dim=-1,
    )


def in_every_warp(vector: int = 1) -> Layout:
    """The last axis is dealt to lanes, and every warp holds a copy."""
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


def load(ref: Ref, layout: Layout) -> Array:
    """Reads in `layout`, whether or not the compiler can prove the access coalesced."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: Array) -> None:
    """The writing counterpart of `load`. Before JAX 0.12, plain assignment is that."""
    if hasattr(plgpu, "store") and value.ndim:
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
