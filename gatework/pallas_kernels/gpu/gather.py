"""Gives every block of a cluster what each of them has computed, with no second barrier."""

import itertools
from typing import Any

from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from gatework import internals
from gatework.pallas_kernels.gpu import ptx
from gatework.pallas_kernels.gpu.hardware import interpreting, synchronize
from gatework.pallas_kernels.gpu.registers import LANES, WARPS, Ref

_THREADS = WARPS * LANES
_EXPECT = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {};"
# Unlike a plain store to another block, this one tells that block's barrier when it has landed.
_SEND = (
    "{{ .reg .b32 x, place, barrier; ld.shared.b32 x, [$0]; "
    "mapa.shared::cluster.u32 place, $0, {0}; mapa.shared::cluster.u32 barrier, $1, {0}; "
    "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], x, [barrier]; }}"
)


def barrier_for(axis: str) -> Any:
    return plgpu.ClusterBarrier(collective_axes=(axis,)) if interpreting() else plgpu.Barrier()


def gather(rows: Ref, size: int, barrier: Ref, axis: str) -> None:
    """Block n has stored the n-th `size` columns. Starts to fill in the rest: wait at `barrier`.

    The rows are float32, and a multiple of 128 long. The interpreter cannot store to another
    block, so there the blocks only meet.
    """
    if interpreting():
        return plgpu.barrier_arrive(barrier)
    (count, width), first = rows.shape, lax.axis_index(axis) * size

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[plgpu.Layout.WG_SPLAT()] * 2))
    def send(_: Any, rows: ir.Value, *scalars: Any) -> None:
        thread, (barrier, first) = utils.thread_idx(), (x.registers.item() for x in scalars)
        barrier = arith.trunci(thread.type, barrier)
        ptx.run(_EXPECT.format(4 * count * width // _THREADS), "r", [barrier])
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, thread, ptx.int32(size))):
            start = ptx.times_plus(arith.addi(first, thread), 4, ptx.address(rows, 32))
            for row, block in itertools.product(range(count), range(width // size)):
                place = arith.addi(start, ptx.int32(4 * row * width))
                ptx.run(_SEND.format(block), "rr", [place, barrier])

    synchronize()
    send(rows, internals.address_of(barrier), first)
