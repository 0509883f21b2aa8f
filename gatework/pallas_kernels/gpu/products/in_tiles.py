"""Products of tiles of rows with dense or packed weights, one expert to a tile.

The kernel computes the transposed product. The weights are then the tensor cores' left operand,
which may come from registers, and the rows are the right one, which may be only 8 wide. The kernel
is persistent: each SM has one block, which loops over work items. In a block one warpgroup issues
the TMA copies, and two workers each dequantize and multiply half of the outputs.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.formats import Quantized
from gatework.pallas_kernels.arrays import pad_last
from gatework.pallas_kernels.gpu.hardware import accumulate, interpreting, sm_count
from gatework.pallas_kernels.gpu.products.by_row import each_row
from gatework.pallas_kernels.gpu.products.dequantize import group_values, in_pieces
from gatework.pallas_kernels.gpu.products.tiling import (
    FEWEST_ROWS,
    FEWEST_SCALES,
    WORKERS,
    Stack,
    Tiling,
    most_rows,
    needs_float32,
    scales_in_a_step,
    tiling_for,
)
from gatework.pallas_kernels.gpu.registers import Ref, load, options, store, swizzled, zeros

_WGMMA = plgpu.Layout.WGMMA
_SHARED_BYTES = 224 * 1024  # of the 227 KiB that a block may have
_WORKER_REGISTERS, _FETCHER_REGISTERS = 232, 40  # for each thread


# Each tile's expert, and how many tiles are in use. With one weight there is no need to read them.
type _Plan = tuple[Int32[Array, " tiles"], Int32[Array, " 1"]] | None


class _Operands(NamedTuple):
    """Arrays, their buffers, or the windows that are copied from one to the other."""

    x: list[Any]  # x itself, or the three bfloat16 pieces of a float32 x
    matrix: Any  # dense weights, or codes
    per_group: list[Any]  # scales and biases


def linear(
    x: Float[Array, "rows in"], weight: Quantized, dtype: DTypeLike
) -> Float[Array, "rows out"]:
    if len(x) == 1:
        return each_row(x, weight[None], None, dtype)[0]
    most = most_rows(x.dtype, weight) * (1 if needs_float32(x.dtype, weight) else 2)
    rows = min(max(pl.next_power_of_2(len(x)), FEWEST_ROWS), most)
    return _in_tiles(pad_last(x, rows, 1), weight[None], None, rows, dtype)[: len(x)]


def grouped(
    x: Float[Array, "tiles*rows in"],
    weight: Stack,
    experts: Int32[Array, " tiles"],
    used: Int32[Array, ""],
) -> Float[Array, "tiles*rows out"]:
    """Each tile times its expert's weight. Tiles from `used` on are skipped, and hold anything."""
    return _in_tiles(x, weight, (experts, used[None]), len(x) // len(experts), x.dtype)


@functools.partial(jax.jit, static_argnames=("rows", "dtype"))
def _in_tiles(x: Array, weight: Stack, plan: _Plan, rows: int, dtype: DTypeLike) -> Array:
    dtype, tiling = jnp.dtype(dtype), tiling_for(rows, len(x) // rows, x.dtype, weight)
    # TMA fills the last stage and block with zeros, but needs arrays of whole tiles.
    width = max(pl.cdiv(x.shape[1], 64) * 64, tiling.step)
    height = max(pl.cdiv(weight.shape[1], 8) * 8, WORKERS * tiling.outputs)
    xs = in_pieces(pad_last(x, width)) if needs_float32(x.dtype, weight) else [pad_last(x, width)]
    if isinstance(weight, Quantized):
        codes, *per_group = jax.tree.leaves(weight)
        codes = pad_last(codes, height, width * weight.bits // 16)
        scales = scales_in_a_step(tiling, weight)
        arrays = _Operands(xs, codes, [_padded(values, height, scales) for values in per_group])
    else:
        arrays = _Operands(xs, pad_last(weight, height, width), [])
    finished = tiling.splits == 1 and dtype.itemsize == 2
    out = _launch(arrays, plan, weight, tiling, dtype if finished else None)
    if not finished:
        out = out.sum(axis=0).swapaxes(1, 2).reshape(len(x), -1).astype(dtype)
    return out[:, : weight.shape[1]]


def _padded(scales: Array, height: int, least: int) -> Array:
    return pad_last(scales, height, least if scales.shape[-1] < least else FEWEST_SCALES)


def _launch(
    arrays: _Operands,
    plan: _Plan,
    weight: Any,
    tiling: Tiling,
    dtype: DTypeLike | None,
) -> Array:
    """Gives finished rows, or with no `dtype`, float32 sums [splits, tiles, outputs, rows]."""
    rows, each, step, splits = tiling.rows, tiling.outputs, tiling.step, tiling.splits
    tiles = len(arrays.x[0]) // rows
    scales = scales_in_a_step(tiling, weight) if arrays.per_group else 0
    block, (_, height, stored), width = WORKERS * each, arrays.matrix.shape, arrays.x[0].shape[1]
    blocks, steps = pl.cdiv(height, block), pl.cdiv(width, step) // splits
    grid = min(tiles * blocks * splits, 2 if interpreting() else sm_count())
    words = step * stored // width

    def buffers(stages: int) -> _Operands:
        return _Operands(
            [swizzled((stages, rows, step), piece.dtype) for piece in arrays.x],
            swizzled((stages, block, words), arrays.matrix.dtype, stored),
            [plgpu.SMEM((stages, block, scales), values.dtype) for values in arrays.per_group],
        )

    sizes = [math.prod(ring.shape) * ring.dtype.itemsize for ring in jax.tree.leaves(buffers(1))]
    stages = min((_SHARED_BYTES - WORKERS * rows * 128) // sum(sizes), tiling.stages)

    def product_kernel(sources: _Operands, plan_refs: Any, *refs: Any) -> None:
        out_ref, rings, outgoing, loaded, consumed = refs
        first_item, worker = lax.axis_index("block"), lax.axis_index("worker")
        used = plan_refs[1][0] if plan_refs else tiles
        rounds = _divmod(used * (blocks * splits) - first_item + (grid - 1), grid)[0]

        def item(round: Array) -> tuple[Array, Array, Array]:
            rest, split = _divmod(round * grid + first_item, splits)
            tile, output_block = _divmod(rest, blocks)
            return tile, output_block * block, split

        def wait_until_free(count: Array) -> None:
            stage = _divmod(count, stages)[1]
            pl.when(count >= stages)(lambda: plgpu.barrier_wait(consumed.at[stage]))

        def fetch(round: Array) -> None:
            tile, first_output, split = item(round)
            own = plan_refs[0][tile] if plan_refs else 0, pl.ds(first_output, block)

            @pl.loop(0, jnp.int32(steps))
            def _(index: Array) -> None:
                stage, at = _divmod(round * steps + index, stages)[1], split * steps + index
                wait_until_free(round * steps + index)

                def copy(source: Ref, ring: Ref, *window: Any) -> None:
                    plgpu.copy_gmem_to_smem(source.at[window], ring.at[stage], loaded.at[stage])

                copy(sources.matrix, rings.matrix, *own, pl.ds(at * words, words))
                for pair in zip(sources.per_group, rings.per_group, strict=True):
                    first = _divmod(at * (step // weight.group_size), scales)[0] * scales
                    copy(*pair, *own, pl.ds(first, scales))
                for pair in zip(sources.x, rings.x, strict=True):
                    copy(*pair, pl.ds(tile * rows, rows), pl.ds(at * step, step))

        def compute(round: Array) -> None:
            tile, first_output, split = item(round)

            def add_step(index: Array, sums: Array) -> Array:
                stage, mine = _divmod(round * steps + index, stages)[1], pl.ds(worker * each, each)
                own = _Operands(
                    [ring.at[stage] for ring in rings.x],
                    rings.matrix.at[stage, mine],
                    [ring.at[stage, mine] for ring in rings.per_group],
                )
                plgpu.barrier_wait(loaded.at[stage])
                sums = _add(sums, _slabs(own, split * steps + index, weight, tiling), own.x)
                plgpu.commit_smem()  # orders these loads before TMA's next write to the stage
                plgpu.barrier_arrive(consumed.at[stage])
                return sums

            sums = lax.fori_loop(0, jnp.int32(steps), add_step, zeros((each, rows)))
            first_output += worker * each
            if dtype is None:
                store(out_ref.at[split, tile, pl.ds(first_output, each)], sums)
                return
            for at in range(0, each, 64):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                outgoing.at[worker].T[...] = sums[at : at + 64].astype(dtype)
                plgpu.commit_smem()
                target = out_ref.at[pl.ds(tile * rows, rows), pl.ds(first_output + at, 64)]
                plgpu.copy_smem_to_gmem(outgoing.at[worker], target)

        @pl.when(worker < WORKERS)
        def _() -> None:
            plgpu.set_max_registers(_WORKER_REGISTERS, action="increase")
            pl.loop(0, rounds)(compute)
            plgpu.wait_smem_to_gmem(0)

        @pl.when(worker == WORKERS)
        def _() -> None:
            plgpu.set_max_registers(_FETCHER_REGISTERS, action="decrease")
            pl.loop(0, rounds)(fetch)
            pl.loop(rounds * steps, rounds * steps + stages)(wait_until_free)

    if dtype is None:
        out_type = jax.ShapeDtypeStruct((splits, tiles, blocks * block, rows), jnp.float32)
    else:
        out_type = jax.ShapeDtypeStruct((tiles * rows, blocks * block), dtype)
    return plgpu.kernel(
        product_kernel,
        out_type=out_type,
        scratch_types=(
            buffers(stages),
            swizzled((WORKERS, rows, 64), dtype or jnp.bfloat16),
            plgpu.Barrier(num_arrivals=len(sizes), num_barriers=stages),
            plgpu.Barrier(num_arrivals=WORKERS, num_barriers=stages),
        ),
        grid=(grid,),
        grid_names=("block",),
        num_threads=WORKERS + 1,
        thread_name="worker",
        compiler_params=options(),
    )(arrays, plan)


def _divmod(count: Array, size: int) -> tuple[Array, Array]:
    return lax.div(count, jnp.int32(size)), lax.rem(count, jnp.int32(size))


def _slabs(own: _Operands, at: Array, weight: Stack, tiling: Tiling) -> Iterator[tuple[slice, Any]]:
    """The columns and the weights of each slab of step `at`."""
    whole = len(own.x) == 1
    if not isinstance(weight, Quantized):
        yield slice(None), own.matrix if whole else plgpu.load(own.matrix, layout=_WGMMA)
        return
    words, size = plgpu.load(own.matrix, layout=_WGMMA), weight.group_size
    width, groups = size * weight.bits // 16, tiling.step // size
    first = _divmod(at * groups, FEWEST_SCALES)[1] if groups < FEWEST_SCALES else 0

    def group(index: int) -> Array:
        scales = [load(ref.at[:, first + index], _WGMMA.reduce(1)) for ref in own.per_group]
        dtype = own.x[0].dtype if whole else jnp.float32
        return group_values(
            words[:, index * width : (index + 1) * width], weight.packed_format, scales, dtype
        )

    for start in range(0, tiling.step, tiling.slab):
        within = range(start // size, (start + tiling.slab) // size)
        yield slice(start, start + tiling.slab), jnp.concatenate([*map(group, within)], axis=1)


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
