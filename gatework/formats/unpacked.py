"""A packed format as a way to round: the values that its codes stand for, never packed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gatework.formats.bitwise import round_bits
from gatework.formats.floats import float_format
from gatework.formats.packed.protocol import Fields, PackedFormat
from gatework.formats.packing import in_runs, joined_runs
from gatework.formats.protocol import Codes, Factors, Wide
from gatework.formats.scaled import Restore, in_blocks


@dataclasses.dataclass(frozen=True)
class Unpacked:
    format: PackedFormat
    group_size: int
    spans_rows = False

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        fields, finite, restore = self._fields(x, key, dtype)
        return restore(jnp.where(finite, self.format.values(fields), jnp.nan)).astype(x.dtype)

    @property
    def bits(self) -> int | None:
        return None if self.format.two_levels else self.format.bits

    @property
    def group(self) -> int:
        return self.group_size

    def encoded(self, x: Wide, key: Array | None, dtype: np.dtype) -> tuple[Codes, Factors]:
        fields, finite, restore = self._fields(x, key, dtype)
        factors = (jnp.where(finite[..., 0], y, jnp.nan) for y in jax.tree.leaves(fields[1:3]))
        return restore(fields.codes), tuple(
            y.astype(self.format.scale_dtype(dtype)) for y in factors
        )

    def decoded(self, codes: Codes, factors: tuple[Wide, ...], dtype: np.dtype) -> Wide:
        return self.format.decode(codes, factors[0], factors[1] if factors[1:] else None)

    def _fields(self, x: Wide, key: Array | None, dtype: np.dtype) -> tuple[Fields, Array, Restore]:
        """Also whether each group is finite, and the way back to x's shape."""
        format = self.format
        blocks, _, restore = in_blocks(x.astype(jnp.float32), max(self.group_size, format.block))
        groups = in_runs(joined_runs(blocks), self.group_size)
        fields, stored = format.encode(groups), format.scale_dtype(dtype)
        if stored.itemsize > 1:  # narrower scales are made exact
            to = functools.partial(round_bits, key=None, target=float_format(stored))
            scales, biases = jax.tree.map(lambda y: to(y, saturate=False), fields[1:3])
            fields = fields._replace(scales=scales, biases=biases)
        if key is not None:
            scales, biases = jax.tree.map(lambda y: y[..., None], fields.factors())
            fields = fields._replace(codes=format.nearest(groups, scales, biases, key))
        return fields, jnp.isfinite(groups).all(axis=-1, keepdims=True), restore

    def saturated(self, x: Wide) -> Array:
        return jnp.zeros(x.shape, bool)


def group_for(format: PackedFormat, wanted: int, width: int) -> int | None:
    """The largest group, up to `wanted`, that divides a weight's width."""
    fitting = (n for n in format.group_sizes if n <= wanted and width % max(n, format.block) == 0)
    return max(fitting, default=None)
