"""How `by_row` cuts a weight into slabs of outputs, and a slab into windows."""

import functools
from typing import NamedTuple

from jax.experimental import pallas as pl
from jaxtyping import DTypeLike

from gatework.formats import Quantized
from gatework.formats.packing import RUN, TILE_WORDS
from gatework.pallas_kernels.gpu.hardware import interpreting, sm_count
from gatework.pallas_kernels.gpu.products.tiling import Stack, is_sliced
from gatework.pallas_kernels.gpu.products.window import Window, integers_on_tensor_cores, lanes_for

_WORKERS = 3  # in a block that stays, which limits a thread to 168 registers
_STAYING_OUTPUTS = 4096  # from which many blocks would each spend too long on a prologue
_UNEVEN = 1.25  # thinner slabs are slower, so they must spare the busiest worker more than this
_FEWEST_BLOCKS = 2  # for each SM, or slabs get thinner
_SMALL_OUTPUTS = 2048  # whose blocks all fit the chip at once, even with twice the registers


class Work(NamedTuple):
    dtype: DTypeLike  # of x
    parts: int  # of the outputs, which an epilogue combines
    rows: int  # of results
    summed: int  # products in each
    has_prologue: bool


class Cuts(NamedTuple):
    """A slab of outputs takes `turns`, in each of which a warpgroup loads `together` windows."""

    window: Window
    row: tuple[int, int, int, int]  # the shape of x: groups, tiles, slots and their columns
    turns: int
    together: int
    blocks: int  # for each row of results
    workers: int  # warpgroups in a block. Several stay, and each takes slabs in turn


def cuts(weight: Stack, work: Work) -> Cuts:
    slots, tiles, (dtype, parts, rows, summed, has_prologue) = 1, 1, work
    if isinstance(weight, Quantized):
        slots = RUN // TILE_WORDS if is_sliced(weight) else 16 // weight.bits
        tiles = weight.block // (slots * TILE_WORDS)
    outputs, groups = weight.shape[1] // parts, pl.cdiv(weight.shape[2], tiles * slots * TILE_WORDS)
    stays = has_prologue and rows * weight.shape[1] >= _STAYING_OUTPUTS
    within = functools.partial(Window.within, outputs, groups, tiles, lanes_for(weight, dtype))
    most, loads = _lane(weight, work, slots)
    windows = [within(most // parts >> n, stays) for n in range((most // parts).bit_length())]
    if stays:
        blocks, workers = (1, 2) if interpreting() else (max(sm_count() // rows, 1), _WORKERS)
        busiest = [w.shape[0] * pl.cdiv(outputs, w.shape[0] * blocks * workers) for w in windows]
        even = (w for w, n in zip(windows, busiest, strict=True) if n <= _UNEVEN * min(busiest))
        window = next(even)
    else:
        fewest = sm_count() * (_FEWEST_BLOCKS if summed == 1 else 1)
        window = next((w for w in windows if rows * outputs >= fewest * w.shape[0]), windows[-1])
        blocks, workers = pl.cdiv(outputs, window.shape[0]), 1
    each = parts * window.shape[0] // windows[-1].shape[0]
    count = summed * pl.cdiv(groups, window.shape[1])
    turns = pl.cdiv(count, loads // each)
    window = window._replace(shape=(parts * window.shape[0], *window.shape[1:]))
    row = groups, tiles, slots, TILE_WORDS
    return Cuts(window, row, turns, pl.cdiv(count, turns), blocks, workers)


def _lane(weight: Stack, work: Work, slots: int) -> tuple[int, int]:
    """The most outputs that a lane takes, and its loads in a turn."""
    if work.summed > 1:
        return 2, 16
    if not isinstance(weight, Quantized):
        return 2 if work.has_prologue or work.parts > 1 else 1, 8
    if weight.bits == 8 and work.rows * weight.shape[1] <= _SMALL_OUTPUTS:
        return 4, 8
    # Scalar arithmetic shares its widening of x among many outputs.
    scalar = weight.packed_format.integers and not integers_on_tensor_cores(weight, work.dtype)
    return (2 * slots,) * 2 if scalar and not work.has_prologue else (4, 4)
