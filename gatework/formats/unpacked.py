"""A packed format as a way to round: the values that its codes stand for, never packed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gatework.formats.bitwise import round_bits
from gatework.formats.elements import to_whole
from gatework.formats.floats import float_format
from gatework.formats.packed.protocol import PackedFormat
from gatework.formats.protocol import Wide
from gatework.formats.scaled import in_blocks


@dataclasses.dataclass(frozen=True)
class Unpacked:
    format: PackedFormat
    group_size: int
    spans_rows = False

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        groups, _, restore = in_blocks(x.astype(jnp.float32), self.group_size)
        codes, *per_group = self.format.encode(groups)
        stored = float_format(self.format.scale_dtype(dtype))
        per_group = jax.tree.map(lambda y: round_bits(y, None, stored, saturate=False), per_group)
        values = self.format.decode(codes, *per_group)
        if key is not None:
            step = self.format.decode(codes + 1, *per_group) - values
            codes += to_whole((groups - values) / jnp.where(step == 0, jnp.inf, step), key)
            values = self.format.decode(jnp.clip(codes, 0, 2**self.format.bits - 1), *per_group)
        finite = jnp.isfinite(groups).all(axis=-1, keepdims=True)
        return restore(jnp.where(finite, values, jnp.nan)).astype(x.dtype)

    def saturated(self, x: Wide) -> Array:
        return jnp.zeros(x.shape, bool)


def group_for(format: PackedFormat, wanted: int, width: int) -> int | None:
    """The largest group, up to `wanted`, that divides a weight's width."""
    return max((n for n in format.group_sizes if n <= wanted and width % n == 0), default=None)
