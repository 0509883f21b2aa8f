"""The part of a weight that a block of `by_row` holds at once, and its products with one row."""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Float, Shaped

from gatework.formats import Quantized
from gatework.formats.bitwise import from_bits
from gatework.formats.packing import RUN, TILE_WORDS
from gatework.pallas_kernels.arrays import added
from gatework.pallas_kernels.gpu.hardware import interpreting
from gatework.pallas_kernels.gpu.products.dequantize import elements, fp4_in_bfloat16, plus_power
from gatework.pallas_kernels.gpu.products.factors import scale_and_bias
from gatework.pallas_kernels.gpu.products.tiling import Stack, is_sliced
from gatework.pallas_kernels.gpu.products.warp_mma import GROUPS, QUAD, group_sums
from gatework.pallas_kernels.gpu.registers import LANES, WARPS, Layout, Ref, load, tiled, zeros

_MOST_REPEATED = 0.15  # the share of a row that its last window may load again
_FP4_POWER = 126  # `fp4_in_bfloat16` gives an element over two to this power


class Loaded(NamedTuple):
    """A window as memory holds it. Converting any of it would wait for its load."""

    words: list[Array]  # the tiles of planes or of a dense weight, or each word of a run of slices
    factors: list[list[Array]]  # of each kind: one for a group, or one or two for each tile


