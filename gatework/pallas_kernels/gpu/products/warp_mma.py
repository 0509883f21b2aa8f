"""Dot products of what each lane holds, with the warp's `mma.sync` instruction.

It multiplies the weights of every quad (four lanes) by the x of every quad. Only the diagonal is
needed, and that still takes half the instructions of scalar multiplies.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, BFloat16, Float32

from gatework import internals
from gatework.pallas_kernels.gpu.ptx import int32, multiply_add
from gatework.pallas_kernels.gpu.registers import LANES, Layout

QUAD = 4
_TWO_ONES = 0x3F803F80  # in bfloat16

type _Pairs = list[ir.Value]  # bfloat16 values, two to a register


def group_sums(
    weights: Sequence[BFloat16[Array, "outputs groups tiles 8"]],
    xs: Sequence[BFloat16[Array, "groups tiles 8"]],
    zeros: Float32[Array, "outputs groups tiles"],
    layout: Layout,
    tiles: int,
) -> tuple[Float32[Array, "outputs groups tiles"], Float32[Array, "outputs groups tiles"]]:
    """The sums of weight * x, and of x, over each group and all slots, begun from `zeros`.

    A lane holds one tile, and a group has up to four. Each gets the sums of its whole group.
    """
    shape, reduced = weights[0].shape[:3], layout.reduce(3)
    result = plgpu.ShapeDtypeStruct(shape, np.dtype("float32"), layout=reduced)
    arguments = [layout] * len(weights), [layout.reduce(0)] * len(xs), reduced

    @plgpu.inline_mgpu(arg_types=arguments, return_type=(result, result))
    def on_tensor_cores(_: Any, weights: Any, xs: Any, zeros: Any) -> tuple[Any, ...]:
        rows = [_pairs(slots) for slots in zip(*(w.registers.flat for w in weights), strict=True)]
        x = _pairs([slot.registers.item() for slot in xs])
        starts = [vector.extract(register, [], [0]) for register in zeros.registers.flat]
        rows.append([int32(_TWO_ONES)] * len(x))
        starts.append(mgpu.c(0, ir.F32Type.get()))
        *sums, total = _dots(rows, starts, x, tiles)
        return tuple(_array(values, shape, reduced) for values in (sums, [total] * len(sums)))

    return on_tensor_cores(list(weights), list(xs), zeros)


def _pairs(registers: Sequence[ir.Value]) -> _Pairs:
    four = ir.VectorType.get((4,), ir.IntegerType.get_signless(32))
    return [vector.extract(vector.bitcast(four, r), [], [n]) for r in registers for n in range(4)]


def _array(values: list[ir.Value], shape: tuple[int, ...], layout: Layout) -> mgpu.FragmentedArray:
    registers, own = np.empty(len(values), object), layout.to_mgpu()
    for index, value in enumerate(values):
        registers[index] = vector.broadcast(own.registers_element_type(value.type), value)
    registers = registers.reshape(own.registers_shape(shape))
    return internals.from_registers(registers, own)


def _dots(rows: list[_Pairs], starts: list[ir.Value], x: _Pairs, tiles: int) -> list[ir.Value]:
    lane = arith.remui(utils.thread_idx(), int32(LANES))
    quad, within = arith.divui(lane, int32(QUAD)), arith.remui(lane, int32(QUAD))
    # A quad's lanes hold two columns each of its row of results.
    holder = arith.addi(arith.subi(lane, within), arith.divui(quad, int32(2)))
    odd = arith.cmpi(arith.CmpIPredicate.eq, arith.remui(quad, int32(2)), int32(1))

    def diagonal(even_column: ir.Value, odd_column: ir.Value) -> ir.Value:
        operands = [arith.select(odd, odd_column, even_column), holder]
        fetch = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return llvm.inline_asm(even_column.type, operands, fetch, "=f,f,r", has_side_effects=True)

    sums: list[ir.Value] = []
    for group in range(QUAD // tiles):  # the instruction sums over a whole quad
        mine = arith.cmpi(arith.CmpIPredicate.eq, arith.divui(within, int32(tiles)), int32(group))
        masked = [arith.select(mine, pair, int32(0)) for pair in x]
        found = []
        for first in range(0, len(rows), 2):
            second = min(first + 1, len(rows) - 1)
            begun = [starts[first]] * 2 + [starts[second]] * 2
            results = _multiply(rows[first], rows[second], masked, begun)
            found += [diagonal(*results[:2]), diagonal(*results[2:])][: len(rows) - first]
        sums = [arith.select(mine, *pair) for pair in zip(found, sums or found, strict=True)]
    return sums


def _multiply(upper: _Pairs, lower: _Pairs, x: _Pairs, results: list[ir.Value]) -> list[ir.Value]:
    for n in range(0, len(x), 2):
        left = upper[n], lower[n], upper[n + 1], lower[n + 1]
        results = multiply_add(ir.BF16Type.get(), left, x[n : n + 2], results)
    return results
