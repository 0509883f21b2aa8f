"""How the product kernel cuts up its work."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, DTypeLike, Float

from gatework.formats import Quantized
from gatework.formats.packing import PLANAR_BITS
from gatework.pallas_kernels.gpu.hardware import is_hopper, shared_bytes, sm_count

type Stack = Float[Array, "E out in"] | Quantized

FEWEST_ROWS = 8  # the narrowest right operand of the tensor cores
WORKERS = 2  # warpgroups that multiply

_FEWEST_FACTORS = 8  # in a copy
_MEMORY_BOUND_ROWS = 32  # a tile of up to this many rows waits for memory, not for arithmetic
_MOST_EXPERT_ROWS = 128
_MOST_PORTABLE_ROWS = 64  # without a Hopper, workers cannot take the fetcher's registers
_MOST_SPLITS = 8
_MOST_TOGETHER = 8  # tiles

# An H100's speeds, for the estimate that chooses a tiling.
_CHIP_BYTES_PER_NS = 3000
_SM_BYTES_PER_NS = 28
_SM_FLOPS_PER_NS = 5500
_ADDING_KERNEL_NS = 1500  # to start the kernel that adds the splits
_EPILOGUE_NS = 1000  # to write one tile's results


class Tiling(NamedTuple):
    rows: int  # of x, in a tile
    outputs: int  # for each worker
    step: int  # columns in a stage of the pipeline
    slab: int  # columns that are dequantized before they are multiplied
    stages: int  # at most
    splits: int  # ranges of columns, whose float32 sums XLA adds
    workers: int = WORKERS


def taken_together(tiles: int) -> int:
    """The tiles of rows that neighbouring blocks take, and so find one weight in the L2 cache."""
    return max(n for n in range(1, _MOST_TOGETHER + 1) if tiles % n == 0)


def needs_float32(x: DTypeLike, weight: Stack) -> bool:
    return x == jnp.float32 or not (isinstance(weight, Quantized) or weight.dtype == x)


def most_rows(x: DTypeLike, weight: Stack) -> int:
    """In an expert's tile, which may be partly empty."""
    if needs_float32(x, weight):
        return _MEMORY_BOUND_ROWS
    return _MOST_EXPERT_ROWS if is_hopper() else _MOST_PORTABLE_ROWS


def rows_of_one_weight(count: int, x: DTypeLike, weight: Stack) -> int:
    """In a tile. A Hopper takes twice an expert's, if that leaves room for two stages."""
    most = most_rows(x, weight)
    if most == _MOST_EXPERT_ROWS and _has_room(2 * most, WORKERS * 64, _least_step(weight), weight):
        most *= 2
    return min(max(pl.next_power_of_2(count), FEWEST_ROWS), most)


def _least_step(weight: Stack) -> int:
    return max(getattr(weight, "group_size", 0), fewest_columns(weight))


def _has_room(rows: int, block: int, step: int, weight: Stack) -> bool:
    """For two stages, and the results on their way out."""
    factors = 16 * (len(jax.tree.leaves(weight)) - 1)
    stage = block * (step * _weight_bytes(weight) + factors) + 2 * rows * step
    return 2 * stage + WORKERS * rows * 128 <= shared_bytes()


def is_sliced(weight: Stack) -> bool:
    return isinstance(weight, Quantized) and weight.bits not in PLANAR_BITS


def fewest_columns(weight: Stack) -> int:
    """In a copy. It moves rows of whole 16 bytes, and the tensor cores read 128."""
    return 128 if is_sliced(weight) else 64


def fewest_factors(factors: Array) -> int:
    return max(_FEWEST_FACTORS, 16 // factors.dtype.itemsize)


def tiling_for(rows: int, tiles: int, x: DTypeLike, weight: Stack, in_order: bool) -> Tiling:
    """`in_order` allows no splits. Each sum then runs along its row, whatever else is chosen."""
    inputs, group = weight.shape[2], weight.group_size if isinstance(weight, Quantized) else 0
    usual = Tiling(rows, outputs=64, step=128, slab=64, stages=8, splits=1)
    lone = in_order and not group and rows == FEWEST_ROWS  # one worker keeps up with memory
    if needs_float32(x, weight):
        base = usual if group else usual._replace(step=64)
    elif rows > _MEMORY_BOUND_ROWS:
        base = usual._replace(step=64) if rows > _MOST_EXPERT_ROWS else usual
    elif group or lone:  # more stages in flight would only delay the first
        base = usual._replace(step=512, slab=128, stages=3)
    else:
        base = usual._replace(step=256, slab=128)

    def fitted(outputs: int, workers: int) -> Tiling:
        step, least = base.step, _least_step(weight)
        while step > max(usual.step, inputs) or (
            step > least and not _has_room(rows, workers * outputs, step, weight)
        ):
            step //= 2
        step = max(step, least)
        slab = min(max(base.slab, group), step)
        return base._replace(outputs=outputs, step=step, slab=slab, workers=workers)

    # Small floats take too many registers on their way for twice the sums.
    small_floats = isinstance(weight, Quantized) and not weight.packed_format.integers
    wide = _MEMORY_BOUND_ROWS < rows <= _MOST_EXPERT_ROWS and not small_floats
    # With no splits, it takes blocks of one worker to give most SMs a part of a narrow weight.
    workers = (1,) if lone else (WORKERS, 1) if in_order else (WORKERS,)
    tilings = (
        tiling._replace(splits=splits)
        for tiling in itertools.starmap(
            fitted, itertools.product((128, 64) if wide else (64,), workers)
        )
        for splits in range(1, 2 if in_order else _MOST_SPLITS + 1)
        if pl.cdiv(inputs, tiling.step) % splits == 0
    )
    return min(tilings, key=lambda tiling: _nanoseconds(tiling, tiles, weight))


def _weight_bytes(weight: Stack) -> float:
    return weight.bits / 8 if isinstance(weight, Quantized) else 2


def _nanoseconds(tiling: Tiling, tiles: int, weight: Stack) -> float:
    """A rough estimate."""
    _, outputs, inputs = weight.shape
    block = tiling.workers * tiling.outputs
    weight_bytes = _weight_bytes(weight)
    waves = pl.cdiv(tiles * pl.cdiv(outputs, block) * tiling.splits, sm_count())
    if tiling.workers == 1:  # fewer weights share each fetch of x
        weight_bytes += 2 * tiling.rows / block
    each_weight = max(weight_bytes / _SM_BYTES_PER_NS, 2 * tiling.rows / _SM_FLOPS_PER_NS)
    busiest_sm = waves * block * inputs / tiling.splits * each_weight
    reading = outputs * inputs * weight_bytes / _CHIP_BYTES_PER_NS
    sum_bytes = 8 * tiling.splits * tiles * tiling.rows * outputs  # float32, written and read
    adding = _ADDING_KERNEL_NS + sum_bytes / _CHIP_BYTES_PER_NS if tiling.splits > 1 else 0
    return max(busiest_sm, reading) + waves * _EPILOGUE_NS + adding
