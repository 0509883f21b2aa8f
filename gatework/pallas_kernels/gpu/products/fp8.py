"""Products of fp8 rows with an fp8 weight, on a Hopper's fp8 tensor cores.

Those keep only some 14 bits of a sum. So each group of columns is summed alone, and then scaled and
added in float32. The kernel is persistent, and computes the transposed product, as `in_tiles` does.
While one worker scales its sums, the other has the tensor cores.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, Float32

from gatework.formats import Quantized
from gatework.formats.fp8 import GROUP
from gatework.pallas_kernels.arrays import pad_last, quotient_and_rest, round_up
from gatework.pallas_kernels.formula import Formula
from gatework.pallas_kernels.gpu import copies, ptx
from gatework.pallas_kernels.gpu.hardware import (
    interpreting,
    kernel,
    move_registers,
    sm_count,
    store_transposed,
)
from gatework.pallas_kernels.gpu.products.encode import encoded
from gatework.pallas_kernels.gpu.products.tiling import taken_together
from gatework.pallas_kernels.gpu.registers import Ref, along, load, options, swizzled, zeros
from gatework.pallas_kernels.gpu.tensor_cores import Product, as_sums, multiply

_WGMMA = plgpu.Layout.WGMMA
_OUTPUTS, _ROWS = 64, 128  # of one instruction
_WORKERS, _STAGES = 2, 4
# An operand's descriptor has its address over 16, the 1024 bytes to the next 8 rows and a swizzle.
_WGMMA_STEP = (
    "add.u64 a, ${1}, 0x400000400001000{3}; add.u64 b, ${2}, 0x400000400001000{3}; "
    "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {{{0}}}, a, b, {4}, 1, 1; "
)
# A worker issues its products only in its turn, for which it has the named barrier 8 or 9.
_TAKE_TURN, _GIVE_TURN = "add.u32 t, {}, 8; bar.sync t, 256;", "xor.b32 t, t, 1; bar.arrive t, 256;"
_FIRST_TURN, _LAST_TURN = "bar.arrive 8, 256;", "bar.sync 8, 256;"


@functools.partial(jax.jit, static_argnames=("count", "size", "peak", "before"))
def fused_rows(
    inputs: list[Array],
    weight: Quantized,
    count: int,
    size: int,
    peak: float | None,
    before: Formula | None = None,
) -> tuple[Array, ...]:
    """Gives [count, out]. x has 16 bits, and is rounded as `encoded` does, by rows or by groups.

    Args:
        inputs: x alone, or the arrays of `before`.
        before: its first result is a row of x. Its others are returned after the product.
    """
    (outputs, width), block = weight.shape, _WORKERS * _OUTPUTS
    dtype = before.dtypes[0] if before else inputs[0].dtype
    by_group, steps, each = size < width, width // GROUP, width // size
    parts = 1 if by_group else 2  # scales for each group take the registers of a second part
    rows = parts * _ROWS
    padded = round_up(count, rows) * each
    words, scales, *kept = encoded(inputs, (count * each, size), padded, peak, before)
    codes, matrix = (
        lax.bitcast_convert_type(planes, jnp.float8_e4m3fn).reshape(-1, width)
        for planes in (words, weight.codes)
    )
    tiles, blocks = pl.cdiv(count, rows), pl.cdiv(outputs, block)
    together = taken_together(tiles)
    grid = min(tiles * blocks, 2 if interpreting() else sm_count())

    def fp8_product_kernel(*refs: Ref) -> None:
        x_ref, matrix_ref, x_scales_ref, scales_ref, out_ref = refs[:5]
        xs, matrices, outgoing, loaded, consumed = refs[5:]
        first_item, worker = lax.axis_index("block"), lax.axis_index("worker")
        rounds = lax.div(tiles * blocks - first_item + grid - 1, jnp.int32(grid))

        def item(round: Array) -> tuple[Array, Array]:
            """Its first row and its first output."""
            rest, within = quotient_and_rest(round * grid + first_item, together)
            group, output_block = quotient_and_rest(rest, blocks)
            return (group * together + within) * rows, output_block * block

        def wait_until_free(turn: Array) -> None:
            pl.when(turn >= _STAGES)(lambda: plgpu.barrier_wait(consumed.at[turn & _STAGES - 1]))

        def fetch(round: Array) -> None:
            first_row, first_output = item(round)

            @pl.loop(0, jnp.int32(steps))
            def _(step: Array) -> None:
                wait_until_free(turn := round * steps + step)
                stage, columns = turn & _STAGES - 1, pl.ds(step * GROUP, GROUP)
                copy = functools.partial(copies.fetch, barrier=loaded.at[stage])
                copy(matrix_ref, (pl.ds(first_output, block), columns), matrices.at[stage])
                copy(x_ref, (pl.ds(first_row, rows), columns), xs.at[stage])

        def compute(round: Array) -> None:
            first_row, first_output = item(round)
            first_output += worker * _OUTPUTS
            shape, own = (_OUTPUTS, _ROWS), pl.ds(first_output, _OUTPUTS)

            def of_rows(group: Array | int, part: int) -> Array:
                own = x_scales_ref.at[group, pl.ds(first_row + part * _ROWS, _ROWS)]
                return along(1, load(own, _WGMMA.reduce(0)), shape, _WGMMA)

            def add_group(step: Array, sums: list[Array]) -> list[Array]:
                stage = round * steps + step & _STAGES - 1
                scale = along(0, load(scales_ref.at[own, step], _WGMMA.reduce(1)), shape, _WGMMA)
                left, added = matrices.at[stage, pl.ds(worker * _OUTPUTS, _OUTPUTS)], []
                own_scales: Any = of_rows(step, 0) if by_group else None
                plgpu.barrier_wait(loaded.at[stage])
                for part in range(parts):
                    right = xs.at[stage, pl.ds(part * _ROWS, _ROWS)]
                    new = _sums(left, right, worker)
                    if part == parts - 1:
                        plgpu.barrier_arrive(consumed.at[stage])
                    added.append(sums[part] + (new * own_scales if by_group else new) * scale)
                return added

            sums = lax.fori_loop(0, jnp.int32(steps), add_group, [zeros(shape)] * parts)

            @pl.when(first_output < outputs)
            def _() -> None:
                for part, own_sums in enumerate(sums):
                    own_sums = own_sums if by_group else own_sums * of_rows(0, part)
                    copies.wait_until_sent(only_read=True)
                    store_transposed(outgoing.at[worker], own_sums)
                    own_rows = pl.ds(first_row + part * _ROWS, _ROWS)
                    copies.send(outgoing.at[worker], out_ref.at[own_rows, own])

        @pl.when(worker < _WORKERS)
        def _() -> None:
            move_registers("increase")
            pl.when(worker == 1)(lambda: _instruction(_FIRST_TURN))
            pl.loop(0, rounds)(compute)
            pl.when(worker == 0)(lambda: _instruction(_LAST_TURN))
            copies.wait_until_sent()

        @pl.when(worker == _WORKERS)
        def _() -> None:
            move_registers("decrease")
            pl.loop(0, rounds)(fetch)
            pl.loop(rounds * steps, rounds * steps + _STAGES)(wait_until_free)

    out = kernel(
        fp8_product_kernel,
        out_type=jax.ShapeDtypeStruct((tiles * rows, round_up(outputs, _OUTPUTS)), dtype),
        scratch_types=(
            swizzled((_STAGES, rows, GROUP), codes.dtype),
            swizzled((_STAGES, block, GROUP), codes.dtype),
            swizzled((_WORKERS, _ROWS, _OUTPUTS), dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
            plgpu.Barrier(num_arrivals=_WORKERS, num_barriers=_STAGES),
        ),
        grid=(grid,),
        grid_names=("block",),
        num_threads=_WORKERS + 1,
        thread_name="worker",
        compiler_params=options(),
    )(
        codes,
        pad_last(matrix, 8 if outputs >= block else block, 1),
        scales.reshape(len(codes), -1).T,
        pad_last(weight.scales, block, 1),
    )
    return out[:count, :outputs], *kept


def _sums(left: Ref, right: Ref, worker: Array) -> Float32[Array, "outputs rows"]:
    """`left @ right.T` over one group. Pallas would first write zeros to all the sums."""
    if interpreting():
        return multiply(Product(left, right, transpose_right=True))[0]
    count = _ROWS // 2  # registers
    sums = ", ".join(f"${n}" for n in range(count))
    steps = "".join(_WGMMA_STEP.format(sums, count, count + 1, 2 * n, min(n, 1)) for n in range(4))
    text = (
        f"{{ .reg .b64 a, b; .reg .b32 t; {_TAKE_TURN.format(f'${count + 2}')} "
        f"wgmma.fence.sync.aligned; {steps} wgmma.commit_group.sync.aligned; {_GIVE_TURN} "
        "wgmma.wait_group.sync.aligned 0; }"
    )
    result = plgpu.ShapeDtypeStruct((_OUTPUTS, _ROWS), np.dtype("float32"), layout=_WGMMA)
    types = plgpu.Layout.WG_SPLAT(), ptx.swizzled_type(left), ptx.swizzled_type(right)

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def on_tensor_cores(_: Any, worker: Any, *refs: ir.Value) -> Any:
        chunks = (ptx.divided(ptx.address(ref, 32), ptx.CHUNK_BYTES)[0] for ref in refs)
        int64 = ir.IntegerType.get_signless(64)
        starts = [arith.extui(int64, arith.andi(x, ptx.int32(2**14 - 1))) for x in chunks]
        operands = [*starts, worker.registers.item()]
        return as_sums(ptx.run(text, "f" * count + "llr", operands, ir.F32Type.get()), result.shape)

    return on_tensor_cores(worker, left, right)


def _instruction(text: str) -> None:
    if not interpreting():
        plgpu.inline_mgpu()(lambda _: ptx.run(text, "", []) or None)()
