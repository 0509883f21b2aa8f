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
SCALES = 8  # groups in one copy of scales: the copy engine moves at least 16 bytes of a row

_FEW_ROWS = 32


class Tiling(NamedTuple):
    rows: int  # of x, in a tile
    outputs: int  # for each worker
    step: int  # columns in a stage of the pipeline
    slab: int  # columns that are dequantized before they are multiplied
    splits: int  # ranges of columns, whose float32 sums XLA adds


def needs_float32(x: DTypeLike, weight: Stack) -> bool:
    return x == jnp.float32 or not (isinstance(weight, Quantized) or weight.dtype == x)


def most_rows(x: DTypeLike, weight: Stack) -> int:
    return _FEW_ROWS if needs_float32(x, weight) else 128


def tiling_for(rows: int, tiles: int, x: DTypeLike, weight: Stack) -> Tiling:
    outputs, inputs = weight.shape[1:]
    group = weight.group_size if isinstance(weight, Quantized) else 0
    if needs_float32(x, weight):
        each, step, slab = 64, 128 if group else 64, 64
    elif rows > _FEW_ROWS:  # bound by arithmetic
        each, step, slab = 128, 128 if group else 64, 64
    elif isinstance(weight, Quantized):  # bound by memory: 256 bytes of each row at a time
        each, step, slab = 64, min(2048 // weight.bits, SCALES * group), 256
    else:
        each, step, slab = 64, 128, 128
    while step > 128 and step > inputs:
        step //= 2
    steps, items = pl.cdiv(inputs, step), tiles * pl.cdiv(outputs, WORKERS * each)

    def duration(splits: int) -> int:
        """In steps. Finishing an item costs about one."""
        return pl.cdiv(items * splits, MULTIPROCESSORS) * (steps // splits + 1)

    choices = [n for n in range(1, 9 if rows <= _FEW_ROWS else 2) if steps % n == 0]
    return Tiling(rows, each, step, max(min(slab, step), group), min(choices, key=duration))
