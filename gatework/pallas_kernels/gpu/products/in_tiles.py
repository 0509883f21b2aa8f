"""Products of tiles of rows with dense or packed weights, one expert to a tile.

The kernel computes the transposed product. The weights are then the tensor cores' left operand,
which may come from registers, and the rows are the right one, which may be only 8 wide. The kernel
is persistent: each SM has one block, which loops over work items. In a block one warpgroup issues
the copies, and one or two workers each dequantize and multiply a share of the outputs.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.formats import Quantized
from gatework.formats.packing import RUN, TILE_WORDS
from gatework.pallas_kernels.arrays import pad_last, quotient_and_rest, round_up
from gatework.pallas_kernels.gpu import copies
from gatework.pallas_kernels.gpu.hardware import (
    interpreting,
    kernel,
    move_registers,
    shared_bytes,
    size_of,
    sm_count,
    store_transposed,
)
from gatework.pallas_kernels.gpu.products.dequantize import elements, group_values, in_pieces
from gatework.pallas_kernels.gpu.products.factors import (
    columns_of_factors,
    factors_of,
    scale_and_bias,
)
from gatework.pallas_kernels.gpu.products.tiling import (
    FEWEST_ROWS,
    Stack,
    Tiling,
    fewest_columns,
    fewest_factors,
    is_sliced,
    needs_float32,
    rows_of_one_weight,
    taken_together,
    tiling_for,
)
from gatework.pallas_kernels.gpu.registers import Ref, along, load, options, store, swizzled, zeros
from gatework.pallas_kernels.gpu.tensor_cores import accumulate

_WGMMA = plgpu.Layout.WGMMA


# Each tile's expert, and how many tiles are in use. With one weight there is no need to read them.
type _Plan = tuple[Int32[Array, " tiles"], Int32[Array, " 1"]] | None


class _Operands(NamedTuple):
    """Arrays, their buffers, or the windows that are copied from one to the other."""

    x: list[Any]  # x itself, or the three bfloat16 pieces of a float32 x
    matrix: Any  # dense weights, or codes
    factors: list[Any]


class _Window(NamedTuple):
    """The entries of a factor that a stage holds. They may be more than its step needs."""

    step: int
    columns: int  # that share an entry
    entries: int

    def place(self, at: Array) -> tuple[Array, Array]:
        """Which window holds the first entry of step `at`, and where in it."""
        if self.columns > self.step:
            return quotient_and_rest(
                quotient_and_rest(at, self.columns // self.step)[0], self.entries
            )
        return quotient_and_rest(at * (self.step // self.columns), self.entries)

    def start(self, at: Array) -> Array | int:
        return self.place(at)[1] if self.step < self.columns * self.entries else 0


def linear(
    x: Float[Array, "rows in"], weight: Stack, dtype: DTypeLike, in_order: bool = False
) -> Float[Array, "rows out"]:
    """With `in_order`, a row's result has the same bits among any number of rows."""
    rows = rows_of_one_weight(len(x), x.dtype, weight)
    short = len(x) < FEWEST_ROWS and not interpreting()  # `copies` moves those unpadded
    tiles = x if short else pad_last(x, rows, 1)
    return _in_tiles(tiles, weight[None], None, rows, dtype, in_order)[: len(x)]


