"""Rounds rows to fp8, each with its own scale, in the planes that a weight's codes have."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, Float32, UInt16

from gatework import internals
from gatework.formats.packing import TILE_WORDS
from gatework.pallas_kernels.arrays import pad_last, quotient_and_rest
from gatework.pallas_kernels.formula import Formula, Read
from gatework.pallas_kernels.gpu import vectors
from gatework.pallas_kernels.gpu.hardware import fused, interpreting, kernel, store_as, synchronize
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
_TILE = 2 * TILE_WORDS  # columns
_PIECE = 4096  # columns of a prologue at once. More take the registers of the other blocks
# Mosaic's own division is approximate, and would round some near ties the other way.
_DIVIDE = "div.rn.f32 $0, $1, $2;"
_TO_CODES = "{ .reg .b16 both; cvt.rn.satfinite.e4m3x2.f32 both, $2, $1; cvt.u32.u16 $0, both; }"


def encoded(
    inputs: list[Array],
    of_x: tuple[int, int],
    count: int,
    peak: float | None,
    before: Formula | None,
) -> tuple[Array, ...]:
    """The codes [count, tiles, 8] and the scales of `Scaled`, and the other results of `before`.

    Args:
        inputs: x alone, or the flat arrays of `before`, whose first result is a row.
        of_x: its rows and their size, which is a multiple of 128.
        count: the rows with their padding, a multiple of 64.
        peak: what the largest code stands for. With None it is each row's own.
    """
    real, size = of_x
    tiles = size // _TILE
    across = min(LANES, 1 << tiles.bit_length() - 1)
    in_a_warp, axis = (LANES // across, across, TILE_WORDS), int(tiles >= WARPS * LANES)
    shape = tuple(size * WARPS if n == axis else size for n, size in enumerate(in_a_warp))
    layout = tiled((shape, in_a_warp), warps=axis - 6, lanes=(-3, -2))
    (rows, span, _), by_row = shape, layout.reduce((1, 2))
    windows = pl.cdiv(tiles, span)

    def window_of(index: Array | int) -> pl.Slice:
        """The last moves back into bounds. What it repeats changes nothing."""
        return pl.ds(jnp.minimum(index * span, tiles - span), span)

    def fp8_codes_kernel(refs: list[Ref], codes_ref: Ref, scales_ref: Ref, *rest: Ref) -> None:
        own = pl.ds(first := lax.axis_index("block") * rows, rows)
        x_ref = _prologue(before, of_x, refs, first, rest) if before else refs[0].at[own]

        def slots_of(index: Array | int) -> list[Array]:
            return [load(x_ref.at[:, window_of(index), n], layout) for n in (0, 1)]

        if peak is None:
            sizes = (jnp.abs(slot) for index in range(windows) for slot in slots_of(index))
            peaks = functools.reduce(jnp.maximum, sizes)
            peaks = peaks.astype(jnp.float32).max(axis=2).max(axis=1)
        else:
            peaks = zeros((rows,), by_row) + peak
        scales = _divided(peaks, zeros((rows,), by_row) + _LARGEST, by_row)
        scales = jnp.where(peaks < math.inf, scales, math.nan)
        store(scales_ref.at[first if rows == 1 else own], scales.sum() if rows == 1 else scales)
        usable = jnp.where(scales >= jnp.finfo(jnp.float32).tiny, scales, 1.0)
        inverse = _divided(zeros((rows,), by_row) + 1, usable, by_row)
        divisors, inverses = (along(0, x, shape, layout) for x in (usable, inverse))

        @pl.loop(0, windows)  # which reads x again, or it would all stay in registers
        def _(index: Array) -> None:
            wide = [slot.astype(jnp.float32) for slot in slots_of(index)]
            wide = wide if peak is None else [jnp.clip(x, -peak, peak) for x in wide]
            ratios = [_quotients(x, divisors, inverses, layout) for x in wide]
            store(codes_ref.at[own, window_of(index)], _in_words(ratios, layout))

    row = tiles, 2, TILE_WORDS
    if not before:
        inputs = [pad_last(inputs[0].reshape(real, size), count, 1).reshape(count, *row)]
    kept = [jax.ShapeDtypeStruct((real, size), x) for x in before.dtypes[1:]] if before else []
    return kernel(
        fp8_codes_kernel,
        out_type=(
            jax.ShapeDtypeStruct((count, tiles, TILE_WORDS), jnp.uint16),
            jax.ShapeDtypeStruct((count,), jnp.float32),
            *kept,
        ),
        scratch_types=[plgpu.SMEM((rows, *row), before.dtypes[0])] if before else [],
        grid=(count // rows,),
        grid_names=("block",),
        # Safe: the inputs are only read, the outputs are only written, and x has its barrier.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(inputs)


def _prologue(
    before: Formula, of_x: tuple[int, int], refs: list[Ref], first: Array, results: Sequence[Ref]
) -> Ref:
    """Fills the last of `results` with a block's rows of x. Padding repeats the last row."""
    (count, size), (*kept_refs, x_ref) = of_x, results
    piece = size if before.has_sum else min(size, _PIECE)
    formula, pieces = before.of_size(piece), pl.cdiv(size, piece)

    @pl.loop(0, x_ref.shape[0] * pieces)
    def _(step: Array) -> None:
        index, start = quotient_and_rest(step, pieces)
        row, start = jnp.minimum(first + index, count - 1), jnp.minimum(start * piece, size - piece)

        def own(read: Read) -> Ref:
            whole = refs[read.array].size
            width = whole if whole == read.size else whole // count  # all rows may share it
            at = (row * width if width < whole else 0) + (start if read.size > 1 else 0)
            return refs[read.array].at[pl.ds(at, width - max(read.size - piece, 0))]

        by_array = {read.array: own(read) for read in before.reads}
        reads = vectors.loaded(formula, [by_array[n] for n in range(len(refs))])
        x, *kept = vectors.results(formula, reads, piece)
        tiles = quotient_and_rest(start, _TILE)[0], piece // _TILE
        store_as(x_ref.at[index, pl.ds(*tiles)], x)
        for ref, value in zip(kept_refs, kept, strict=True):
            place = ref.at[row, pl.ds(start, piece)]
            pl.when(first + index < count)(functools.partial(store, place, value))

    synchronize()
    return x_ref


def _divided(a: Array, b: Array, layout: Layout) -> Array:
    return a / lax.optimization_barrier(b) if interpreting() else _each(_DIVIDE, [a, b], layout)


def _quotients(a: Array, b: Array, inverse: Array, layout: Layout) -> Array:
    """`_divided` of finite values in three instructions: Markstein's step from a rounded 1 / b."""
    if interpreting():
        return _divided(a, b, layout)
    near = a * inverse
    return fused(fused(near, -b, a, layout), inverse, near, layout)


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
