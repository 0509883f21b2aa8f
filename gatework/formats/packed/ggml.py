"""GGUF's formats of 32 columns and a float16 scale, code for code as `gguf` makes them."""

import abc
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float16, UInt8

from gatework.formats import packing
from gatework.formats.division import divide
from gatework.formats.packed.protocol import Fields, FileArrays, Groups, PackedFormat
from gatework.formats.packing import from_planes, in_runs, joined_runs, to_planes

type Bytes = UInt8[Array, "*batch blocks bytes"]


class InBlocks(PackedFormat):
    """A file holds one array of bytes, with a row's blocks one after another."""

    file_arrays = ("blocks",)
    for_routers = "q8_0"
    block_bytes: int

    @abc.abstractmethod
    def split(self, blocks: Bytes) -> Fields:
        """Each array has an axis for the blocks, and the codes are not packed."""

    @abc.abstractmethod
    def join(self, fields: Fields) -> list[Bytes]:
        """The inverse of `split`, in pieces."""

    def to_file(self, fields: Fields) -> tuple[UInt8[Array, "*batch bytes"]]:
        return (_to_blocks(self, fields),)

    def from_file(self, arrays: FileArrays, group_size: int) -> Fields:
        op, (blocks,) = f"Quantized.from_{self.name}", arrays
        if blocks.dtype != np.uint8:
            raise TypeError(f"{op}: blocks has dtype {blocks.dtype}; pass uint8.")
        if blocks.ndim == 0 or blocks.shape[-1] % self.block_bytes:
            raise ValueError(
                f"{op}: blocks has shape {blocks.shape}; its last axis must hold "
                f"whole blocks of {self.block_bytes} bytes."
            )
        return _from_blocks(self, blocks)

    def groups_in_file(self, arrays: FileArrays) -> tuple[int, ...]:
        *leading, row_bytes = arrays[0].shape
        return *leading, row_bytes // self.block_bytes * self.block // self.default_group_size


@functools.partial(jax.jit, static_argnums=0)
def _from_blocks(format: InBlocks, blocks: Array) -> Fields:
    fields = jax.tree.map(joined_runs, format.split(in_runs(blocks, format.block_bytes)))
    return fields._replace(codes=packing.pack(fields.codes, format.bits))


@functools.partial(jax.jit, static_argnums=0)
def _to_blocks(format: InBlocks, fields: Fields) -> Array:
    codes = packing.unpack(fields.codes, format.bits).astype(jnp.uint8)
    groups = format.block // format.default_group_size
    scales, biases = jax.tree.map(lambda x: in_runs(x, groups), fields[1:3])
    outer = tuple(x[..., None] for x in fields.outer)
    fields = Fields(in_runs(codes, format.block), scales, biases, outer)
    return joined_runs(jnp.concatenate(format.join(fields), axis=-1))


def float16_at(blocks: Bytes, start: int) -> Float16[Array, "*batch blocks 1"]:
    return lax.bitcast_convert_type(blocks[..., None, start : start + 2], jnp.float16)


def as_bytes(x: Float16[Array, "*batch blocks 1"]) -> Bytes:
    return lax.bitcast_convert_type(x[..., 0], jnp.uint8)


class _Ggml(InBlocks):
    """A block is the scale, any bias, and the codes: at 5 bits, their high bits come first."""

    group_sizes, default_group_size = (32,), 32
    trainable = True

    def __init__(self, bits: int, has_biases: bool) -> None:
        self.name, self.bits, self.has_biases = f"q{bits}_{int(has_biases)}", bits, has_biases
        self.zero_code = 0 if has_biases else 2 ** (bits - 1)
        self.block_bytes = 4 * bits + (4 if has_biases else 2)

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        return np.dtype("float16")

    def encode(self, groups: Groups) -> Fields:
        top, low = 2**self.bits - 1, None
        if self.has_biases:
            low = groups.min(axis=-1)
            scales, groups = divide(groups.max(axis=-1) - low, top), groups - low[..., None]
        elif self.bits == 8:
            scales = divide(jnp.abs(groups).max(axis=-1), 127)
        else:  # the value of largest magnitude is code 0
            place = jnp.abs(groups).argmax(axis=-1, keepdims=True)
            scales = jnp.take_along_axis(groups, place, axis=-1)[..., 0] / -self.zero_code
        inverse = jnp.where(jnp.abs(scales) >= jnp.finfo(jnp.float32).tiny, divide(1, scales), 0)
        # The clip keeps the product from being fused with the sum below, which would move ties.
        steps = jnp.clip(groups * inverse[..., None], -top - 1, top + 1)
        if self.bits == 8:
            codes = lax.round(steps, lax.RoundingMethod.AWAY_FROM_ZERO) + self.zero_code
        else:
            codes = jnp.minimum(steps + (self.zero_code + 0.5), top)
        return Fields(codes.astype(jnp.int32), scales, low)

    def split(self, blocks: Bytes) -> Fields:
        stored = blocks[..., -4 * self.bits :]
        # A file's 8-bit codes are signed.
        codes = stored ^ 128 if self.bits == 8 else from_planes(stored[..., -16:], 4, 16)
        if self.bits == 5:
            codes |= from_planes(stored[..., :4], 1, 1) << 4
        biases = float16_at(blocks, 2) if self.has_biases else None
        return Fields(codes, float16_at(blocks, 0), biases)

    def join(self, fields: Fields) -> list[Bytes]:
        factors = list(map(as_bytes, jax.tree.leaves(fields[1:])))
        if self.bits == 8:
            return [*factors, fields.codes ^ 128]
        high = [to_planes(fields.codes >> 4, 1, 1, jnp.uint8)] if self.bits == 5 else []
        return [*factors, *high, to_planes(fields.codes & 15, 4, 16, jnp.uint8)]


Q8_0 = _Ggml(8, has_biases=False)
GGML = [Q8_0, *(_Ggml(bits, biased) for bits in (4, 5) for biased in (False, True))]
