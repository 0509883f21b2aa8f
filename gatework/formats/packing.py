"""Small unsigned codes in machine words: the orders that files use, and those that kernels do.

A stream is uint32, filled from the low bit up; codes of 3, 5 and 6 bits straddle words.

Planes are words in tiles of T. Slot j of word w holds the tile's column Tj + w, so one shift and
one mask turn T neighbouring words into T neighbouring columns. In memory, codes of 4 and 8 bits
lie in planes of uint16, with T = 8.

Other widths lie in slices. A code is cut into parts of 4, 2 and 1 bits, lowest first, and a run of
32 columns is a stream of each part in turn. So it is `bits` uint32 words, and nothing straddles.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike, Int32, Integer, UInt, UInt32

PLANAR_BITS = (4, 8)
TILE_WORDS = 8  # and so the columns of a slot
RUN = 32  # columns, which fill whole words at any width


def pack(codes: Integer[Array, "*batch in"], bits: int) -> UInt[Array, "*batch words"]:
    """The layout in memory."""
    if bits in PLANAR_BITS:
        return to_planes(codes, bits, TILE_WORDS, jnp.uint16)
    runs = in_runs(codes, RUN)
    parts = [to_planes(runs >> low & 2**size - 1, size, 1, jnp.uint32) for low, size in _cut(bits)]
    return joined_runs(jnp.concatenate(parts, axis=-1))


def unpack(words: UInt[Array, "*batch words"], bits: int) -> Int32[Array, "*batch in"]:
    if bits in PLANAR_BITS:
        return from_planes(words, bits, TILE_WORDS).astype(jnp.int32)
    runs = in_runs(words, bits)
    parts = (from_planes(runs[..., low : low + size], size, 1) << low for low, size in _cut(bits))
    return joined_runs(functools.reduce(operator.or_, parts)).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=1)
def pack_stream(words: UInt32[ArrayLike, "*batch words"], bits: int) -> UInt[Array, "*batch _"]:
    return pack(from_stream(jnp.asarray(words), bits), bits)


@functools.partial(jax.jit, static_argnums=1)
def as_stream(words: UInt[Array, "*batch words"], bits: int) -> UInt32[Array, "*batch _"]:
    return to_stream(unpack(words, bits), bits)


def slots_of(words: UInt[Array, "*batch words"], bits: int) -> list[Int32[Array, "*batch _"]]:
    """Codes by shifts and masks alone: each slot of some tiles, or each 8 columns of some runs."""
    words = words.astype(jnp.int32)
    if bits in PLANAR_BITS:
        return [words >> shift & 2**bits - 1 for shift in range(0, 16, bits)]
    runs = itertools.batched(jnp.split(words, words.shape[-1], axis=-1), bits)
    places = jnp.arange(TILE_WORDS, dtype=jnp.int32)
    return [slot for run in runs for slot in slots_of_run(run, places)]


def slots_of_run(
    words: Sequence[Int32[Array, "*#batch #8"]], places: Int32[Array, "*#batch 8"]
) -> Iterator[Int32[Array, "*batch 8"]]:
    """The codes in a run of slices, from each of its words. `places` counts from 0 to 7."""

    def part(column: int, low: int, size: int) -> Array:
        word, shift = divmod(column * size, 32)
        return (words[low + word] >> places * size + shift & 2**size - 1) << low

    for column in range(0, RUN, TILE_WORDS):
        yield functools.reduce(operator.or_, (part(column, *cut) for cut in _cut(len(words))))


def _cut(bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the size of each part."""
    return [(bits - bits % (2 * size), size) for size in (4, 2, 1) if bits & size]


def to_stream(codes: Integer[Array, "*batch in"], bits: int) -> UInt32[Array, "*batch words"]:
    # 32 codes fill `bits` words. A shift by 32 or more gives 0.
    offsets = np.arange(32) * bits - 32 * np.arange(bits)[:, None]
    left, right = (np.maximum(sign * offsets, 0).astype(np.uint32) for sign in (1, -1))
    runs = in_runs(codes.astype(jnp.uint32), 32)[..., None, :]
    return joined_runs((runs << left >> right).sum(axis=-1, dtype=jnp.uint32))


def from_stream(words: UInt32[Array, "*batch words"], bits: int) -> UInt32[Array, "*batch in"]:
    if 32 % bits == 0:
        return from_planes(words, bits, 1)
    first, shift = np.divmod(np.arange(32, dtype=np.uint32) * bits, 32)
    runs = in_runs(words, bits)
    low, high = runs[..., first], runs[..., np.minimum(first + 1, bits - 1)]
    return joined_runs((low >> shift | high << (32 - shift)) & 2**bits - 1)


def _slot_shifts(bits: int, dtype: DTypeLike) -> UInt[np.ndarray, "slots 1"]:
    return np.arange(0, 8 * np.dtype(dtype).itemsize, bits, dtype=dtype)[:, None]


def to_planes(
    codes: Integer[Array, "*batch in"], bits: int, tile: int, dtype: DTypeLike
) -> UInt[Array, "*batch words"]:
    shifts = _slot_shifts(bits, dtype)
    slots = in_runs(in_runs(codes.astype(dtype), tile * len(shifts)), tile) << shifts
    return joined_runs(slots.sum(axis=-2, dtype=dtype))


def from_planes(
    words: UInt[Array, "*batch words"], bits: int, tile: int
) -> UInt[Array, "*batch in"]:
    slots = in_runs(words, tile)[..., None, :] >> _slot_shifts(bits, words.dtype)
    return joined_runs(joined_runs(slots & (2**bits - 1)))


def in_runs(x: Array, size: int) -> Array:
    """Splits the last axis into runs of `size`. Unlike a reshape with -1, x may be empty."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def joined_runs(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
