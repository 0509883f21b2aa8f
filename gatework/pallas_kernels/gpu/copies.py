"""Copies of matrices between global and shared memory.

A Hopper's TMA makes them. On other GPUs a warpgroup's threads do, 16 bytes each at a time, with the
same layouts and the same barriers.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array

from gatework import internals
from gatework.pallas_kernels.gpu import ptx
from gatework.pallas_kernels.gpu.hardware import interpreting, is_hopper
from gatework.pallas_kernels.gpu.registers import LANES, SWIZZLE_BYTES, TILE_ROWS, WARPS, Ref

_THREADS = WARPS * LANES
_FETCH = "cp.async.cg.shared.global.L2::128B [$0 + {0}], [$1 + {1}], 16, $2;"
_ARRIVE = "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];"
_SEND = (
    "{{ .reg .b32 a, b, c, d; ld.shared.v4.b32 {{a, b, c, d}}, [$0 + {0}]; "
    "st.global.v4.b32 [$1 + {1}], {{a, b, c, d}}; }}"
)


def _by_tma() -> bool:
    return is_hopper() or interpreting()


def is_short(matrix: Ref) -> bool:
    """Too few rows for TMA's tiles. Threads then copy it, so `commit` before `wgmma` reads it."""
    return matrix.shape[-2] < TILE_ROWS


def fetch(
    source: Ref, window: tuple[Any, ...], buffer: Ref, barrier: Ref, plain: bool = False
) -> None:
    """Starts to copy `source[window]`, and arrives at `barrier` when that is done.

    The buffer is `swizzled` unless it is `plain`. Where a `pl.ds` does not divide its axis, what
    lies past the end is read as zeros.
    """
    if _by_tma() and (plain or not is_short(source)):
        plgpu.copy_gmem_to_smem(source.at[window], buffer, barrier)
        return
    starts = [*(getattr(span, "start", span) for span in window), 0, 0][: source.ndim]
    first = functools.reduce(lambda at, n: at * source.shape[n] + starts[n], range(source.ndim), 0)
    sizes = zip(source.shape[-2:], buffer.shape, starts[-2:], strict=True)
    ends = {n: jnp.int32(size - at) for n, (size, span, at) in enumerate(sizes) if size % span}
    scalars = internals.address_of(source), internals.address_of(barrier), jnp.int32(first), ends
    types = jax.tree.map(lambda _: plgpu.Layout.WG_SPLAT(), scalars)

    layout = plgpu.RefType() if plain else ptx.swizzled_type(buffer, source.shape[-1])

    @plgpu.inline_mgpu(arg_types=(layout, types))
    def start(_: Any, shared: ir.Value, scalars: Any) -> None:
        base, barrier, first = (x.registers.item() for x in scalars[:3])
        start = ptx.times_plus(arith.extui(base.type, first), source.dtype.itemsize, base)
        for offsets, addresses, place in _chunks(start, buffer.shape, source.shape[-1], shared):
            size = ptx.int32(ptx.CHUNK_BYTES)
            for axis, end in scalars[3].items():
                inside = arith.cmpi(arith.CmpIPredicate.slt, place(axis), end.registers.item())
                size = arith.select(inside, size, ptx.int32(0))
            ptx.run(_FETCH.format(*offsets), "rlr", [*addresses, size])
        ptx.run(_ARRIVE, "r", [arith.trunci(first.type, barrier)])

    start(buffer, scalars)


def prefetch(source: Ref, index: Array, size: int) -> None:
    """Asks the L2 cache for one piece of `size` bytes. Only a Hopper's TMA can."""
    if interpreting() or not is_hopper():
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT(),) * 2)
    def ask(_: Any, *scalars: Any) -> None:
        base, index = (x.registers.item() for x in scalars)
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            start = ptx.times_plus(arith.extui(base.type, index), size, base)
            ptx.run(f"cp.async.bulk.prefetch.L2.global [$0], {size};", "l", [start])

    ask(internals.address_of(source), index)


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
    if _by_tma() and not is_short(target):
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, target)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), ptx.swizzled_type(buffer)))
    def copy(_: Any, target: ir.Value, buffer: ir.Value) -> None:
        kind: Any = ir.MemRefType(target.type)
        width = kind.get_strides_and_offset()[0][0]
        for offsets, addresses, _ in _chunks(ptx.address(target, 64), kind.shape, width, buffer):
            ptx.run(_SEND.format(*offsets), "rl", addresses)

    copy(target, buffer)


def wait_until_sent(pending: int = 0, *, only_read: bool = False) -> None:
    if _by_tma():
        plgpu.wait_smem_to_gmem(pending, wait_read_only=only_read)


def _chunks(
    start: ir.Value, shape: Sequence[int], width: int, buffer: ir.Value
) -> Iterator[tuple[tuple[int, int], list[ir.Value], Callable[[int], ir.Value]]]:
    """This thread's chunks of a window, at `start` in an array of `width` columns.

    Each has offsets from the thread's two addresses, and its index along either axis.
    """
    size = utils.bytewidth(ir.MemRefType(buffer.type).element_type)
    (rows, columns), stride, shared = shape, width * size, ptx.SharedMatrix.of(buffer)
    each = ptx.CHUNK_BYTES // size
    wide = math.gcd(shared.chunks, SWIZZLE_BYTES // ptx.CHUNK_BYTES)
    row, chunk = ptx.divided(ptx.divided(utils.thread_idx(), _THREADS)[1], wide)
    within = ptx.times_plus(row, stride, arith.muli(chunk, ptx.int32(ptx.CHUNK_BYTES)))
    addresses = [shared.address(row, chunk), arith.addi(start, arith.extui(start.type, within))]
    for first in range(0, rows, _THREADS // wide):
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, row, ptx.int32(rows - first))):
            for at in range(0, columns // each, wide):

                def place(axis: int, first: int = first, at: int = at) -> ir.Value:
                    index, factor, plus = (chunk, each, at * each) if axis else (row, 1, first)
                    return ptx.times_plus(index, factor, ptx.int32(plus))

                offsets = shared.offset(first, at), first * stride + at * ptx.CHUNK_BYTES
                yield offsets, addresses, place
