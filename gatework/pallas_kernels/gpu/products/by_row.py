"""Products in which each row reads a weight of its own, as in decoding one sequence.

Nothing is used twice, so there is no pipeline to fill: many small blocks load 16 bytes a lane
straight into registers. No weight is rounded. Every block computes all of a prologue. So a large
product with one has a single block for each SM, whose warpgroups take slabs of outputs in turn.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.formats import Quantized
from gatework.formats.packing import TILE_WORDS
from gatework.formats.sizes import bytes_of
from gatework.pallas_kernels.arrays import added, pad_last, quotient_and_rest
from gatework.pallas_kernels.formula import Formula
from gatework.pallas_kernels.gpu import copies, vectors
from gatework.pallas_kernels.gpu.hardware import kernel, store_as, synchronize
from gatework.pallas_kernels.gpu.products.cuts import Work, cuts
from gatework.pallas_kernels.gpu.products.factors import factors_of
from gatework.pallas_kernels.gpu.products.tiling import Stack, is_sliced
from gatework.pallas_kernels.gpu.products.window import Loaded, tile_sums
from gatework.pallas_kernels.gpu.registers import Ref, iota, options, store

type Index = Array | int

_AHEAD_BYTES, _MOST_EACH, _LINE_BYTES = 2**22, 2**15, 128
_ASKING = 384  # warpgroups


@functools.partial(jax.jit, static_argnames=("dtype", "absent", "before", "after"))
def fused_rows(
    inputs: list[Array],
    weight: Stack,
    experts: Int32[Array, "tokens k"] | None,
    shares: Float[Array, "tokens k"] | None,
    dtype: DTypeLike,
    absent: str = "nan",
    before: Formula | None = None,
    after: Formula | None = None,
    following: Array | None = None,
) -> tuple[Array, ...]:
    """`fusable.each_row`, or with `shares` `mixed_rows`, with a prologue and an epilogue.

    Args:
        inputs: x alone, or the arrays of `before`.
        before: its first result is x, for one token. Its others are returned after the product.
        after: acts on each product, or on the pairs from the two halves of the outputs.
        following: the next product's weight. Memory would idle while one kernel ends and the next
            starts, so the last warpgroups ask the cache for its beginning.
    """
    parts, (count, _, width) = len(after.reads) if after else 1, weight.shape
    tokens, k = (1 if before else len(inputs[0]), 1) if experts is None else experts.shape
    places, summed = (k, 1) if shares is None else (1, k)
    x_dtype, outputs = before.dtypes[0] if before else inputs[0].dtype, weight.shape[1] // parts
    work = Work(x_dtype, parts, tokens * places, summed, bool(before))
    window, row, turns, together, blocks, workers = cuts(weight, work)
    slab, span, (groups, tiles) = window.shape[0] // parts, window.shape[1], row[:2]
    height, slabs, across = max(outputs, slab), pl.cdiv(outputs, slab), pl.cdiv(groups, span)
    if not before:
        inputs = [pad_last(inputs[0], TILE_WORDS).reshape(tokens, summed, *row)]

    def in_tiles(array: Array, words: int = 1) -> Array:
        array = pad_last(array.reshape(count, parts, outputs, -1), height, words)
        by_group = array.shape[3] == groups
        return array if by_group else array.reshape(count, parts, height, groups, tiles, -1)

    arrays = [in_tiles(jax.tree.leaves(weight)[0], 1 if is_sliced(weight) else TILE_WORDS)]
    arrays += map(in_tiles, factors_of(weight)) if isinstance(weight, Quantized) else ()

    def row_product_kernel(following_ref: Ref | None, *refs: Any) -> None:
        multiply(*refs)
        if following_ref is not None:
            asking = min(total := places * blocks * workers, _ASKING)
            wanted = min(_AHEAD_BYTES, bytes_of(following), asking * _MOST_EACH)
            size = wanted // (asking * _LINE_BYTES) * _LINE_BYTES
            place, block, worker = (lax.axis_index(name) for name in ("place", "block", "worker"))
            index = (place * workers + worker) * blocks + block - (total - asking)
            pl.when(index >= 0)(lambda: copies.prefetch(following_ref, index, size))

    def multiply(
        sources: list[Ref], refs: list[Ref], chosen: Ref, shares_ref: Ref | None, *rest: Ref
    ) -> None:
        out_ref, *kept_refs, x_smem, x_stored = rest
        token, place, block = (lax.axis_index(name) for name in ("token", "place", "block"))

        # The last slab and the last window move back into bounds. What they repeat is dropped.
        def windows_of(turn: Index) -> Iterator[tuple[Any, Any, pl.Slice]]:
            """For each, the product that it is of, its first new group, and its groups."""
            for at in (turn * together + index for index in range(together)):
                term: Index = 0
                if summed > 1:
                    term = jnp.minimum(quotient_and_rest(jnp.int32(at), across)[0], summed - 1)
                first = (at - term * across) * span
                yield term, first, pl.ds(jnp.minimum(first, groups - span), span)

        def fetched(index: Array, turn: Index) -> list[Loaded]:
            def one(term: Index, _: Index, columns: pl.Slice) -> Loaded:
                expert = 0 if experts is None else chosen[token, place + term].clip(0, count - 1)
                rows = [[ref.at[expert, part, own] for part in range(parts)] for ref in refs]
                return window.loaded(weight, rows, columns)

            own = pl.ds(jnp.minimum(index * slab, height - slab), slab)
            return [*itertools.starmap(one, windows_of(turn))]

        def sums_of(turn: Index, loaded: list[Loaded]) -> Array:
            def one(term: Index, first: Index, columns: pl.Slice, own: Loaded) -> Array:
                whole = sources[0].at[token, term] if x_smem is None else x_smem
                sums = tile_sums(window, weight, own, whole.at[columns])
                if shares_ref is not None:
                    known = (chosen[token, term] >= 0) & (chosen[token, term] < count)
                    sums = jnp.where(known, sums * shares_ref[token, term], float(absent))
                if turns * together * span == summed * groups:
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

        reads = vectors.loaded(before, sources) if before else {}

        def prologue() -> None:
            assert before
            x, *kept = vectors.results(before, reads, width)
            store_as(x_smem, x)
            synchronize()
            if workers > 1:
                plgpu.barrier_arrive(x_stored)
            for ref, value in zip(kept_refs, kept, strict=True):
                pl.when(block + place == 0)(functools.partial(store, ref, value))

        def add(turn: Index, sums: Array) -> Array:
            return sums + sums_of(turn, fetched(block, turn))

        if workers > 1:
            mine = block + lax.axis_index("worker") * blocks, slabs, workers * blocks
            steps = fetched, sums_of, finish
            return _in_turn(mine, turns, prologue, x_stored, *steps, window.zeros())
        if turns > 1 and not before:
            return finish(block, lax.fori_loop(0, jnp.int32(turns), add, window.zeros()))
        first = fetched(block, 0)
        if before:
            prologue()
        sums = sums_of(0, first)
        finish(block, lax.fori_loop(1, jnp.int32(turns), add, sums) if turns > 1 else sums)

    shape = tokens, places, slabs * slab
    out_type: list[Any] = [jax.ShapeDtypeStruct(shape, after.dtypes[0] if after else dtype)]
    out_type += vectors.result_types(before, width)[1:] if before else []
    out, *kept = kernel(
        row_product_kernel,
        out_type=out_type,
        scratch_types=(
            plgpu.SMEM(row, x_dtype) if before else None,
            plgpu.Barrier() if workers > 1 else None,
        ),
        grid=(tokens, places, blocks),
        grid_names=("token", "place", "block"),
        num_threads=workers,
        thread_name="worker",
        # Safe: the inputs are only read, the outputs are only written, and x has its barrier. A sum
        # across warps brings its own, and only one worker has any.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(following, inputs, arrays, experts, shares)
    if height % slab:
        return jnp.concatenate([out[..., :-slab], out[..., -(height % slab) :]], axis=-1), *kept
    return out[..., :outputs], *kept


def _in_turn(
    slabs: tuple[Array, int, int],
    turns: int,
    prologue: Callable[[], None],
    x_stored: Ref,
    fetched: Callable[[Array, Array], list[Loaded]],
    sums_of: Callable[[Array, list[Loaded]], Array],
    finish: Callable[[Array, Array], None],
    zeros: Array,
) -> None:
    """A worker's range of `slabs`, with the loads of two turns on their way."""
    start, stop, stride = slabs
    items = quotient_and_rest(stop - start + stride - 1, stride)[0] * turns

    def place_of(item: Index) -> tuple[Array, Array]:
        round, turn = quotient_and_rest(jnp.maximum(jnp.minimum(item, items - 1), 0), turns)
        return start + round * stride, turn

    def two_items(count: Array, carry: tuple[list[Any], Array]) -> tuple[list[Any], Array]:
        following, sums = [], carry[1]
        for item, loaded in zip((2 * count, 2 * count + 1), carry[0], strict=True):
            index, turn = place_of(item)
            sums = sums_of(turn, loaded) + jnp.where(turn == 0, 0.0, sums)
            following.append(fetched(*place_of(item + 2)))
            pl.when((turn == turns - 1) & (item < items))(functools.partial(finish, index, sums))
        return following, sums

    # The barrier keeps these loads ahead of the prologue. More of them would delay its own.
    first = fetched(*place_of(0))
    synchronize()
    pl.when(lax.axis_index("worker") == 0)(prologue)
    second = fetched(*place_of(1))
    plgpu.barrier_wait(x_stored)
    lax.fori_loop(0, (items + 1) >> 1, two_items, ([first, second], zeros))
