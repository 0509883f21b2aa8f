"""GGUF's K formats: each group has a small integer scale, and 256 columns share a float16 one.

llama.cpp searches for its scales. Here they come from each group's range, so the codes differ.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from gatework.formats.bitwise import round_bits
from gatework.formats.division import divide
from gatework.formats.floats import float_format
from gatework.formats.packed.ggml import Bytes, InBlocks, as_bytes, float16_at
from gatework.formats.packed.protocol import Fields, Groups, PerGroup
from gatework.formats.packing import from_planes, in_runs, joined_runs, to_planes


class _KQuant(InBlocks):
    block, two_levels = 256, True

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        return np.dtype("int8")

    def _in_two_levels(self, factors: PerGroup, top: int) -> tuple[PerGroup, Array, PerGroup]:
        """Whole multiples, up to `top`, of a float16 for each block; those; and their products."""
        blocks = in_runs(factors, self.block // self.default_group_size)
        units = divide(jnp.abs(blocks).max(axis=-1, keepdims=True), top)
        units = round_bits(units, None, float_format("float16"), saturate=False)
        outer = units[..., 0].astype(jnp.float16)
        multiples = jnp.clip(jnp.rint(divide(blocks, jnp.where(units > 0, units, 1))), -top, top)
        return joined_runs(multiples), outer, joined_runs(multiples * units)[..., None]


class _WithMinimums(_KQuant):
    """A block is two float16s, 6-bit scales and minimums, any high bits, and the low four."""

    group_sizes, default_group_size = (32,), 32
    has_biases = True

    def __init__(self, bits: int) -> None:
        self.name, self.bits, self.block_bytes = f"q{bits}_k", bits, 16 + 32 * bits

    def encode(self, groups: Groups) -> Fields:
        biases, outer_biases, low = self._in_two_levels(jnp.minimum(groups.min(axis=-1), 0), 63)
        spans = jnp.maximum((groups - low).max(axis=-1), 0)
        scales, outer, steps = self._in_two_levels(divide(spans, 2**self.bits - 1), 63)
        return Fields(self.nearest(groups, steps, low), scales, biases, (outer, outer_biases))

    def split(self, blocks: Bytes) -> Fields:
        codes = from_planes(blocks[..., -128:], 4, 32)
        if self.bits == 5:
            codes |= from_planes(blocks[..., 16:48], 1, 32) << 4
        # Eight bytes hold the first four of each kind, under the top two bits of the last four.
        first = blocks[..., 4:12]
        last = from_planes(blocks[..., 12:16], 4, 4) | first >> 6 << 4
        both = jnp.concatenate([in_runs(first & 63, 4), in_runs(last, 4)], -1).astype(jnp.int8)
        outer = float16_at(blocks, 0), float16_at(blocks, 2)
        return Fields(codes, both[..., 0, :], -both[..., 1, :], outer)

    def join(self, fields: Fields) -> list[Bytes]:
        assert fields.biases is not None
        both = jnp.stack([fields.scales, -fields.biases], axis=-2).astype(jnp.uint8)
        first, last = joined_runs(both[..., :4]), joined_runs(both[..., 4:])
        factors = first | last >> 4 << 6, to_planes(last & 15, 4, 4, jnp.uint8)
        high = [to_planes(fields.codes >> 4, 1, 32, jnp.uint8)] if self.bits == 5 else []
        low = to_planes(fields.codes & 15, 4, 32, jnp.uint8)
        return [*map(as_bytes, fields.outer), *factors, *high, low]


class _Q6_K(_KQuant):
    """A block is the low four bits, the high two, int8 scales and a float16."""

    name, bits, block_bytes = "q6_k", 6, 210
    has_biases, zero_code = False, 32
    group_sizes, default_group_size = (16,), 16

    def encode(self, groups: Groups) -> Fields:
        low, high = groups.min(axis=-1), groups.max(axis=-1)
        peaks = jnp.where(-low > high, low, high)  # each becomes code 0
        scales, outer, steps = self._in_two_levels(peaks / -32, 127)
        return Fields(self.nearest(groups, steps, None), scales, None, (outer,))

    def split(self, blocks: Bytes) -> Fields:
        low, high = from_planes(blocks[..., :128], 4, 64), from_planes(blocks[..., 128:192], 2, 32)
        scales = lax.bitcast_convert_type(blocks[..., 192:208], jnp.int8)
        return Fields(low | high << 4, scales, None, (float16_at(blocks, 208),))

    def join(self, fields: Fields) -> list[Bytes]:
        return [
            to_planes(fields.codes & 15, 4, 64, jnp.uint8),
            to_planes(fields.codes >> 4, 2, 32, jnp.uint8),
            lax.bitcast_convert_type(fields.scales, jnp.uint8),
            as_bytes(*fields.outer),
        ]


K_QUANTS = [_WithMinimums(4), _WithMinimums(5), _Q6_K()]
