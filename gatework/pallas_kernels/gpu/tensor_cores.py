"""A warpgroup's products on the tensor cores.

A Hopper has `wgmma`. Its registers are laid out as those of four warps' `mma.sync`, which takes
its place on other GPUs. The interpreter has neither, and takes a plain product.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, Float

from gatework import internals
from gatework.pallas_kernels.gpu import ptx
from gatework.pallas_kernels.gpu.hardware import interpreting, is_hopper
from gatework.pallas_kernels.gpu.registers import LANES, TILE_ROWS, Ref, zeros

_WGMMA = plgpu.Layout.WGMMA
_LOADED_TOGETHER = 4  # blocks of eight columns, whose products are then independent
_LOAD = "ldmatrix.sync.aligned.m8n8.x4{}.shared.b16 {{$0, $1, $2, $3}}, [$4 + {}];"


class Product(NamedTuple):
    """`plus + left @ right`. `right` is in shared memory; `left` is there or in registers."""

    left: Ref | Float[Array, "m k"]
    right: Ref
    plus: Float[Array, "m n"] | None = None
    transpose_right: bool = False


def multiply(*products: Product) -> list[Float[Array, "m n"]]:
    """Issues the products together on the tensor cores and waits for their float32 results."""
    products = tuple(product._replace(plus=_initial_sums(product)) for product in products)
    if interpreting() or not is_hopper():
        return list(map(_plainly if interpreting() else _by_warps, products))

    def issue(accumulators: list[Ref]) -> None:
        for accumulator, (left, right, _, transpose) in zip(accumulators, products, strict=True):
            plgpu.wgmma(accumulator, left, right.transpose((1, 0)) if transpose else right)

    return pl.run_state(issue)([plgpu.ACC.init(product.plus) for product in products])


def accumulate(sums: Float[Array, "m n"], pairs: Iterable[tuple[Any, Ref]]) -> Float[Array, "m n"]:
    """Adds each `left @ right.T`. Each pair is prepared while the one before is multiplied."""
    if interpreting() or not is_hopper():
        for pair in pairs:
            (sums,) = multiply(Product(*pair, plus=sums, transpose_right=True))
        return sums

    def issue(accumulator: Ref) -> None:
        for left, right in pairs:
            plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
            plgpu.wgmma_wait(1)

    return pl.run_state(issue)(plgpu.ACC.init(sums))


def as_sums(values: Iterable[ir.Value], shape: tuple[int, ...]) -> Any:
    """For `inline_mgpu`: a thread's float32 results, in the order that the tensor cores give."""
    pair, layout = ir.VectorType.get((2,), ir.F32Type.get()), _WGMMA.to_mgpu()
    registers = np.array(
        [vector.from_elements(pair, x) for x in itertools.batched(values, 2)], object
    )
    return internals.from_registers(registers.reshape(layout.registers_shape(shape)), layout)


def _initial_sums(product: Product) -> Float[Array, "m n"]:
    if product.plus is not None:
        return product.plus
    columns = product.right.shape[0 if product.transpose_right else 1]
    return zeros((product.left.shape[0], columns))


def _plainly(product: Any) -> Float[Array, "m n"]:
    left, right = product.left[...].astype(jnp.float32), product.right[...].astype(jnp.float32)
    right = right.T if product.transpose_right else right
    return product.plus + jnp.dot(left, right, precision="highest")


def _by_warps(product: Any) -> Float[Array, "m n"]:
    left, right, plus, transpose = product
    left = left if isinstance(left, Array) else plgpu.load(left, layout=_WGMMA)
    result = plgpu.ShapeDtypeStruct(plus.shape, plus.dtype, layout=_WGMMA)

    @plgpu.inline_mgpu(arg_types=(_WGMMA, ptx.swizzled_type(right), _WGMMA), return_type=result)
    def add_product(_: Any, left: Any, right: ir.Value, plus: Any) -> Any:
        # A thread's registers: blocks of 64 rows, blocks of 8 columns, and two rows 8 apart.
        lefts, sums = (x.registers.reshape(x.shape[0] // 64, -1, 2).copy() for x in (left, plus))
        matrix, int32 = ptx.SharedMatrix.of(right), ir.IntegerType.get_signless(32)
        for depth in range(0, lefts.shape[1], 4):
            for blocks in itertools.batched(range(sums.shape[1]), _LOADED_TOGETHER):
                rights = {n: _right_operands(matrix, transpose, depth, n) for n in blocks}
                for half, m in itertools.product((0, 2), range(len(lefts))):
                    a = [utils.bitcast(x, int32) for x in lefts[m, depth + half :][:2].flat]
                    for n, b in rights.items():
                        c = [vector.extract(x, [], [at]) for x in sums[m, n] for at in (0, 1)]
                        d = ptx.multiply_add(left.mlir_dtype, a, b[half : half + 2], c)
                        for row in 0, 1:
                            pair = d[2 * row : 2 * row + 2]
                            sums[m, n, row] = vector.from_elements(sums[m, n, row].type, pair)
        return internals.from_registers(np.reshape(sums, plus.registers.shape), plus.layout)

    return add_product(left, right, plus)


def _right_operands(
    matrix: ptx.SharedMatrix, transpose: bool, depth: int, block: int
) -> list[ir.Value]:
    """Four 8 x 8 blocks down the summed axis from the `depth`-th. Each lane names one row."""
    lane = ptx.divided(utils.thread_idx(), LANES)[1]
    if transpose:
        (chunk, row), down, across = ptx.divided(lane, TILE_ROWS), block, depth
    else:
        chunk, row, down, across = ptx.int32(0), lane, depth, block
    within = across % matrix.chunks
    start = matrix.address(row, arith.addi(chunk, ptx.int32(within)))
    offset = matrix.offset(down * TILE_ROWS, across - within)
    return ptx.run(_LOAD.format("" if transpose else ".trans", offset), "rrrrr", [start], lane.type)