class Window(NamedTuple):
    """A lane holds one tile of each of a few outputs.

    A tile is one of planes, or a run of slices. A group is the columns of the widest factor.
    """

    shape: tuple[int, int, int, int]  # outputs, groups, tiles in a group, words in a tile
    layout: Layout

    @staticmethod
    def within(
        outputs: int, groups: int, tiles: int, lanes: int, each: int, by_outputs: bool
    ) -> "Window":
        """Up to `lanes` of a warp share an output. With `by_outputs`, no sum crosses warps."""
        side_by_side = min(lanes // tiles, 1 << groups.bit_length() - 1)
        in_a_warp = LANES // (side_by_side * tiles), side_by_side, tiles, TILE_WORDS
        # Warps split the columns if that comes out nearly even, and otherwise the outputs.
        span = WARPS * side_by_side
        axis = int(not by_outputs and span <= groups and -groups % span <= _MOST_REPEATED * groups)
        height, *rest = (size * WARPS if n == axis else size for n, size in enumerate(in_a_warp))
        layout = tiled(((height, *rest), in_a_warp), warps=axis - 8, lanes=(-4, -3, -2))
        block = height * max(min(each, outputs // height), 1)
        return Window((block, rest[0], tiles, TILE_WORDS), layout)

    def loaded(self, weight: Stack, refs: list[list[Ref]], groups: pl.Slice) -> Loaded:
        """For each of the weight's arrays, `refs` has the parts of the window's outputs."""
        refs = [[ref.at[:, groups] for ref in parts] for parts in refs]

        def joined(parts: list[Ref], layout: Layout) -> Array:
            return jnp.concatenate([load(ref, layout) for ref in parts])

        def last_axis(parts: list[Ref]) -> list[Array]:
            if parts[0].ndim == 2:
                return [joined(parts, self.layout.reduce((2, 3)))]
            columns = ([ref.at[:, :, :, n] for ref in parts] for n in range(parts[0].shape[3]))
            return [joined(column, self.layout.reduce(3)) for column in columns]

        words = last_axis(refs[0]) if is_sliced(weight) else [joined(refs[0], self.layout)]
        return Loaded(words, [*map(last_axis, refs[1:])])

    def spread(self, values: Array, *axes: int) -> Shaped[Array, "outputs groups tiles words"]:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, self.shape, axes), self.layout)

    def by_tile(self, values: Array, *axes: int) -> Shaped[Array, "outputs groups tiles"]:
        spread = lax.broadcast_in_dim(values, self.shape[:3], axes)
        return plgpu.layout_cast(spread, self.layout.reduce(3))

    def zeros(self) -> Float[Array, "outputs groups tiles"]:
        return zeros(self.shape[:3], self.layout.reduce(3))


def lanes_for(weight: Stack, dtype: DTypeLike) -> int:
    """The most lanes of a warp that may share an output, where x has this dtype."""
    if isinstance(weight, Quantized) and integers_on_tensor_cores(weight, dtype):
        return GROUPS * weight.group_size // RUN
    return LANES


def integers_on_tensor_cores(weight: Quantized, dtype: DTypeLike) -> bool:
    """With 4-bit weights, scalar arithmetic is slower than memory."""
    suits = weight.bits == 4 and weight.packed_format.integers and dtype == jnp.bfloat16
    return suits and RUN <= weight.group_size <= QUAD * RUN


def tile_sums(
    window: Window, weight: Stack, loaded: Loaded, x_ref: Ref
) -> Float[Array, "outputs groups tiles"]:
    xs = [load(x_ref.at[:, :, slot], window.layout.reduce(0)) for slot in range(x_ref.shape[2])]
    wide = [window.spread(x.astype(jnp.float32), 1, 2, 3) for x in xs]
    if not isinstance(weight, Quantized):
        return (loaded.words[0].astype(jnp.float32) * wide[0]).sum(axis=3)
    words: Any = loaded.words[0]
    if is_sliced(weight):
        words = [window.spread(word, 0, 1, 2) for word in loaded.words]
    factors = [
        [window.by_tile(x.astype(jnp.float32), 0, 1) if x.ndim == 2 else x for x in kind]
        for kind in loaded.factors
    ]
    format, count = weight.packed_format, len(factors[0])
    suits = weight.bits == 4 and x_ref.dtype == jnp.bfloat16 and not interpreting()
    if suits and not format.integers and (len(factors) == 1 or window.shape[2] % QUAD == 0):
        return _fp4_on_tensor_cores(window, weight, words, xs, factors)
    groups = [
        [x.astype(jnp.float32) for x in scale_and_bias(weight, [f[n % len(f)] for f in factors])]
        for n in range(count)
    ]
    if integers_on_tensor_cores(weight, x_ref.dtype) and not interpreting():
        return _on_tensor_cores(window, weight, words, xs, groups[0])
    slots = elements(words, format, window.layout)
    products = [values * x for values, x in zip(slots, wide, strict=True)]
    by_group = zip(itertools.batched(products, len(xs) // count), groups, strict=True)
    sums = added(added(own).sum(axis=3) * group[0] for own, group in by_group)
    if not format.has_biases:
        return sums
    totals = added(x.astype(jnp.float32) for x in xs).sum(axis=2)
    return sums + groups[0][1] * window.by_tile(totals, 1, 2)


def _on_tensor_cores(
    window: Window, weight: Quantized, words: Array, xs: list[Array], factors: list[Array]
) -> Float[Array, "outputs groups tiles"]:
    raised = [plus_power(words, shift, 4, "bfloat16", window.layout) for shift in range(0, 16, 4)]
    # A false dependency. Otherwise ptxas loads the factors last, and waits for memory twice.
    start, tiles = factors[0] * 0 * factors[-1], weight.group_size // RUN
    sums, totals = group_sums([slot for slot, _ in raised], xs, start, window.layout, tiles)
    sums = (sums - totals * (raised[0][1] + weight.packed_format.zero_code)) * factors[0]
    return sums + totals * factors[1] if len(factors) > 1 else sums


def _fp4_on_tensor_cores(
    window: Window, weight: Quantized, words: Array, xs: list[Array], factors: list[list[Array]]
) -> Float[Array, "outputs groups tiles"]:
    """An element times its scale is exact in bfloat16, so one sum may span several scales."""
    dtype = weight.scales.dtype
    # Where a scale's range leaves room, it takes most of the power along, which saves a product.
    taken = 118 if dtype == jnp.float8_e4m3fn else 0
    scales = (from_bits(x.astype(jnp.int32), dtype) * 2.0**taken for x in factors[0])
    spread = [window.spread(scale.astype(jnp.bfloat16), 0, 1, 2) for scale in scales]
    slots = [fp4_in_bfloat16(words, shift, window.layout) for shift in range(0, 16, 4)]
    slots = slots if taken else [slot * 2.0**_FP4_POWER for slot in slots]
    slots = [slot * spread[n * len(spread) // len(slots)] for n, slot in enumerate(slots)]
    sums = group_sums(slots, xs, window.zeros(), window.layout, QUAD)[0]
    sums *= 2.0 ** (taken and _FP4_POWER - taken)
    return sums * factors[1][0] if weight.outer else sums
