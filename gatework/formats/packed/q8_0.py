"""GGUF's Q8_0: int8 codes times a float16 scale, code for code as `gguf` makes them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt8

from gatework.formats import packing
from gatework.formats.division import divide
from gatework.formats.packed.protocol import Fields, Groups, PerGroup
from gatework.formats.packing import in_runs, joined_runs

_GROUP_SIZE, _BLOCK_BYTES = 32, 34  # a block is the scale, and then the codes
_ZERO_CODE = 128  # int8 codes are offset, so that those of every format are unsigned


@dataclasses.dataclass(frozen=True)
class _Q8_0:
    name = for_routers = "q8_0"
    bits, zero_code = 8, _ZERO_CODE
    group_sizes, default_group_size = (_GROUP_SIZE,), _GROUP_SIZE
    has_biases, fusable = False, True
    file_arrays = ("blocks",)

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        return np.dtype("float16")

    def encode(self, groups: Groups) -> tuple[Groups, PerGroup, None]:
        scales = divide(jnp.abs(groups).max(axis=-1, keepdims=True), 127)
        inverse = jnp.where(scales >= jnp.finfo(jnp.float32).tiny, divide(1, scales), 0)
        codes = lax.round(groups * inverse, lax.RoundingMethod.AWAY_FROM_ZERO) + _ZERO_CODE
        return codes, scales, None

    def decode(self, codes: Groups, scales: PerGroup, biases: PerGroup | None) -> Groups:
        return (codes - _ZERO_CODE) * scales

    def to_file(self, fields: Fields) -> tuple[UInt8[Array, "*batch bytes"]]:
        return (_to_blocks(fields),)

    def from_file(self, arrays: Sequence[Array | np.ndarray], group_size: int) -> Fields:
        (blocks,) = arrays
        if blocks.dtype != np.uint8:
            raise TypeError(f"Quantized.from_q8_0: blocks has dtype {blocks.dtype}; pass uint8.")
        if blocks.ndim == 0 or blocks.shape[-1] % _BLOCK_BYTES:
            raise ValueError(
                f"Quantized.from_q8_0: blocks has shape {blocks.shape}; its last axis must hold "
                f"whole blocks of {_BLOCK_BYTES} bytes."
            )
        return _from_blocks(blocks)

    def groups_in_file(self, arrays: Sequence[Array | np.ndarray]) -> tuple[int, ...]:
        *leading, row_bytes = arrays[0].shape
        return *leading, row_bytes // _BLOCK_BYTES


Q8_0 = _Q8_0()


@jax.jit
def _from_blocks(blocks: Array) -> Fields:
    blocks = in_runs(blocks, _BLOCK_BYTES)
    codes = packing.pack(joined_runs(blocks[..., 2:] ^ _ZERO_CODE), 8)
    return Fields(codes, lax.bitcast_convert_type(blocks[..., :2], jnp.float16), None)


@jax.jit
def _to_blocks(fields: Fields) -> Array:
    codes = in_runs(packing.unpack(fields.codes, 8).astype(jnp.uint8) ^ _ZERO_CODE, _GROUP_SIZE)
    scales = lax.bitcast_convert_type(fields.scales, jnp.uint8)
    return joined_runs(jnp.concatenate([scales, codes], axis=-1))
