"""How the product kernel cuts up its work."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, DTypeLike, Float

from gatework.formats import Quantized

type Stack = Float[Array, "E out in"] | Quantized

FEWEST_ROWS = 8
WORKERS = 2
MULTIPROCESSORS = 132
FEWEST_SCALES = 8  # the copy engine moves at least 16 bytes of a row

_FEW_ROWS = 32
# In a nanosecond, for the chip and for one multiprocessor; then nanoseconds.
_BYTES, _BYTES_FOR_ONE, _OPERATIONS_FOR_ONE = 3000, 28, 5500
_SMALL_KERNEL, _FINISHING = 1500, 1000


class Tiling(NamedTuple):
    rows: int  # of x, in a tile
    outputs: int  # for each worker
    step: int  # columns in a stage of the pipeline
    slab: int  # columns that are dequantized before they are multiplied
    stages: int  # at most
    splits: int  # ranges of columns, whose float32 sums XLA adds


def needs_float32(x: DTypeLike, weight: Stack) -> bool:
    return x == jnp.float32 or not (isinstance(weight, Quantized) or weight.dtype == x)


def most_rows(x: DTypeLike, weight: Stack) -> int:
    """For many experts, whose last tiles are partly empty. One weight takes twice as many."""
    return _FEW_ROWS if needs_float32(x, weight) else 128


def scales_in_a_step(tiling: Tiling, weight: Quantized) -> int:
    return max(FEWEST_SCALES, tiling.step // weight.group_size)


def tiling_for(rows: int, tiles: int, x: DTypeLike, weight: Stack) -> Tiling:
    inputs, group = weight.shape[2], weight.group_size if isinstance(weight, Quantized) else 0
    if needs_float32(x, weight):
        step, slab, stages = 128 if group else 64, 64, 8
    elif rows > _FEW_ROWS:  # bound by arithmetic
        step, slab, stages = 64 if rows > 128 else 128, 64, 8
    else:  # bound by memory. With more in flight, the first stage would only arrive later.
        step, slab, stages = 512 if group else 256, 128, 3 if group else 8
    while step > 128 and step > inputs:
        step //= 2
    step, slab = max(step, group), max(slab, group)
    tilings = (
        Tiling(rows, each, step, slab, stages, splits)
        for each in ((128, 64) if _FEW_ROWS < rows <= 128 else (64,))
        for splits in range(1, 9)
        if pl.cdiv(inputs, step) % splits == 0
    )
    return min(tilings, key=lambda tiling: _nanoseconds(tiling, tiles, weight))


def _nanoseconds(tiling: Tiling, tiles: int, weight: Stack) -> float:
    """A rough estimate for an H100."""
    _, outputs, inputs = weight.shape
    block, size = WORKERS * tiling.outputs, weight.bits / 8 if isinstance(weight, Quantized) else 2
    rounds = pl.cdiv(tiles * pl.cdiv(outputs, block) * tiling.splits, MULTIPROCESSORS)
    each_weight = max(size / _BYTES_FOR_ONE, 2 * tiling.rows / _OPERATIONS_FOR_ONE)
    busiest = rounds * block * inputs / tiling.splits * each_weight
    sums = 8 * tiling.splits * tiles * tiling.rows * outputs / _BYTES
    adding = _SMALL_KERNEL + sums if tiling.splits > 1 else 0
    return max(busiest, outputs * inputs * size / _BYTES) + rounds * _FINISHING + adding
