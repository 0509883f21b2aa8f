"""Products in which each row reads a weight of its own, as in decoding one sequence.

Nothing is used twice, so there is no pipeline to fill: many small blocks load 16 bytes a lane
straight into registers. No weight is rounded.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Float, Int32, Shaped

from gatework.formats import Quantized
from gatework.formats.packing import RUN, TILE_WORDS
from gatework.pallas_kernels.arrays import pad_last
from gatework.pallas_kernels.gpu.hardware import interpreting
from gatework.pallas_kernels.gpu.products.dequantize import elements, plus_power
from gatework.pallas_kernels.gpu.products.factors import factors_of, scale_and_bias
from gatework.pallas_kernels.gpu.products.tiling import Stack, is_sliced
from gatework.pallas_kernels.gpu.products.warp_mma import group_sums
from gatework.pallas_kernels.gpu.registers import (
    LANES,
    WARPS,
    Layout,
    Ref,
    iota,
    load,
    options,
    store,
    tiled,
    zeros,
)

_TENSOR_CORE_OUTPUTS = 8192  # with fewer, there are too few waves of blocks for them to pay


class _Window(NamedTuple):
    """The words that a block loads at once. A lane holds one tile of each of a few outputs.

    A tile is one of planes, or a run of slices. A group is the columns of the widest factor.
    """

    shape: tuple[int, int, int, int]  # outputs, groups, tiles in a group, words in a tile
    layout: Layout

    @staticmethod
    def within(outputs: int, groups: int, tiles: int, each: int) -> "_Window":
        side_by_side = min(LANES // tiles, 1 << groups.bit_length() - 1)
        in_a_warp = LANES // (side_by_side * tiles), side_by_side, tiles, TILE_WORDS
        # Warps split the columns if that comes out even, and otherwise the outputs.
        axis = int(groups % (WARPS * side_by_side) == 0)
        height, *rest = (size * WARPS if n == axis else size for n, size in enumerate(in_a_warp))
        layout = tiled(((height, *rest), in_a_warp), warps=axis - 8, lanes=(-4, -3, -2))
        block = height * max(min(each, outputs // height), 1)
        return _Window((block, rest[0], tiles, TILE_WORDS), layout)

    def by_word(self, columns: Float[Array, "groups tiles words"]) -> Array:
        spread = lax.broadcast_in_dim(columns.astype(jnp.float32), self.shape, (1, 2, 3))
        return plgpu.layout_cast(spread, self.layout)

    def by_tile(self, values: Array, *axes: int) -> Float[Array, "outputs groups tiles"]:
        spread = lax.broadcast_in_dim(values, self.shape[:3], axes)
        return plgpu.layout_cast(spread, self.layout.reduce(3))

    def factors(self, ref: Ref) -> list[Shaped[Array, "outputs groups tiles"]]:
        """From one entry for all of a group's tiles, or from one or two for each."""
        if ref.ndim == 2:
            return [self.by_tile(load(ref, self.layout.reduce((2, 3))).astype(jnp.float32), 0, 1)]
        return self._last_axis(ref)

    def each_word(self, ref: Ref) -> list[Array]:
        """A run of slices, with each word spread over the columns of a slot."""
        spread = (lax.broadcast_in_dim(x, self.shape, (0, 1, 2)) for x in self._last_axis(ref))
        return [plgpu.layout_cast(word, self.layout) for word in spread]

    def _last_axis(self, ref: Ref) -> list[Array]:
        return [load(ref.at[:, :, :, n], self.layout.reduce(3)) for n in range(ref.shape[3])]


