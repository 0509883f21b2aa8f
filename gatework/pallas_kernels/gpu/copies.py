"""Copies of matrices between global and shared memory.

A Hopper's TMA makes them. On other GPUs a warpgroup's threads do, 16 bytes each at a time, with the
same layouts and the same barriers.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from gatework import internals
from gatework.pallas_kernels.gpu import ptx
from gatework.pallas_kernels.gpu.hardware import interpreting, is_hopper
from gatework.pallas_kernels.gpu.registers import LANES, SWIZZLE_BYTES, TILE_ROWS, WARPS, Ref

_THREADS = WARPS * LANES
_FETCH = "cp.async.cg.shared.global.L2::128B [$0 + {0}], [$1 + {1}], 16, $2;"
_SEND = (
    "{{ .reg .b32 a, b, c, d; ld.shared.v4.b32 {{a, b, c, d}}, [$0 + {0}]; "
    "st.global.v4.b32 [$1 + {1}], {{a, b, c, d}}; }}"
)


def _by_tma() -> bool:
    return is_hopper() or interpreting()


def is_short(source: Ref, buffer: Ref) -> bool:
    """Too few rows for TMA's tiles. Threads then copy it, so `commit` before `wgmma` reads it."""
    return source.shape[-2] < TILE_ROWS and internals.tile_columns(buffer) is not None


def fetch(source: Ref, window: tuple[Any, ...], buffer: Ref, barrier: Ref) -> None:
    """Starts to copy `source[window]`, and arrives at `barrier` when that is done.

    Where a `pl.ds` does not divide its axis, what lies past the end is read as zeros.
    """
    if _by_tma() and not is_short(source, buffer):
        plgpu.copy_gmem_to_smem(source.at[window], buffer, barrier)
        return
    spans = [
        (span, size)
        for span, size in zip(window, source.shape, strict=False)
        if type(span) is pl.Slice
    ]
    ends = {n: jnp.int32(size - s.start) for n, (s, size) in enumerate(spans) if size % s.size}
    types = plgpu.RefType(), ptx.type_of(buffer), dict.fromkeys(ends, plgpu.Layout.WG_SPLAT())

    @plgpu.inline_mgpu(arg_types=types)
    def start(_: Any, source: ir.Value, buffer: ir.Value, ends: dict[int, Any]) -> None:
        for offsets, addresses, place in _chunks(source, buffer):
            size = ptx.int32(ptx.CHUNK_BYTES)
            for axis, end in ends.items():
                inside = arith.cmpi(arith.CmpIPredicate.slt, place(axis), end.registers.item())
                size = arith.select(inside, size, ptx.int32(0))
            ptx.run(_FETCH.format(*offsets), "rlr", [*addresses, size])

    start(source.at[window], buffer, ends)
    arrive = "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];"
    internals.with_barrier_address(barrier, lambda address: ptx.run(arrive, "r", [address]))


def finish_fetching() -> None:
    """A thread that made its own copies must outlive them."""
    if not interpreting():
        plgpu.inline_mgpu()(lambda _: ptx.run("cp.async.wait_all;", "", []) or None)()


def commit() -> None:
    """Orders loads and stores of shared memory before those of TMA and `wgmma`."""
    if _by_tma():
        plgpu.commit_smem()


def send(buffer: Ref, target: Ref) -> None:
    """Starts to copy out what this warpgroup has stored in `buffer`, or its first rows."""
    if _by_tma() and not is_short(target, buffer):
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, target)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), ptx.type_of(buffer)))
    def copy(_: Any, target: ir.Value, buffer: ir.Value) -> None:
        for offsets, addresses, _ in _chunks(target, buffer):
            ptx.run(_SEND.format(*offsets), "rl", addresses)

    copy(target, buffer)


def wait_until_sent(pending: int = 0, *, only_read: bool = False) -> None:
    if _by_tma():
        plgpu.wait_smem_to_gmem(pending, wait_read_only=only_read)


def _chunks(
    window: ir.Value, buffer: ir.Value
) -> Iterator[tuple[tuple[int, int], list[ir.Value], Callable[[int], ir.Value]]]:
    """This thread's chunks: offsets from its two addresses, and the index along either axis."""
    kind: Any = ir.MemRefType(window.type)
    size, shared = utils.bytewidth(kind.element_type), ptx.SharedMatrix.of(buffer)
    (rows, columns), stride = kind.shape, kind.get_strides_and_offset()[0][0] * size
    each = ptx.CHUNK_BYTES // size
    wide = math.gcd(shared.chunks, SWIZZLE_BYTES // ptx.CHUNK_BYTES)
    row, chunk = ptx.divided(ptx.divided(utils.thread_idx(), _THREADS)[1], wide)
    within = ptx.times_plus(row, stride, arith.muli(chunk, ptx.int32(ptx.CHUNK_BYTES)))
    start = ptx.address(window, 64)
    addresses = [shared.address(row, chunk), arith.addi(start, arith.extui(start.type, within))]
    for first in range(0, rows, _THREADS // wide):
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, row, ptx.int32(rows - first))):
            for at in range(0, columns // each, wide):

                def place(axis: int, first: int = first, at: int = at) -> ir.Value:
                    index, factor, plus = (chunk, each, at * each) if axis else (row, 1, first)
                    return ptx.times_plus(index, factor, ptx.int32(plus))

                offsets = shared.offset(first, at), first * stride + at * ptx.CHUNK_BYTES
                yield offsets, addresses, place
