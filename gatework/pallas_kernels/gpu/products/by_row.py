"""Products in which each row reads a weight of its own, as in decoding one sequence.

Nothing is used twice, so there is no pipeline to fill: many small blocks load 16 bytes a lane
straight into registers. No weight is rounded. With a prologue there are only as many blocks as the
chip holds at once, since each computes all of it, and each takes several slabs of outputs in turn.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Int32

from gatework.formats import Quantized
from gatework.formats.packing import RUN, TILE_WORDS
from gatework.pallas_kernels.arrays import added, pad_last, quotient_and_rest
from gatework.pallas_kernels.formula import Formula
from gatework.pallas_kernels.gpu import vectors
from gatework.pallas_kernels.gpu.hardware import kernel, sm_count, store_as, synchronize
from gatework.pallas_kernels.gpu.products.factors import factors_of
from gatework.pallas_kernels.gpu.products.tiling import Stack, is_sliced
from gatework.pallas_kernels.gpu.products.window import Loaded, Window, tile_sums
from gatework.pallas_kernels.gpu.registers import Ref, iota, options, store

_RESIDENT_BLOCKS = 3  # on an SM, at up to 168 registers a thread. One more would wait its turn
_FEWEST_BLOCKS = 2  # for each SM, or slabs get thinner


class _Cuts(NamedTuple):
    """A slab of outputs takes `turns`, in each of which a block loads `together` windows."""

    window: Window
    row: tuple[int, int, int, int]  # the shape of x: groups, tiles, slots and their columns
    turns: int
    together: int


def _cuts(weight: Stack, parts: int, pairs: int, has_prologue: bool) -> _Cuts:
    slots, tiles, by_outputs = 1, 1, False
    each, loads = 2, 8  # the outputs of a lane, and its loads in a turn
    if isinstance(weight, Quantized):
        slots = RUN // TILE_WORDS if is_sliced(weight) else 16 // weight.bits
        tiles, by_outputs = weight.block // (slots * TILE_WORDS), has_prologue and weight.bits == 4
        each = loads = 2 * slots if weight.packed_format.integers and not has_prologue else 4
    outputs, groups = weight.shape[1] // parts, pl.cdiv(weight.shape[2], tiles * slots * TILE_WORDS)
    within = functools.partial(Window.within, outputs, groups, tiles, by_outputs=by_outputs)
    each //= parts
    while each > 1 and pairs * outputs < _FEWEST_BLOCKS * sm_count() * within(each).shape[0]:
        each //= 2
    window = within(each)
    slab, span = window.shape[:2]
    turns = pl.cdiv(groups, span * (loads // (each * parts)))
    window = window._replace(shape=(parts * slab, *window.shape[1:]))
    return _Cuts(window, (groups, tiles, slots, TILE_WORDS), turns, pl.cdiv(groups, span * turns))


@functools.partial(jax.jit, static_argnames=("dtype", "before", "after"))
def fused_rows(
    inputs: list[Array],
    weight: Stack,
    experts: Int32[Array, "tokens k"] | None,
    dtype: DTypeLike,
    before: Formula | None = None,
    after: Formula | None = None,
) -> tuple[Array, ...]:
    """`fusable.each_row`, with a prologue and an epilogue.

    Args:
        inputs: x alone, or the arrays of `before`.
        before: its first result is x, for one token. Its others are returned after the product.
        after: acts on each product, or on the pairs from the two halves of the outputs.
    """
    parts, (count, _, width) = len(after.reads) if after else 1, weight.shape
    tokens, k = (1 if before else len(inputs[0]), 1) if experts is None else experts.shape
    window, row, turns, together = _cuts(weight, parts, tokens * k, bool(before))
    outputs, slab, span = weight.shape[1] // parts, window.shape[0] // parts, window.shape[1]
    (groups, tiles), height = row[:2], max(outputs, slab)
    blocks = slabs = pl.cdiv(height, slab)
    if before:
        blocks = min(slabs, pl.cdiv(sm_count() * _RESIDENT_BLOCKS, k))
    else:
        inputs = [pad_last(inputs[0], TILE_WORDS).reshape(tokens, *row)]

    def in_tiles(array: Array, words: int = 1) -> Array:
        array = pad_last(array.reshape(count, parts, outputs, -1), height, words)
        by_group = array.shape[3] == groups
        return array if by_group else array.reshape(count, parts, height, groups, tiles, -1)

    arrays = [in_tiles(jax.tree.leaves(weight)[0], 1 if is_sliced(weight) else TILE_WORDS)]
    arrays += map(in_tiles, factors_of(weight)) if isinstance(weight, Quantized) else ()

    def row_product_kernel(sources: list[Ref], refs: list[Ref], chosen: Ref, *rest: Ref) -> None:
        out_ref, *kept_refs = rest[: len(out_type)]
        token, place, block = (lax.axis_index(name) for name in ("token", "place", "block"))
        expert = 0 if experts is None else jnp.clip(chosen[token, place], 0, count - 1)
        x_ref = rest[-1] if before else sources[0].at[token]

        # The last slab and the last window move back into bounds. What they repeat is dropped.
        def windows_of(turn: Array | int) -> list[tuple[Any, pl.Slice]]:
            firsts = ((turn * together + index) * span for index in range(together))
            return [(first, pl.ds(jnp.minimum(first, groups - span), span)) for first in firsts]

        def fetched(index: Array, turn: Array | int) -> list[Loaded]:
            own = pl.ds(jnp.minimum(index * slab, height - slab), slab)
            rows = [[ref.at[expert, part, own] for part in range(parts)] for ref in refs]
            return [window.loaded(weight, rows, columns) for _, columns in windows_of(turn)]

        def sums_of(turn: Array | int, loaded: list[Loaded]) -> Array:
            def one(first: Array, columns: pl.Slice, own: Loaded) -> Array:
                sums = tile_sums(window, weight, own, x_ref.at[columns])
                if turns * together * span == groups:
                    return sums
                fresh = iota(sums.shape, 1, window.layout.reduce(3)) >= first - columns.start
                return jnp.where(fresh, sums, 0.0)

            return added(one(*at, own) for at, own in zip(windows_of(turn), loaded, strict=True))

        def finish(index: Array, sums: Array) -> None:
            results = sums.sum(axis=2).sum(axis=1).astype(dtype)
            if after:
                halves = {read: results[read.array * slab :][:slab] for read in after.reads}
                [results] = after.evaluated(halves)
            if slab == 1:  # Mosaic stores one element only as a scalar
                out_ref[token, place, index] = results.astype("f").sum().astype(out_ref.dtype)
            else:
                store(out_ref.at[token, place, pl.ds(index * slab, slab)], results)

        if not before:

            def add(turn: Array | int, sums: Array) -> Array:
                return sums + sums_of(turn, fetched(block, turn))

            if turns == 1:
                return finish(block, sums_of(0, fetched(block, 0)))
            return finish(block, lax.fori_loop(0, jnp.int32(turns), add, window.zeros()))

        # The first weights are on their way while the prologue runs.
        reads, first = vectors.loaded(before, sources), fetched(block, 0)
        x, *kept = vectors.results(before, reads, width)
        store_as(x_ref, x)
        for ref, value in zip(kept_refs, kept, strict=True):
            pl.when(block + place == 0)(functools.partial(store, ref, value))
        synchronize()
        items = quotient_and_rest(slabs - block + blocks - 1, blocks)[0] * turns

        def place_of(item: Array) -> tuple[Array, Array]:
            round, turn = quotient_and_rest(item, turns)
            return block + round * blocks, turn

        def step(item: Array, carry: tuple[list[Loaded], Array]) -> tuple[list[Loaded], Array]:
            following = fetched(*place_of(jnp.minimum(item + 1, items - 1)))
            index, turn = place_of(item)
            sums = sums_of(turn, carry[0]) + jnp.where(turn == 0, 0.0, carry[1])
            pl.when(turn == turns - 1)(lambda: finish(index, sums))
            return following, sums

        if slabs * turns == blocks:
            return finish(block, sums_of(0, first))
        lax.fori_loop(0, items, step, (first, window.zeros()))

    shape = tokens, k, slabs * slab
    out_type: list[Any] = [jax.ShapeDtypeStruct(shape, after.dtypes[0] if after else dtype)]
    out_type += vectors.result_types(before, width)[1:] if before else []
    out, *kept = kernel(
        row_product_kernel,
        out_type=out_type,
        scratch_types=[plgpu.SMEM(row, before.dtypes[0])] if before else [],
        grid=(tokens, k, blocks),
        grid_names=("token", "place", "block"),
        # Safe: the inputs are only read, the outputs are only written, and x has its barrier. A sum
        # across warps brings its own.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(inputs, arrays, experts)
    if height % slab:
        return jnp.concatenate([out[..., :-slab], out[..., -(height % slab) :]], axis=-1), *kept
    return out[..., :outputs], *kept