def _tile_sums(
    window: _Window, weight: Stack, weight_refs: list[Ref], x_ref: Ref
) -> Float[Array, "outputs groups tiles"]:
    matrix_ref, *factor_refs = weight_refs
    sliced = is_sliced(weight)
    words: Any = window.each_word(matrix_ref) if sliced else load(matrix_ref, window.layout)
    factors = [window.factors(ref) for ref in factor_refs]
    xs = [load(x_ref.at[:, :, slot], window.layout.reduce(0)) for slot in range(x_ref.shape[2])]
    if not isinstance(weight, Quantized):
        return (words.astype(jnp.float32) * window.by_word(xs[0])).sum(axis=3)
    format, count = weight.packed_format, len(factors[0])
    groups = [
        [x.astype(jnp.float32) for x in scale_and_bias(weight, [f[n % len(f)] for f in factors])]
        for n in range(count)
    ]
    # With 4-bit weights scalar arithmetic is slower than memory, so large ones use the tensor
    # cores, at the price of more registers.
    suits = format.basic and weight.bits == 4 and format.has_biases and window.shape[2] > 1
    suits = suits and x_ref.dtype == jnp.bfloat16 and weight.shape[1] >= _TENSOR_CORE_OUTPUTS
    if suits and not interpreting():
        return _on_tensor_cores(window, words, xs, *groups[0])
    slots = elements(words, format, window.layout)
    products = [values * window.by_word(x) for values, x in zip(slots, xs, strict=True)]
    by_group = zip(itertools.batched(products, len(xs) // count), groups, strict=True)
    sums = _added(_added(own).sum(axis=3) * group[0] for own, group in by_group)
    if not format.has_biases:
        return sums
    totals = _added(x.astype(jnp.float32) for x in xs).sum(axis=2)
    return sums + groups[0][1] * window.by_tile(totals, 1, 2)


def _added(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


def _on_tensor_cores(
    window: _Window, words: Array, xs: list[Array], scale: Array, bias: Array
) -> Float[Array, "outputs groups tiles"]:
    raised = [plus_power(words, shift, 4, "bfloat16", window.layout) for shift in range(0, 16, 4)]
    # A false dependency. Otherwise ptxas loads these two last, and waits for memory twice.
    start = scale * 0 * bias
    sums, totals = group_sums([slot for slot, _ in raised], xs, start, window.layout)
    return ((sums - totals * raised[0][1]) * scale + totals * bias) * (1 / window.shape[2])


@functools.partial(jax.jit, static_argnames="dtype")
def each_row(
    x: Float[Array, "tokens in"],
    weight: Stack,
    experts: Int32[Array, "tokens k"] | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens k out"]:
    """An expert past the last is read as the last. With no `experts`, a token takes the first."""
    count, outputs = weight.shape[:2]
    tokens, k = (len(x), 1) if experts is None else experts.shape
    matrix, slots, tiles, factors = jax.tree.leaves(weight)[0], 1, 1, []
    if isinstance(weight, Quantized):
        slots = RUN // TILE_WORDS if is_sliced(weight) else 16 // weight.bits
        tiles, factors = weight.block // (slots * TILE_WORDS), factors_of(weight)
    x = pad_last(x, TILE_WORDS).reshape(tokens, -1, tiles, slots, TILE_WORDS)
    groups = x.shape[1]
    window = _Window.within(outputs, groups, tiles, each=max(2 * slots, 4))
    block, span = window.shape[:2]
    height = max(outputs, block)

    def in_tiles(array: Array, words: int = 1) -> Array:
        array = pad_last(array, height, words)
        return (
            array if array.shape[2] == groups else array.reshape(count, height, groups, tiles, -1)
        )

    arrays = [in_tiles(matrix, 1 if is_sliced(weight) else TILE_WORDS), *map(in_tiles, factors)]

    def row_product_kernel(x_ref: Ref, refs: list[Ref], experts_ref: Ref, out_ref: Ref) -> None:
        token, place = lax.axis_index("token"), lax.axis_index("place")
        expert = 0 if experts is None else jnp.minimum(experts_ref[token, place], count - 1)
        first_output = lax.axis_index("block") * block
        # The last block is moved back to stay in bounds. The outputs that it repeats are dropped.
        own = pl.ds(jnp.minimum(first_output, height - block), block)

        def sums_from(first: Any) -> Array:
            columns = pl.ds(first, span)
            weight_refs = [ref.at[expert, own, columns] for ref in refs]
            return _tile_sums(window, weight, weight_refs, x_ref.at[token, columns])

        if groups // span == 1:
            sums = sums_from(0)
        else:
            sums = zeros(window.shape[:3], window.layout.reduce(3))
            turns = jnp.int32(groups // span)
            sums = lax.fori_loop(0, turns, lambda turn, sums: sums + sums_from(turn * span), sums)
        if groups % span:
            fresh = iota(sums.shape, 1, window.layout.reduce(3)) >= -groups % span
            sums += jnp.where(fresh, sums_from(groups - span), 0.0)
        results = sums.sum(axis=2).sum(axis=1)
        if block == 1:  # Mosaic stores one element only as a scalar
            out_ref[token, place, first_output] = results.sum().astype(dtype)
        else:
            store(out_ref.at[token, place, pl.ds(first_output, block)], results.astype(dtype))

    blocks = pl.cdiv(height, block)
    out = plgpu.kernel(
        row_product_kernel,
        out_type=jax.ShapeDtypeStruct((tokens, k, blocks * block), dtype),
        grid=(tokens, k, blocks),
        grid_names=("token", "place", "block"),
        # Safe: the inputs are only read, and the output is only written. The sum across warps
        # brings its own barriers.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(x, arrays, experts)
    if height % block:
        return jnp.concatenate([out[..., :-block], out[..., -(height % block) :]], axis=-1)
    return out[..., :outputs]
