"""Rounds rows to fp8, each with its own scale, in the planes that a weight's codes have."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, Float, Float32, UInt16

from gatework import internals
from gatework.formats.packing import TILE_WORDS
from gatework.pallas_kernels.gpu.hardware import interpreting, kernel
from gatework.pallas_kernels.gpu.registers import (
    LANES,
    WARPS,
    Layout,
    Ref,
    along,
    load,
    options,
    store,
    tiled,
    zeros,
)

_LARGEST = 448.0
# Mosaic's own division is approximate, and would round some near ties the other way.
_DIVIDE = "div.rn.f32 $0, $1, $2;"
_TO_CODES = "{ .reg .b16 both; cvt.rn.satfinite.e4m3x2.f32 both, $2, $1; cvt.u32.u16 $0, both; }"


def encoded(
    x: Float[Array, "rows size"], peak: float | None
) -> tuple[UInt16[Array, "rows tiles 8"], Float32[Array, " rows"]]:
    """The codes and the scales of `Scaled`. Rows come in 64s, and their size is a multiple of 128.

    Args:
        peak: what the largest code stands for. With None it is each row's own.
    """
    count, tiles = len(x), x.shape[1] // (2 * TILE_WORDS)
    across = min(LANES, 1 << tiles.bit_length() - 1)
    in_a_warp, axis = (LANES // across, across, TILE_WORDS), int(tiles >= WARPS * LANES)
    shape = tuple(size * WARPS if n == axis else size for n, size in enumerate(in_a_warp))
    layout = tiled((shape, in_a_warp), warps=axis - 6, lanes=(-3, -2))
    (rows, span, _), by_row = shape, layout.reduce((1, 2))
    # The last window moves back into bounds. What it repeats changes nothing.
    windows = [pl.ds(min(first, tiles - span), span) for first in range(0, tiles, span)]

    def fp8_codes_kernel(x_ref: Ref, codes_ref: Ref, scales_ref: Ref) -> None:
        own = pl.ds(lax.axis_index("block") * rows, rows)
        held = [[load(x_ref.at[own, each, n], layout) for n in (0, 1)] for each in windows]
        if peak is None:
            peaks = functools.reduce(jnp.maximum, map(jnp.abs, jax.tree.leaves(held)))
            peaks = peaks.astype(jnp.float32).max(axis=2).max(axis=1)
        else:
            peaks = zeros((rows,), by_row) + peak
        scales = _divided(peaks, zeros((rows,), by_row) + _LARGEST, by_row)
        scales = jnp.where(peaks < math.inf, scales, math.nan)
        store(scales_ref.at[own.start if rows == 1 else own], scales.sum() if rows == 1 else scales)
        usable = jnp.where(scales >= jnp.finfo(jnp.float32).tiny, scales, 1.0)
        divisors = along(0, usable, shape, layout)
        for window, slots in zip(windows, held, strict=True):
            ratios = [_divided(slot.astype(jnp.float32), divisors, layout) for slot in slots]
            store(codes_ref.at[own, window], _in_words(ratios, layout))

    return kernel(
        fp8_codes_kernel,
        out_type=(
            jax.ShapeDtypeStruct((count, tiles, TILE_WORDS), jnp.uint16),
            jax.ShapeDtypeStruct((count,), jnp.float32),
        ),
        grid=(count // rows,),
        grid_names=("block",),
        # Safe: the input is only read, and the outputs are only written.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(x.reshape(count, tiles, 2, TILE_WORDS))


def _divided(a: Array, b: Array, layout: Layout) -> Array:
    return a / lax.optimization_barrier(b) if interpreting() else _each(_DIVIDE, [a, b], layout)


def _in_words(ratios: list[Array], layout: Layout) -> UInt16[Array, "*shape"]:
    """Two codes to a word: to nearest, and saturating."""
    if interpreting():
        both = jnp.clip(jnp.stack(ratios, axis=-1), -_LARGEST, _LARGEST)
        return lax.bitcast_convert_type(both.astype(jnp.float8_e4m3fn), jnp.uint16)
    return lax.bitcast_convert_type(_each(_TO_CODES, ratios, layout), jnp.uint32).astype(jnp.uint16)


def _each(instruction: str, pair: list[Array], layout: Layout) -> Float32[Array, "*shape"]:
    """An instruction of two float32 operands, for every element."""

    def applied(*registers: ir.Value) -> ir.Value:
        kind: Any = ir.VectorType(registers[0].type)
        operands = ([vector.extract(x, [], [at]) for x in registers] for at in range(*kind.shape))
        results = [llvm.inline_asm(kind.element_type, x, instruction, "=f,f,f") for x in operands]
        return vector.from_elements(kind, results)

    result = plgpu.ShapeDtypeStruct(pair[0].shape, pair[0].dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout, layout), return_type=result)
    def each_register(_: Any, a: Any, b: Any) -> Any:
        registers = np.vectorize(applied, otypes=[object])(a.registers, b.registers)
        return internals.from_registers(registers, a.layout)

    return each_register(*pair)