def grouped(
    x: Float[Array, "tiles*rows in"],
    weight: Stack,
    experts: Int32[Array, " tiles"],
    used: Int32[Array, ""],
    in_order: bool = False,
) -> Float[Array, "tiles*rows out"]:
    """Each tile times its expert's weight. Tiles from `used` on are skipped, and hold anything."""
    return _in_tiles(x, weight, (experts, used[None]), len(x) // len(experts), x.dtype, in_order)


@functools.partial(jax.jit, static_argnames=("rows", "dtype", "in_order"))
def _in_tiles(
    x: Array, weight: Stack, plan: _Plan, rows: int, dtype: DTypeLike, in_order: bool
) -> Array:
    tiles = pl.cdiv(len(x), rows)
    dtype, tiling = jnp.dtype(dtype), tiling_for(rows, tiles, x.dtype, weight, in_order)
    # A copy fills the last stage and block with zeros, but needs arrays of whole tiles.
    width = max(round_up(x.shape[1], fewest_columns(weight)), tiling.step)
    height = max(pl.cdiv(weight.shape[1], 8) * 8, tiling.workers * tiling.outputs)
    xs = in_pieces(pad_last(x, width)) if needs_float32(x.dtype, weight) else [pad_last(x, width)]
    if isinstance(weight, Quantized):
        words = width * weight.bits // (8 * weight.codes.dtype.itemsize)
        pairs = zip(factors_of(weight), _factor_windows(weight, tiling), strict=True)
        factors = [_padded(values, height, window.entries) for values, window in pairs]
        arrays = _Operands(xs, pad_last(weight.codes, height, words), factors)
    else:
        arrays = _Operands(xs, pad_last(weight, height, width), [])
    finished = tiling.splits == 1 and dtype.itemsize == 2
    out = _launch(arrays, plan, weight, tiling, dtype if finished else None)
    if not finished:
        out = out.sum(axis=0).swapaxes(1, 2).reshape(tiles * rows, -1).astype(dtype)
    return out[:, : weight.shape[1]]


def _factor_windows(weight: Stack, tiling: Tiling) -> list[_Window]:
    if not isinstance(weight, Quantized):
        return []
    return [
        _Window(tiling.step, columns, max(fewest_factors(leaf), tiling.step // columns))
        for leaf, columns in zip(
            jax.tree.leaves(weight)[1:], columns_of_factors(weight), strict=True
        )
    ]


def _padded(factors: Array, height: int, least: int) -> Array:
    multiple = least if factors.shape[-1] < least else fewest_factors(factors)
    return pad_last(factors, height, multiple)


def _launch(
    arrays: _Operands,
    plan: _Plan,
    weight: Any,
    tiling: Tiling,
    dtype: DTypeLike | None,
) -> Array:
    """Gives finished rows, or with no `dtype`, float32 sums [splits, tiles, outputs, rows]."""
    rows, each, step, splits = tiling.rows, tiling.outputs, tiling.step, tiling.splits
    count, workers = len(arrays.x[0]), tiling.workers
    tiles = pl.cdiv(count, rows)
    together = 1 if plan else taken_together(tiles)
    windows = _factor_windows(weight, tiling)
    block, (_, height, stored), width = workers * each, arrays.matrix.shape, arrays.x[0].shape[1]
    blocks, steps = pl.cdiv(height, block), pl.cdiv(width, step) // splits
    grid = min(tiles * blocks * splits, 2 if interpreting() else sm_count())
    words = step * stored // width

    def buffers(stages: int) -> _Operands:
        matrix = (stages, block, words), arrays.matrix.dtype
        pairs = zip(arrays.factors, windows, strict=True)
        return _Operands(
            [swizzled((stages, rows, step), piece.dtype) for piece in arrays.x],
            plgpu.SMEM(*matrix) if is_sliced(weight) else swizzled(*matrix, stored),
            [plgpu.SMEM((stages, block, window.entries), x.dtype) for x, window in pairs],
        )

    on_the_way_out = swizzled((workers, rows, 64), dtype or jnp.bfloat16)
    stages = min((shared_bytes() - size_of(on_the_way_out)) // size_of(buffers(1)), tiling.stages)

    def product_kernel(sources: _Operands, plan_refs: Any, *refs: Any) -> None:
        out_ref, rings, outgoing, loaded, consumed = refs
        first_item, worker = lax.axis_index("block"), lax.axis_index("worker")
        used = plan_refs[1][0] if plan_refs else tiles
        rounds = quotient_and_rest(used * (blocks * splits) - first_item + (grid - 1), grid)[0]

        def item(round: Array) -> tuple[Array, Array, Array]:
            rest, split = quotient_and_rest(round * grid + first_item, splits)
            rest, within = quotient_and_rest(rest, together)
            group, output_block = quotient_and_rest(rest, blocks)
            return group * together + within, output_block * block, split

        def wait_until_free(turn: Array) -> None:
            stage = quotient_and_rest(turn, stages)[1]
            pl.when(turn >= stages)(lambda: plgpu.barrier_wait(consumed.at[stage]))

        def fetch(round: Array) -> None:
            tile, first_output, split = item(round)
            own = plan_refs[0][tile] if plan_refs else 0, pl.ds(first_output, block)

            @pl.loop(0, jnp.int32(steps))
            def _(index: Array) -> None:
                stage, at = (
                    quotient_and_rest(round * steps + index, stages)[1],
                    split * steps + index,
                )
                wait_until_free(round * steps + index)

                def copy(source: Ref, ring: Ref, *window: Any, plain: bool = False) -> None:
                    copies.fetch(source, window, ring.at[stage], loaded.at[stage], plain)

                columns = pl.ds(at * words, words)
                copy(sources.matrix, rings.matrix, *own, columns, plain=is_sliced(weight))
                for *ends, held in zip(sources.factors, rings.factors, windows, strict=True):
                    entries = pl.ds(held.place(at)[0] * held.entries, held.entries)
                    copy(*ends, *own, entries, plain=True)
                for pair in zip(sources.x, rings.x, strict=True):
                    copy(*pair, pl.ds(tile * rows, rows), pl.ds(at * step, step))

        def compute(round: Array) -> None:
            tile, first_output, split = item(round)

            def add_step(index: Array, sums: Array) -> Array:
                stage, mine = (
                    quotient_and_rest(round * steps + index, stages)[1],
                    pl.ds(worker * each, each),
                )
                own = _Operands(
                    [ring.at[stage] for ring in rings.x],
                    rings.matrix.at[stage, mine],
                    [ring.at[stage, mine] for ring in rings.factors],
                )
                plgpu.barrier_wait(loaded.at[stage])
                if copies.is_short(sources.x[0]):
                    copies.commit()
                sums = _add(sums, _slabs(own, split * steps + index, weight, tiling), own.x)
                copies.commit()  # orders these loads before TMA's next write to the stage
                plgpu.barrier_arrive(consumed.at[stage])
                return sums

            sums = lax.fori_loop(0, jnp.int32(steps), add_step, zeros((each, rows)))
            first_output += worker * each
            if dtype is None:
                store(out_ref.at[split, tile, pl.ds(first_output, each)], sums)
                return
            for at in range(0, each, 64):

                @pl.when(first_output + at < height)
                def _(at: int = at) -> None:
                    copies.wait_until_sent(only_read=True)
                    store_transposed(outgoing.at[worker], sums[at : at + 64])
                    own = pl.ds(tile * rows, min(rows, count)), pl.ds(first_output + at, 64)
                    copies.send(outgoing.at[worker], out_ref.at[own])

        @pl.when(worker < workers)
        def _() -> None:
            if workers > 1:
                move_registers("increase")
            pl.loop(0, rounds)(compute)
            copies.wait_until_sent()

        @pl.when(worker == workers)
        def _() -> None:
            if workers > 1:
                move_registers("decrease")
            pl.loop(0, rounds)(fetch)
            pl.loop(rounds * steps, rounds * steps + stages)(wait_until_free)

    if dtype is None:
        out_type = jax.ShapeDtypeStruct((splits, tiles, blocks * block, rows), jnp.float32)
    else:
        out_type = jax.ShapeDtypeStruct((count, round_up(height, 64)), dtype)
    return kernel(
        product_kernel,
        out_type=out_type,
        scratch_types=(
            buffers(stages),
            on_the_way_out,
            plgpu.Barrier(num_arrivals=len(jax.tree.leaves(arrays)), num_barriers=stages),
            plgpu.Barrier(num_arrivals=workers, num_barriers=stages),
        ),
        grid=(grid,),
        grid_names=("block",),
        num_threads=workers + 1,
        thread_name="worker",
        compiler_params=options(),
    )(arrays, plan)


def _slabs(own: _Operands, at: Array, weight: Stack, tiling: Tiling) -> Iterator[tuple[slice, Any]]:
    """The columns and the weights of each slab of step `at`."""
    whole = len(own.x) == 1
    if not isinstance(weight, Quantized):
        yield slice(None), own.matrix if whole else plgpu.load(own.matrix, layout=_WGMMA)
        return
    format, size = weight.packed_format, max(weight.group_size, RUN)
    planes = None if is_sliced(weight) else plgpu.load(own.matrix, layout=_WGMMA)
    windows = _factor_windows(weight, tiling)
    starts = [window.start(at) for window in windows]
    dtype = own.x[0].dtype if whole else jnp.float32

    def factors(column: int) -> list[Array]:
        places = (
            first + column // each.columns for first, each in zip(starts, windows, strict=True)
        )
        return scale_and_bias(weight, list(map(_column, own.factors, places)))

    def slots(column: int) -> Iterator[Array]:
        """Eight columns at a time, through one tile of planes or one run of slices."""
        if planes is not None:
            first = column * weight.bits // 16
            return elements(planes[:, first : first + TILE_WORDS], format, _WGMMA)
        first, shape = column * weight.bits // 32, (own.matrix.shape[0], TILE_WORDS)
        words = (_column(own.matrix, first + n) for n in range(weight.bits))
        return elements([along(0, word, shape, _WGMMA) for word in words], format, _WGMMA)

    def groups(start: int) -> Iterator[Array]:
        """The values in `size` columns."""
        if planes is not None and format.integers:
            words = planes[:, start * weight.bits // 16 : (start + size) * weight.bits // 16]
            yield group_values(words, format, factors(start), dtype)
            return
        tile = RUN if planes is None else TILE_WORDS * 16 // weight.bits
        each = (slot for column in range(start, start + size, tile) for slot in slots(column))
        for index, group in enumerate(itertools.batched(each, weight.group_size // TILE_WORDS)):
            values = jnp.concatenate(group, axis=1)
            scale, *bias = (
                along(0, x.astype(jnp.float32), values.shape, _WGMMA)
                for x in factors(start + index * weight.group_size)
            )
            yield sum(bias, values * scale).astype(dtype)

    for start in range(0, tiling.step, tiling.slab):
        values = [x for at in range(start, start + tiling.slab, size) for x in groups(at)]
        yield slice(start, start + tiling.slab), jnp.concatenate(values, axis=1)


def _column(ref: Ref, index: Array | int) -> Array:
    return load(ref.at[:, index], _WGMMA.reduce(1))


def _add(sums: Array, slabs: Iterator[tuple[slice, Any]], xs: list[Ref]) -> Array:
    if len(xs) == 1:
        return accumulate(sums, ((values, xs[0].at[:, columns]) for columns, values in slabs))
    # Float32 is three bfloat16 pieces on each side. Of their nine products, three are below its
    # precision. The tensor cores truncate their sums, so the other six go smallest first, and the
    # running total is added outside them.
    for columns, values in slabs:
        pieces = in_pieces(values)
        orders = (0, 2), (1, 1), (2, 0), (0, 1), (1, 0), (0, 0)
        pairs = ((pieces[left], xs[right].at[:, columns]) for left, right in orders)
        sums += accumulate(zeros(sums.shape), pairs)
    return sums
