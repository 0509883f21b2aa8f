"""Small unsigned codes in machine words: the order that files use, and the order that kernels do.

A stream is uint32, filled from the low bit up; codes of 3, 5 and 6 bits straddle words.

Planes are uint16, in tiles of 8 words. Slot j of word w holds the tile's column 8j + w, so one
shift and one mask turn 8 neighbouring words into 8 neighbouring columns.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt, UInt16, UInt32

PLANAR_BITS = (4, 8)
TILE_WORDS = 8


def pack(codes: UInt[Array, "*batch in"], bits: int) -> UInt[Array, "*batch words"]:
    """The layout in memory: planes where a kernel reads them, otherwise the stream."""
    return (_to_planes if bits in PLANAR_BITS else to_stream)(codes, bits)


def unpack(words: UInt[Array, "*batch words"], bits: int) -> UInt[Array, "*batch in"]:
    return (_from_planes if bits in PLANAR_BITS else from_stream)(words, bits)


def to_stream(codes: UInt[Array, "*batch in"], bits: int) -> UInt32[Array, "*batch words"]:
    # 32 codes fill `bits` words. A shift by 32 or more gives 0.
    offsets = np.arange(32) * bits - 32 * np.arange(bits)[:, None]
    left, right = (np.maximum(sign * offsets, 0).astype(np.uint32) for sign in (1, -1))
    runs = in_runs(codes.astype(jnp.uint32), 32)[..., None, :]
    return joined_runs((runs << left >> right).sum(axis=-1, dtype=jnp.uint32))


def from_stream(words: UInt32[Array, "*batch words"], bits: int) -> UInt32[Array, "*batch in"]:
    if 32 % bits == 0:
        codes = words[..., None] >> np.arange(0, 32, bits, dtype=np.uint32)
    else:
        first, shift = np.divmod(np.arange(32, dtype=np.uint32) * bits, 32)
        runs = in_runs(words, bits)
        low, high = runs[..., first], runs[..., np.minimum(first + 1, bits - 1)]
        codes = low >> shift | high << (32 - shift)
    return joined_runs(codes & (2**bits - 1))


def _slot_shifts(bits: int) -> UInt16[np.ndarray, "slots 1"]:
    return np.arange(0, 16, bits, dtype=np.uint16)[:, None]


def _to_planes(codes: UInt[Array, "*batch in"], bits: int) -> UInt16[Array, "*batch words"]:
    tiles = in_runs(codes.astype(jnp.uint16), TILE_WORDS * 16 // bits)
    slots = in_runs(tiles, TILE_WORDS) << _slot_shifts(bits)
    return joined_runs(slots.sum(axis=-2, dtype=jnp.uint16))


def _from_planes(words: UInt16[Array, "*batch words"], bits: int) -> UInt16[Array, "*batch in"]:
    slots = in_runs(words, TILE_WORDS)[..., None, :] >> _slot_shifts(bits)
    return joined_runs(joined_runs(slots & (2**bits - 1)))


def in_runs(x: Array, size: int) -> Array:
    """Splits the last axis into runs of `size`. Unlike a reshape with -1, x may be empty."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def joined_runs(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
