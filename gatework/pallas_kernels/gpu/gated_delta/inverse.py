"""The inverse of a chunk's triangular matrix. A warp computes one row of its 16 x 16 blocks.

It runs in float16, which has TF32's precision. The entries are of order 1 for a stable recurrence.
"""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.scipy.linalg import solve_triangular
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array, Float32

from gatework.pallas_kernels.gpu import ptx
from gatework.pallas_kernels.gpu.hardware import interpreting
from gatework.pallas_kernels.gpu.registers import LANES, WARPS, Ref
from gatework.pallas_kernels.gpu.tensor_cores import as_sums

_WGMMA = plgpu.Layout.WGMMA
_SIZE = 16
_LOAD = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
_TRANSPOSE = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"

# A lane's part of a block is two neighbours in each quarter: down the left half, then the right.
type _Sums = list[ir.Value]  # eight float32
type _Pairs = list[
    ir.Value
]  # four pairs of float16; in a right operand, each quarter is transposed


def inverse_of_identity_less(lower: Ref) -> Float32[Array, "64 64"]:
    """(I - L)^-1. `lower` has L below its diagonal and zeros above, and is overwritten."""
    if interpreting():
        minus = -lower[...].astype(jnp.float32)
        return solve_triangular(minus, jnp.eye(len(minus)), lower=True, unit_diagonal=True)
    result = plgpu.ShapeDtypeStruct(lower.shape, np.dtype("float32"), layout=_WGMMA)

    @plgpu.inline_mgpu(arg_types=(ptx.swizzled_type(lower),), return_type=result)
    def by_warps(_: Any, lower: ir.Value) -> Any:
        return as_sums(_row_of_blocks(ptx.SharedMatrix.of(lower)), result.shape)

    return by_warps(lower)


def _row_of_blocks(matrix: ptx.SharedMatrix) -> _Sums:
    """From T (I - L) = I, block j of a row is (I + the sum of T_k L_kj over k > j) times D_j."""
    # Read anew, or a loop would keep every address and mask in a register of its own.
    thread = llvm.inline_asm(
        matrix.start.type, [], "mov.u32 $0, %tid.x;", "=r", has_side_effects=True
    )
    warp, lane = ptx.divided(ptx.divided(thread, WARPS * LANES)[1], LANES)
    (quad, within), (half, line) = ptx.divided(lane, 4), ptx.divided(lane, _SIZE)
    rows = [arith.addi(quad, ptx.int32(n // 2 % 2 * 8)) for n in range(8)]
    columns = [ptx.times_plus(within, 2, ptx.int32(n % 2 + n // 4 * 8)) for n in range(8)]

    def loaded(row: ir.Value, column: ir.Value) -> _Pairs:
        start = matrix.address(ptx.times_plus(row, _SIZE, line), ptx.times_plus(column, 2, half))
        return ptx.run(_LOAD, "rrrrr", [start], lane.type)

    identity = [_if_equal(*place, _float(1)) for place in zip(rows, columns, strict=True)]
    diagonal = _inverted(loaded(warp, warp), identity, rows, columns)
    for quarter, pair in enumerate(_packed(diagonal)):
        row = ptx.times_plus(warp, _SIZE, rows[2 * quarter])
        start = matrix.address(row, ptx.times_plus(warp, 2, ptx.int32(quarter // 2)))
        ptx.run("st.shared.b32 [$0], $1;", "rr", [ptx.times_plus(within, 4, start), pair])
    utils.warpgroup_barrier()
    blocks: dict[int, _Sums] = {}
    for j in reversed(range(WARPS)):
        column = ptx.int32(j)
        sums = [_if_equal(warp, column, x) for x in identity]
        for k, block in blocks.items():
            sums = _times(block, loaded(ptx.int32(k), column), sums)
        blocks[j] = _times(sums, loaded(column, column))
    return [x for j in range(WARPS) for x in blocks[j]]


def _inverted(
    lower: _Pairs, inverse: _Sums, rows: list[ir.Value], columns: list[ir.Value]
) -> _Sums:
    """D, by doubling the size of the inverted diagonal blocks. Squaring L would overflow."""
    for level in map(ptx.int32, range(4)):
        places = zip(rows, columns, _times(inverse, lower), strict=True)
        corners = [
            _if_equal(
                arith.xori(arith.shrui(row, level), ptx.int32(1)), arith.shrui(column, level), x
            )
            for row, column, x in places
        ]
        right = [
            llvm.inline_asm(x.type, [x], _TRANSPOSE, "=r,r", has_side_effects=True)
            for x in _packed(inverse)
        ]
        inverse = _times(corners, right, inverse)
    return inverse


def _times(left: _Sums, right: _Pairs, plus: _Sums | None = None) -> _Sums:
    pairs, plus = _packed(left), plus or [_float(0)] * 8
    halves = zip(itertools.batched(right, 2), itertools.batched(plus, 4), strict=True)
    return [x for half in halves for x in ptx.multiply_add(ir.F16Type.get(), pairs, *half)]


def _packed(sums: _Sums) -> _Pairs:
    int32, text = ir.IntegerType.get_signless(32), "cvt.rn.f16x2.f32 $0, $2, $1;"
    return [llvm.inline_asm(int32, pair, text, "=r,f,f") for pair in itertools.batched(sums, 2)]


def _if_equal(a: ir.Value, b: ir.Value, value: ir.Value) -> ir.Value:
    return arith.select(arith.cmpi(arith.CmpIPredicate.eq, a, b), value, _float(0))


def _float(value: float) -> ir.Value:
    return mgpu.c(value, ir.F32Type.get())
