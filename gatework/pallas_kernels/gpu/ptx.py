"""Instructions that Pallas does not emit, and the addresses that they take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from gatework.pallas_kernels.gpu.registers import TILE_ROWS, Ref, swizzling

CHUNK_BYTES = 16  # what a thread copies at once, and what a swizzle moves as one


def int32(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def divided(value: ir.Value, by: int) -> tuple[ir.Value, ir.Value]:
    return arith.divui(value, int32(by)), arith.remui(value, int32(by))


def times_plus(value: ir.Value, factor: int, plus: ir.Value) -> ir.Value:
    return arith.addi(arith.muli(value, mgpu.c(factor, value.type)), plus)


def run(
    text: str, kinds: str, operands: Sequence[ir.Value], result: ir.Type | None = None
) -> list[ir.Value]:
    """`kinds` has a letter for each result, and then for each operand."""
    results = len(kinds) - len(operands)
    constraints = ",".join("=" * (n < results) + kind for n, kind in enumerate(kinds))
    packed = (
        llvm.StructType.get_literal([result] * results) if result else ir.Type.parse("!llvm.void")
    )
    out = llvm.inline_asm(packed, list(operands), text, constraints, has_side_effects=True)
    return [llvm.extractvalue(result, out, [index]) for index in range(results)]


def multiply_add(
    dtype: ir.Type, left: Sequence[ir.Value], right: Sequence[ir.Value], sums: Sequence[ir.Value]
) -> list[ir.Value]:
    """A warp's 16 x 16 by 16 x 8 product. A register holds two 16-bit operands, or one sum."""
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return run(text, "ffffrrrrrrffff", [*left, *right, *sums], ir.F32Type.get())


def address(ref: ir.Value, bits: int) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), utils.memref_ptr(ref))


def swizzled_type(ref: Ref, within: int = 0) -> plgpu.RefType:
    """What `inline_mgpu` must be told of memory that `swizzled` made."""
    return plgpu.RefType(swizzling(ref.shape[-1], ref.dtype, within))


class SharedMatrix(NamedTuple):
    """A matrix in shared memory, as rows of chunks. It is plain, or as `swizzled` lays it out."""

    start: ir.Value
    chunks: int  # in a row of a tile
    down: int  # bytes to the next eight rows
    across: int  # bytes to the next tile
    swizzled: bool

    @staticmethod
    def of(ref: ir.Value) -> "SharedMatrix":
        kind: Any = ir.MemRefType(ref.type)
        size = utils.bytewidth(kind.element_type)
        first, second, *tile = (size * stride for stride in kind.get_strides_and_offset()[0])
        if tile:
            return SharedMatrix(address(ref, 32), tile[0] // CHUNK_BYTES, first, second, True)
        return SharedMatrix(address(ref, 32), first // CHUNK_BYTES, TILE_ROWS * first, 0, False)

    def address(self, row: ir.Value, chunk: ir.Value) -> ir.Value:
        """Of a chunk in the first column of tiles."""
        tile, within = divided(row, TILE_ROWS)
        if self.swizzled:
            chunk = arith.xori(chunk, divided(within, TILE_ROWS // self.chunks)[0])
        place = times_plus(within, self.chunks, chunk)
        return times_plus(place, CHUNK_BYTES, times_plus(tile, self.down, self.start))

    def offset(self, row: int, chunk: int) -> int:
        """To add to an address: for whole tiles, or if it is plain, for eight rows at a time."""
        tile, within = divmod(chunk, self.chunks)
        return row // TILE_ROWS * self.down + tile * self.across + within * CHUNK_BYTES
