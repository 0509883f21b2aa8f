"""Dot products of what each lane holds, with the warp's `mma.sync` instruction.

It multiplies the weights of every quad (four lanes) by the x of every quad. Only eight of those
products are needed, and that still takes far fewer instructions than scalar multiplies.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, BFloat16, Float32

from gatework import internals
from gatework.pallas_kernels.gpu.ptx import divided, int32, multiply_add
from gatework.pallas_kernels.gpu.registers import LANES, Layout

QUAD = 4
GROUPS = 8  # side by side in a warp, at most: each has a column of the result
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

    A lane holds one tile, and a group has up to four. One gets its sums, and the others zero.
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
    """The instruction sums over a whole quad, which may hold several groups.

    Then as many quads hold the same x, for other outputs, and each keeps one group's part of it.
    """
    quad, within = divided(divided(utils.thread_idx(), LANES)[1], QUAD)
    (kept_group, place), (group, tile) = divided(quad, 2 * tiles), divided(within, tiles)
    masked = [arith.select(_equal(group, kept_group), pair, int32(0)) for pair in x]
    # A quad's lanes hold two columns each of its row of results.
    holder, odd = divided(place, 2)

    def own(even_column: ir.Value, odd_column: ir.Value) -> ir.Value:
        column = arith.select(_equal(odd, int32(1)), odd_column, even_column)
        return arith.select(_equal(tile, holder), column, mgpu.c(0, column.type))

    sums = []
    for first in range(0, len(rows), 2):
        second = min(first + 1, len(rows) - 1)
        begun = [starts[first]] * 2 + [starts[second]] * 2
        results = _multiply(rows[first], rows[second], masked, begun)
        sums += [own(*results[:2]), own(*results[2:])]
    return sums[: len(rows)]


def _equal(a: ir.Value, b: ir.Value) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.eq, a, b)


def _multiply(upper: _Pairs, lower: _Pairs, x: _Pairs, results: list[ir.Value]) -> list[ir.Value]:
    for n in range(0, len(x), 2):
        left = upper[n], lower[n], upper[n + 1], lower[n + 1]
        results = multiply_add(ir.BF16Type.get(), left, x[n : n + 2], results)
    return results
