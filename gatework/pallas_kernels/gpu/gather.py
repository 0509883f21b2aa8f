"""Gives every block of a cluster what each of them has computed, with no second barrier."""

from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, Float32

from gatework import internals
from gatework.pallas_kernels.gpu import ptx
from gatework.pallas_kernels.gpu.hardware import interpreting, synchronize
from gatework.pallas_kernels.gpu.registers import LANES, WARPS, Ref, store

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


def gather(piece: Float32[Array, " size"], pieces: Ref, barrier: Ref, axis: str) -> None:
    """Starts to fill every block's `pieces`, whose length is a multiple of 128. Wait at `barrier`.

    The interpreter cannot store to another block. There the blocks only meet.
    """
    own = pieces.at[pl.ds(lax.axis_index(axis) * len(piece), len(piece))]
    store(own, piece)
    if interpreting():
        return plgpu.barrier_arrive(barrier)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT()))
    def send(_: Any, own: ir.Value, barrier: Any) -> None:
        thread = utils.thread_idx()
        barrier = arith.trunci(thread.type, barrier.registers.item())
        ptx.run(_EXPECT.format(4 * pieces.shape[0] // _THREADS), "r", [barrier])
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, thread, ptx.int32(len(piece)))):
            place = ptx.times_plus(thread, 4, ptx.address(own, 32))
            for block in range(pieces.shape[0] // len(piece)):
                ptx.run(_SEND.format(block), "rr", [place, barrier])

    synchronize()
    send(own, internals.address_of(barrier))
